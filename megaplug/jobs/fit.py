"""The training stage: the score before it, the loop's callbacks, its checkpoints, and the loop."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.base.callback import Callback, Metrics
from megaplug.energy.monitor import PowerMonitor
from megaplug.errors import Stopped
from megaplug.jobs import gates, synthetic_data
from megaplug.jobs.evaluate import score_held_out, scores_before_training
from megaplug.jobs.prepare import PreparedJob
from megaplug.jobs.stored_config import config_to_store, environment_digests
from megaplug.kernels.sparse_attention import DENSE
from megaplug.launch import signals
from megaplug.models.fast import backends, native_sparse
from megaplug.models.flops import training_flops
from megaplug.reporting.reporter import Reporter
from megaplug.training.acceleration import should_capture, training_kernels
from megaplug.training.callbacks.garbage import FrozenHeap
from megaplug.training.callbacks.profiler import Profiler
from megaplug.training.callbacks.speed import Speed
from megaplug.training.callbacks.user import build_callbacks
from megaplug.training.callbacks.validation import Validation
from megaplug.training.checkpoints.checkpointer import Checkpointer
from megaplug.training.failures import Failures
from megaplug.training.loop import train

log = logging.getLogger(__name__)


def fit(
    prepared: PreparedJob,
    handle: Handle,
    summary: Metrics,
    reporter: Reporter | None,
    failures: Failures,
) -> Metrics:
    """Trains to the last step, and returns the `summary` with what training adds to it."""
    context, job, resume = prepared.context, prepared.context.job, prepared.resume
    torch.manual_seed(job.train.seed + distributed.rank())  # for dropout
    summary = summary | _start(prepared, handle)
    done = resume.sequences_done(resume.step, job.train.batch_size)
    batches = prepared.data.steps(job.train, context.micro_batch_size, done, handle.model.device)
    callbacks = _callbacks(prepared, handle)

    def report(metrics: Metrics) -> None:
        assert reporter is not None
        reporter.step(metrics)
        context.stopwatch.lap("first_step" if metrics["step"] == resume.step + 1 else "training")

    with (
        training_kernels(handle, job.data.packing, context.is_sparse),
        signals.defer_signals() as signal,
    ):
        describe = functools.partial(_describe_checkpoint, prepared, summary, reporter)
        checkpointer = Checkpointer(
            context.folder.checkpoints,
            job.checkpoint,
            describe,
            signal,
            resume.checkpoint,
            job.parallel,
        )
        handle.model.train()
        trained = train(
            handle,
            batches,
            job.train.length,
            job.optim,
            callbacks=callbacks,
            report=report if reporter else None,
            checkpointer=checkpointer,
            max_bad_steps=job.train.max_bad_steps,
            failures=failures,
            cuda_graph=should_capture(job.train.cuda_graph, job.train.length, job.parallel, handle),
        )
    if signal():  # it came during the last save
        raise Stopped(signal())
    return summary | trained


def _start(prepared: PreparedJob, handle: Handle) -> Metrics:
    """Scores the model as it was given, unless the run is resumed, and starts the schedules."""
    context, data, checkpoint = prepared.context, prepared.data, prepared.resume.checkpoint
    metrics = {}
    if checkpoint is not None:
        log.info("Resuming after step %d, from %s.", checkpoint.step, checkpoint.path)
    elif data.eval and context.job.lora.base != "nf4":  # which is not the model as it was given
        with gates.bypass_new_gates(handle):
            metrics = scores_before_training(context, handle, data.eval)
        context.stopwatch.lap("scoring")
    to_prime_on = None if checkpoint else data.train
    gates.start_schedule(handle, context.job.gateskip, to_prime_on, context.micro_batch_size)
    context.stopwatch.lap("priming" if handle.gates else "loading")
    return metrics


def _callbacks(prepared: PreparedJob, handle: Handle) -> list[Callback]:
    job, folder, model = prepared.context.job, prepared.context.folder, handle.model
    steps, first_step, rank = job.train.length, prepared.resume.step, distributed.rank()
    lengths = prepared.data.train.lengths.astype(float)
    pattern, attention = DENSE, model.config._attn_implementation
    if prepared.context.is_sparse:
        pattern, attention = native_sparse.pattern_of(model.config), native_sparse.OWN_BATCHES
    flops = training_flops(model, float(2 * pattern.pairs_in(lengths).sum() / lengths.sum()))
    callbacks: list[Callback] = [Speed(flops, model.device), FrozenHeap()]
    if (traced := job.train.profile_steps) and rank == 0 and first_step < steps:
        callbacks.append(Profiler(folder.trace, traced, steps, model.device, first_step))
    if job.throttle.enabled:
        readings = folder.power_trace(rank, bool(job.throttle.simulate))
        callbacks.append(PowerMonitor(job.throttle, model.device, readings))
    if job.eval.every and prepared.data.eval:
        validate = functools.partial(_validate, prepared, handle, attention)
        callbacks.append(Validation(validate, job.eval.every, steps))
    return callbacks + build_callbacks(job.callbacks)


def _validate(prepared: PreparedJob, handle: Handle, attention: str) -> Metrics:
    """Held-out sequences are never packed, so they get the model's own `attention`."""
    with backends.using(handle.model, attention):
        result = score_held_out(prepared.context, handle, prepared.data.eval)
    kept = {} if handle.gates is None else {"validation/kept": result.kept}
    return {"validation/loss": result.loss, **result.named("validation/perplexity"), **kept}


def _describe_checkpoint(
    prepared: PreparedJob, summary: Metrics, reporter: Reporter | None, step: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What a checkpoint holds beside the state of the training."""
    if reporter is not None:
        reporter.sync_metrics()
    job = prepared.context.job
    manifest = {
        "config": config_to_store(job),
        "data": prepared.digests,
        "splits": [*map(vars, prepared.data.history.splits)],
        "figures": summary,
        "environment": environment_digests(job),
        "rows_done": prepared.resume.sequences_done(step, job.train.batch_size),
    }
    return manifest, synthetic_data.for_checkpoint(prepared.data.train)
