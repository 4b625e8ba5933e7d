"""What surrounds a command's stages: its run folder, its log, its ranks and its reporter."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers

from megaplug.base import distributed
from megaplug.config import JobConfig
from megaplug.energy.control.actuators import ACTUATORS
from megaplug.energy.control.records import repair_all
from megaplug.errors import ConfigError, DataError, DivergedError
from megaplug.jobs.held_out import record_documents, require_little_overlap
from megaplug.jobs.prepare import PreparedJob, prepare_training
from megaplug.jobs.resume import ResumeState, find_resume_state, require_same_inputs
from megaplug.jobs.stored_config import config_to_store, environment_digests
from megaplug.launch import launcher
from megaplug.reporting.console import logging_to, note_ending
from megaplug.reporting.reporter import Reporter, write_report
from megaplug.reporting.run_folder import RunFolder
from megaplug.reporting.wandb_view import WandbView
from megaplug.training.checkpoints.folders import listed, remove_temporary

log = logging.getLogger(__name__)

# From a run's folder to the command line that resumes it, and a remark on what else that needs.
ResumeCommand = Callable[[Path], tuple[str, str]]


@contextmanager
def claim_folder(command: str, job: JobConfig, path: Path) -> Iterator[RunFolder]:
    """A run folder without results, which other runs are kept out of until the command ends."""
    folder = RunFolder(path)
    with folder.lock():
        folder.refuse_if_used()
        folder.write_config(command, config_to_store(job))
        yield folder


@contextmanager
def open_for_training(job: JobConfig, path: Path) -> Iterator[tuple[RunFolder, ResumeState]]:
    """Claims the folder of a run that may be resumed, and finds where it goes on.

    Rank 0's folder is everyone's: under a launcher, Hydra stamps each process's with its own time.
    """
    with ExitStack() as stack:

        def claim() -> tuple[RunFolder, ResumeState]:
            stack.enter_context((folder := RunFolder(path)).lock())
            resume = find_resume_state(folder, job)
            if not (resume.checkpoint or resume.trained or folder.metrics.exists()):
                folder.write_config("train", config_to_store(job))
            return folder, resume

        folder, resume = distributed.broadcast(claim)
        if folder.path != path:
            with suppress(OSError):
                path.rmdir()
        yield folder, resume


def confirm_finished(job: JobConfig, folder: RunFolder, resume: ResumeState) -> None:
    """Says that there is nothing to do, unless the data is no longer the run's."""
    with logging_if(False, None):
        require_same_inputs(resume, prepare_training(job, folder, resume).digests, job)
    with logging_if(launcher.is_first_process(), None):
        log.info("The run in %s is finished already. Nothing was changed.", folder.path)


def record_run(prepared: PreparedJob) -> None:
    """Writes `run.json`, if the inputs are right, and every rank has them and sees the folder."""
    job, folder = prepared.context.job, prepared.context.folder
    resume, digests = prepared.resume, prepared.digests
    require_same_inputs(resume, digests, job)
    if (resume.data or {}).get("eval") != digests["eval"]:  # else the run began with this overlap
        for source, share in prepared.data.overlaps.items():
            require_little_overlap(share, job.data, source)
    record: dict[str, Any] = {
        "id": resume.run_id,
        "data": resume.data if resume.trained else digests,
        "environment": environment_digests(job),
    }
    if distributed.all_reduce_max([distributed.broadcast(lambda: digests) != digests])[0]:
        raise DataError(
            "The text or the model is not the same on every rank. Each node needs the same "
            "data.train, data.eval, model files and overrides."
        )
    distributed.broadcast(lambda: folder.write_config("train", config_to_store(job), record))
    for warning in resume.warnings:
        log.warning("%s", warning)
    unseen = distributed.all_reduce_max([folder.read_record().get("id") != resume.run_id])[0]
    if unseen and job.checkpoint.enabled:
        raise ConfigError(
            f"hydra.run.dir cannot be {folder.path}: not every node sees it, so no checkpoint "
            "could be saved. Allowed: a shared folder, or any with checkpoint.enabled=false."
        )


def launch_ranks(worker: launcher.Worker, prepared: PreparedJob) -> None:
    """Runs `worker` on every rank, or on the first alone if nothing is left to train."""
    job, folder = prepared.context.job, prepared.context.folder
    if prepared.resume.trained and not prepared.recovers:
        launcher.leave_group()
        if launcher.is_first_process():
            worker(launcher.local_device())
        return
    try:
        launcher.launch(worker, prepared.world_size, job.parallel)
    except BaseException as error:
        # Once one rank has failed the others are killed, and cannot put their GPUs back or say why.
        if job.throttle.actuator in ACTUATORS and not job.throttle.simulate:
            with logging_if(True, folder):
                repair_all(log.info)
        if prepared.world_size > 1 and not launcher.launched_externally():
            note_ending(folder.log, error)
            if isinstance(error, Exception) and job.report.enabled and folder.metrics.exists():
                write_report(folder, error)
        raise


@contextmanager
def on_rank(prepared: PreparedJob) -> Iterator[None]:
    """Opens the log on rank 0, which also clears away half-written checkpoints."""
    folder, is_first = prepared.context.folder, distributed.rank() == 0
    with logging_if(is_first, folder):
        if is_first:
            remove_temporary(folder.checkpoints)
            record_documents(prepared.data.history, folder)
        yield


@contextmanager
def reporting(prepared: PreparedJob) -> Iterator[Reporter | None]:
    """Yields rank 0 its reporter, and the others None. A clean exit marks the run finished."""
    if distributed.rank() > 0:
        yield None
        return
    job, folder, resume = prepared.context.job, prepared.context.folder, prepared.resume
    if resume.trained:
        log.info("The model is trained already, so only the stages after that run again.")
        earlier = resume.still_valid(folder.set_exports_aside(), prepared.digests)
    else:
        source = resume.checkpoint.path.parents[1] if resume.checkpoint else None
        folder.keep_metrics(resume.step, source)
    name, history = job.model.model_id, folder.read_metrics()
    wandb = WandbView(job.wandb, name, config_to_store(job), folder.path, resume.run_id, history)
    with Reporter(folder, wandb, job.train.length, job.report.enabled) as reporter:
        if resume.trained:
            reporter.record(earlier)
        yield reporter
    folder.mark_finished()


@contextmanager
def logging_if(first: bool, folder: RunFolder | None) -> Iterator[None]:
    """Only the first process logs. The others would say the same."""
    transformers.logging.disable_progress_bar()
    if not first:
        transformers.logging.set_verbosity_error()
    with logging_to(folder.log if first and folder else None, shown=first):
        yield


@contextmanager
def explain_how_to_resume(command: ResumeCommand | None, folder: RunFolder) -> Iterator[None]:
    """Logs how to resume at the start, and again if the run ends early."""

    def tell(opening: str) -> None:
        if command is None or not launcher.is_first_process():
            return
        line, remark = command(folder.path)
        how = ", under the same launcher" * launcher.launched_externally() + remark
        with logging_to(folder.log):
            log.info("%s, run this in %s%s:\n  %s", opening, os.getcwd(), how, line)

    tell("To resume after a stop")
    try:
        yield
    except DivergedError:
        raise
    except BaseException:
        if folder.model.exists():
            tell("The trained model is safe in model/. To finish the run")
        elif listed(folder.checkpoints):
            tell("To resume")
        raise
