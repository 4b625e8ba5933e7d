"""The training command: check, train on every rank, save, then evaluate and export on rank 0."""

import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from megaplug import model_folder, ranks
from megaplug.app import saved_model, speed, ungating
from megaplug.app.exporting import export
from megaplug.app.generated_text import generated_rows
from megaplug.app.launch import is_first_process, launch, leave_group
from megaplug.app.opening import claimed_folder, logging_if
from megaplug.app.preflight import Plan, plan_training
from megaplug.attachment import Attachment
from megaplug.config import JobConfig
from megaplug.data.batches import Batch, packed_micro_batches, sample_batch, shuffled_steps
from megaplug.data.rows import spread
from megaplug.evaluation.perplexity import score
from megaplug.gateskip.calibration import calibrate
from megaplug.gateskip.gates import gates_of
from megaplug.models.flops import training_flops
from megaplug.models.freezing import freeze
from megaplug.reporting.reporter import Reporter
from megaplug.reporting.wandb_view import WandbView
from megaplug.training.callbacks import Callback, Metrics
from megaplug.training.callbacks.garbage import FrozenHeap
from megaplug.training.callbacks.gate_statistics import GateStatistics
from megaplug.training.callbacks.power import PowerMonitor
from megaplug.training.callbacks.profiler import Profiler
from megaplug.training.callbacks.speed import Speed
from megaplug.training.loop import train
from megaplug.training.sharding import shard

log = logging.getLogger(__name__)


def run(job: JobConfig, path: Path) -> None:
    with claimed_folder("train", job, path) as folder:
        with logging_if(is_first_process(), folder):
            plan = plan_training(job, folder)
        launch(functools.partial(_run_rank, plan), plan.world_size)


def _run_rank(plan: Plan, device: torch.device) -> None:
    job, folder = plan.setting.job, plan.setting.folder
    first = ranks.rank() == 0
    with logging_if(first, folder):
        with speed.explaining_failures(plan.setting):
            generated, figures = generated_rows(plan.setting, plan.train_rows, device)
        plan = plan.with_more_rows(generated)
        if not first:
            _train_and_save(plan, device, report=lambda _: None)
            leave_group()
            return
        wandb = WandbView(job.wandb, job.model.model_id, dataclasses.asdict(job), folder.path)
        with Reporter(folder, wandb, job.train.steps) as reporter:
            reporter.record(figures | _train_and_save(plan, device, reporter.step))
            leave_group()
            gc.collect()  # hooks keep the sharded model in a cycle
            _after_training(plan, device, reporter)


def _train_and_save(plan: Plan, device: torch.device, report: Callable[[Metrics], None]) -> Metrics:
    setting, job = plan.setting, plan.setting.job
    torch.manual_seed(job.train.seed)
    model = setting.load_model(torch.float32)
    freeze(model, job.model.freeze)
    if (given_gates := gates_of(model)) is not None:
        given_gates.requires_grad_(True)  # `freeze` is for the backbone
    figures: Metrics = {}
    with speed.explaining_failures(setting):
        # A model's own gates keep their budget until it is scored.
        first = given_gates.budget if given_gates else job.gateskip.budget_start
        held = dataclasses.replace(job.gateskip, budget_start=first, budget_warmup_steps=1)
        attachment = setting.attach(model, held)
        speed.prepare(setting, model, device)
        shard(model, device, setting.dtype)
        gates = attachment.gates
        torch.manual_seed(job.train.seed + ranks.rank())  # for dropout

        if plan.eval_rows:
            log.info("Scoring the model before training.")
            with gates.bypassed() if gates and not given_gates else nullcontext():
                before = score(model, setting.batches(plan.eval_rows, device))
            figures["eval/perplexity_before"] = before.perplexity
        if gates is not None:
            gates.restart(job.gateskip)
            if job.gateskip.priming_tokens and not given_gates:
                log.info("Measuring how much each branch matters.")
                attachment.prime(sample_batch(plan.train_rows, job.gateskip.priming_tokens, device))
            if gates.budget < 1:
                calibrate(model, gates, _calibration_batches(plan, device), others=False)

        batches, callbacks = _batches(plan, device), _callbacks(plan, model, attachment, device)
        with speed.kernels(setting, model):
            figures |= train(
                model, attachment, batches, job.train.steps, job.optim, callbacks, report
            )

    if gates is not None:
        figures["gateskip/calibration_kept"] = attachment.calibrate(
            _calibration_batches(plan, device)
        )
        figures["gateskip/budget"] = gates.budget
    model_folder.save(model, setting.folder.model, tokenizer=setting.tokenizer)
    return figures


def _calibration_batches(plan: Plan, device: torch.device) -> list[Batch]:
    """Training rows, so that the share kept on held-out text is a real test."""
    log.info("Calibrating the gates' threshold.")
    rows = spread(plan.train_rows, plan.setting.job.gateskip.calibration_rows)
    return plan.setting.batches(rows, device)


def _batches(plan: Plan, device: torch.device) -> Iterator[list[Batch]]:
    setting, config = plan.setting, plan.setting.job.train
    if plan.packs is None:
        steps = shuffled_steps(plan.train_rows, config.batch_size, config.seed)
        return (setting.batches(rows, device) for rows in steps)
    return (
        packed_micro_batches(packs, setting.rows_at_once, setting.job.data.seq_len, device)
        for packs in shuffled_steps(plan.packs, config.batch_size, config.seed)
    )


def _callbacks(
    plan: Plan, model: Any, attachment: Attachment, device: torch.device
) -> list[Callback]:
    config, lengths = plan.setting.job.train, plan.train_rows.lengths
    tokens_around = float((lengths * lengths).sum() / lengths.sum())
    callbacks: list[Callback] = [Speed(training_flops(model, tokens_around), device), FrozenHeap()]
    if config.profile_steps and ranks.rank() == 0:
        callbacks.append(
            Profiler(plan.setting.folder.trace, config.profile_steps, config.steps, device)
        )
    if attachment.gates is not None:
        callbacks.append(GateStatistics(attachment.gates))
    if (throttle := plan.setting.job.throttle).enabled:
        trace = plan.setting.folder.power if ranks.rank() == 0 else None
        callbacks.append(PowerMonitor(throttle, device, trace))
    return callbacks


def _after_training(plan: Plan, device: torch.device, reporter: Reporter) -> None:
    setting = plan.setting.with_model_at(plan.setting.folder.model)
    if setting.job.eval.enabled:
        model = saved_model.open_model(setting, device)
        saved_model.evaluate(setting, model, plan.eval_rows, reporter)
        saved_model.write_samples(setting, model)
        del model
        gc.collect()
    job = setting.job
    if job.export.enabled and job.gateskip.enabled and job.gateskip.settle_steps:
        ungating.settle(setting, plan.train_rows, device)
        gc.collect()
    if plan.export_obstacle:
        reporter.record({"export/skipped": plan.export_obstacle})
    elif setting.job.export.enabled:
        export(setting, plan.train_rows, plan.eval_rows, device, reporter)
