"""`megaplug export`: the recovery and the export of any saved model."""

import dataclasses
import functools
import logging
from contextlib import ExitStack
from pathlib import Path

import torch

from megaplug.attachment import model_folder
from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.base.stopwatch import Stopwatch
from megaplug.config import JobConfig
from megaplug.data.corpus import build_corpus
from megaplug.data.sequences import TokenSequence, TokenSequences
from megaplug.data.sources.source import BUILT_IN
from megaplug.errors import ExportError
from megaplug.jobs.context import JobContext, check_seq_len, check_token_ids, make_context
from megaplug.jobs.export import export
from megaplug.jobs.export_checks import check_pruning, export_unsupported_reason
from megaplug.jobs.halving import until_it_fits
from megaplug.jobs.held_out import sequences_to_score, trained_on
from megaplug.jobs.recovery.stage import recover
from megaplug.jobs.run_setup import logging_if
from megaplug.jobs.stored_config import config_to_store
from megaplug.launch import launcher
from megaplug.reporting.console import show_progress
from megaplug.reporting.reporter import Reporter
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.failures import explain_failures

log = logging.getLogger(__name__)


def run(job: JobConfig, path: Path, stopwatch: Stopwatch) -> None:
    """Ranks are started only if there is something to train."""
    with launcher.join_external_group(job.parallel), ExitStack() as stack:
        folder = distributed.broadcast(lambda: _claim(job, RunFolder(path), stack))
        ranks = launcher.count_ranks(job.parallel.nproc) if job.export.trains else 1
        with logging_if(launcher.is_first_process(), folder):
            context, meta_model = make_context(job, folder, ranks)
            context = dataclasses.replace(context, stopwatch=stopwatch)
            _check(context, meta_model)
            held_out = (
                sequences_to_score(job, context.tokenizer, meta_model) if job.eval.enabled else []
            )
            data = _data(context, meta_model)
            if job.export.steps:
                log.info("To resume after a stop, run the same with hydra.run.dir=%s.", folder.path)
        until_it_fits(context, functools.partial(_launch, ranks, data, held_out))


def _launch(
    ranks: int, data: TokenSequences | None, held_out: list[TokenSequence], context: JobContext
) -> None:
    worker = functools.partial(_run_rank, context, data, held_out)
    if context.job.export.trains:
        launcher.launch(worker, ranks, context.job.parallel)
    else:
        worker(launcher.local_device())


def _claim(job: JobConfig, folder: RunFolder, stack: ExitStack) -> RunFolder:
    stack.enter_context(folder.lock())
    if folder.recovery.exists() and folder.read_record().get("command") == "export":
        folder.set_exports_aside()
    else:
        folder.refuse_if_used()
    folder.write_config("export", config_to_store(job))
    return folder


def _check(context: JobContext, meta_model: CausalLM) -> None:
    job, budget = context.job, None
    if saved := model_folder.saved_gates(job.model):
        log.info("The model has gates, saved at budget %.3g.", budget := saved.config.budget_end)
    if reason := export_unsupported_reason(context, meta_model):
        raise ExportError(f"{job.model.model_name_or_path} has no GGUF form: {reason}.")
    check_pruning(job.export, meta_model, budget)
    if job.export.steps:
        check_seq_len(job.data.seq_len, meta_model)


def _data(context: JobContext, meta_model: CausalLM) -> TokenSequences | None:
    """`data.train`, if the export has a use for text.

    The built-in corpus is only that key's default, so it counts for a model that was trained on it.
    """
    job = context.job
    earlier, is_default = trained_on(job), job.data.train == BUILT_IN
    has_use = job.export.trains or job.export.lossy_dtypes or model_folder.saved_gates(job.model)
    if not has_use or (is_default and not earlier.splits):
        return None
    corpus = build_corpus(job.data, context.tokenizer, show_progress, earlier)
    if is_default and corpus.splits[0].whole not in {split.whole for split in earlier.splits}:
        return None
    check_seq_len(job.data.seq_len, meta_model)
    check_token_ids(corpus.train.highest, meta_model)
    return corpus.train


def _run_rank(
    context: JobContext,
    data: TokenSequences | None,
    held_out: list[TokenSequence],
    device: torch.device,
) -> None:
    is_first, folder = distributed.rank() == 0, context.folder
    explaining = explain_failures(context.micro_batch_size, may_halve=True, is_trained=True)
    with logging_if(is_first, folder), explaining:
        context.stopwatch.lap("preparing")
        made = recover(context, data, device)
        launcher.leave_group()
        if is_first:
            with Reporter(folder, writes_report=context.job.report.enabled) as reporter:
                export(context, made, held_out, device, reporter)
                context.stopwatch.lap("exporting")
                reporter.record(context.stopwatch.metrics())
