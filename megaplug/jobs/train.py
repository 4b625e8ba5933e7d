"""The training command, from top to bottom: prepare, build, fit, save, recover, finish."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from pathlib import Path

import torch

from megaplug.base.callback import Metrics
from megaplug.base.stopwatch import Stopwatch
from megaplug.config import JobConfig
from megaplug.jobs import length, run_setup
from megaplug.jobs.build import build_model
from megaplug.jobs.context import JobContext
from megaplug.jobs.finish import finish, recover_on_all_ranks
from megaplug.jobs.fit import fit
from megaplug.jobs.halving import until_it_fits
from megaplug.jobs.prepare import PreparedJob, prepare_training
from megaplug.jobs.resume import find_resume_state
from megaplug.jobs.save import save_model
from megaplug.jobs.synthetic_data import with_synthetic_data
from megaplug.launch import launcher
from megaplug.reporting.reporter import Reporter
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.failures import Failures, explain_failures


def run(
    job: JobConfig,
    path: Path,
    command: run_setup.ResumeCommand | None = None,
    stopwatch: Stopwatch | None = None,
    resize: Callable[[int], JobConfig] | None = None,
) -> None:
    """Checks the whole job before any weights load, and then starts the ranks.

    `resize` gives the job for a number of steps, with whatever else is made from that.
    """
    if length.is_sized_by_data(job):
        with run_setup.logging_if(False, None):
            steps = length.steps_for(job, RunFolder(path))
        job = resize(steps) if resize else length.with_steps(job, steps)
    with (
        launcher.join_external_group(job.parallel),
        run_setup.open_for_training(job, path) as (folder, resume),
    ):
        if resume.finished:
            run_setup.confirm_finished(job, folder, resume)
            return
        with run_setup.logging_if(launcher.is_first_process(), folder):
            prepared = prepare_training(job, folder, resume, stopwatch)
            run_setup.record_run(prepared)
        with run_setup.explain_how_to_resume(command, folder):
            until_it_fits(prepared.context, functools.partial(_launch, prepared))


def _launch(prepared: PreparedJob, context: JobContext) -> None:
    """With a smaller micro-batch, the run resumes from whatever its folder holds by now."""
    if context is not prepared.context:
        resume = find_resume_state(context.folder, context.job)
        prepared = dataclasses.replace(prepared, context=context, resume=resume)
        with run_setup.logging_if(True, context.folder):
            run_setup.record_run(prepared)
    run_setup.launch_ranks(functools.partial(_run_rank, prepared), prepared)


def _run_rank(prepared: PreparedJob, device: torch.device) -> None:
    """Every rank trains and recovers. Rank 0 then evaluates and exports alone."""
    with run_setup.on_rank(prepared):
        prepared.context.stopwatch.lap("preparing")
        prepared, summary = with_synthetic_data(prepared, device)
        with run_setup.reporting(prepared) as reporter:
            if not prepared.resume.trained:
                _train(prepared, device, summary, reporter)
                gc.collect()  # hooks keep the sharded model in a cycle
            made = recover_on_all_ranks(prepared, device, reporter)
            launcher.leave_group()
            if reporter is not None:
                finish(prepared, made, device, reporter)
                reporter.record(prepared.context.stopwatch.metrics())


def _train(
    prepared: PreparedJob, device: torch.device, summary: Metrics, reporter: Reporter | None
) -> None:
    context, timeout = prepared.context, prepared.context.job.parallel.timeout
    size = context.micro_batch_size
    with explain_failures(size):
        handle = build_model(context, device)
    context.stopwatch.lap("loading")
    may_halve = context.job.model.loss_cfg.loss_type == "per_token_loss"  # any other would change
    with explain_failures(size, may_halve), Failures(timeout) as failures:
        summary = fit(prepared, handle, summary, reporter, failures)
        save_model(prepared, handle, summary, reporter, failures)
    context.stopwatch.lap("saving")
