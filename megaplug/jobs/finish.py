"""What follows saving: scoring, sampling and exporting the model, and writing its card.

These stages start from the saved folder. So their metrics are those of the model as it was saved,
and no failure in them can cost the trained weights.
"""

import gc
from contextlib import nullcontext, suppress

import torch

from megaplug.base import distributed
from megaplug.errors import MegaplugError
from megaplug.jobs import divergence, serving
from megaplug.jobs.context import JobContext
from megaplug.jobs.evaluate import evaluate, scores_before_training
from megaplug.jobs.export import export
from megaplug.jobs.generate import samples_before_training, write_samples
from megaplug.jobs.prepare import PreparedJob
from megaplug.jobs.recovery.stage import Recovered, recover
from megaplug.launch import launcher
from megaplug.models.io.weight_files import fingerprint
from megaplug.reporting.reporter import Reporter
from megaplug.training.failures import explain_failures


def recover_on_all_ranks(
    prepared: PreparedJob, device: torch.device, reporter: Reporter | None
) -> Recovered | None:
    """Every rank must call it. Returns None unless the export trains, and all ranks can join in."""
    context = prepared.context.with_model_at(prepared.context.folder.model)
    distributed.broadcast(lambda: divergence.refuse_diverged(reporter.summary if reporter else {}))
    is_unseen = distributed.all_reduce_max([not context.folder.model.exists()])[0]
    if not prepared.recovers or is_unseen:
        return None
    with explain_failures(context.micro_batch_size, may_halve=True, is_trained=True):
        return _recover(context, prepared, device)


def finish(
    prepared: PreparedJob, made: Recovered | None, device: torch.device, reporter: Reporter
) -> None:
    """`made` is what the ranks have recovered together, if they have."""
    context, data = prepared.context.with_model_at(prepared.context.folder.model), prepared.data
    job = context.job
    with explain_failures(context.micro_batch_size, may_halve=True, is_trained=True):
        if job.eval.enabled:
            still_has_start = _still_has_start(prepared)
            if data.eval and job.lora.base == "nf4" and still_has_start:
                given = prepared.context.attach_to_score(prepared.context.model_on(device))
                reporter.record(scores_before_training(prepared.context, given, data.eval))
                del given
                gc.collect()
                context.stopwatch.lap("scoring")
            before = samples_before_training(prepared.context, device) if still_has_start else []
            gc.collect()
            context.stopwatch.lap("sampling")
            handle = context.attach_to_score(context.model_on(device))
            if data.eval:
                reporter.record({"eval/overlap": data.overlap})
                evaluate(context, handle, data.eval, reporter)
                context.stopwatch.lap("scoring")
            write_samples(context, handle.model, reporter, before)
            del handle
            gc.collect()
            context.stopwatch.lap("sampling")
        serving.write_cards(context, reporter.summary)
        if prepared.export_unsupported_reason:
            reporter.record({"export/skipped": prepared.export_unsupported_reason})
        elif job.export.enabled:
            made = made or _recover_alone(context, prepared, device)
            export(context, made, data.eval, device, reporter)
            context.stopwatch.lap("exporting")


def _still_has_start(prepared: PreparedJob) -> bool:
    """Whether the files of the model that the run began with are as they were."""
    if prepared.context.job.model.from_scratch:
        return False
    with suppress(OSError, MegaplugError):
        return (
            fingerprint(str(prepared.context.job.model.model_name_or_path))
            == prepared.digests["model"]
        )
    return False


def _recover_alone(context: JobContext, prepared: PreparedJob, device: torch.device) -> Recovered:
    with launcher.group_of_one(device) if prepared.recovers else nullcontext():
        return _recover(context, prepared, device)


def _recover(context: JobContext, prepared: PreparedJob, device: torch.device) -> Recovered:
    return recover(context, prepared.data.train, device, prepared.settle_steps, prepared.context)
