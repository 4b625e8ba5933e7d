"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from megaplug.attachment import Attachment
from megaplug.config import OptimConfig
from megaplug.data.batches import Batch
from megaplug.errors import TrainingError
from megaplug.training.callbacks import Callback, Metrics, Step
from megaplug.training.optimizer import build_optimizer, clip_gradients, lr_share


def train(
    model: Any,
    attachment: Attachment,
    batches: Iterator[Sequence[Batch]],
    steps: int,
    config: OptimConfig,
    callbacks: Sequence[Callback],
    report: Callable[[Metrics], None],
) -> Metrics:
    """Trains a sharded model, and returns the run's final figures.

    `batches` yields this rank's micro-batches for each step. `report` gets each step's metrics.
    """
    optimizer = build_optimizer(model, config)
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    model.train()
    tokens = 0.0
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.close)
            callback.on_train_start()
        began = last = time.perf_counter()

        for number in range(1, steps + 1):
            share = lr_share(config, number, steps)
            for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
                group["lr"] = peak_lr * share
            metrics = {"step": number, "train/lr": config.lr * share}
            metrics |= _step(model, attachment, next(batches), optimizer, config.max_grad_norm)

            step = Step(number, int(metrics["train/tokens"]), time.perf_counter() - last)
            for callback in callbacks:
                metrics |= callback.on_step_end(step)
            now = time.perf_counter()
            report(metrics | {"train/tokens_per_s": step.tokens / (now - last)})
            last, tokens = now, tokens + step.tokens

        figures = {
            "train/steps": steps,
            "train/total_tokens": int(tokens),
            "train/final_loss": metrics["train/loss"],
            "train/time_s": last - began,
            "train/mean_tokens_per_s": tokens / (last - began),
        }
        for callback in callbacks:
            figures |= callback.on_train_end()
    return figures


def _step(
    model: Any,
    attachment: Attachment,
    micro_batches: Sequence[Batch],
    optimizer: torch.optim.Optimizer,
    max_grad_norm: float | None,
) -> Metrics:
    attachment.begin_step(micro_batches)
    for batch in micro_batches:
        model(**batch, use_cache=False).loss.backward()
    metrics = attachment.end_step()
    norm = clip_gradients(model, max_grad_norm)
    if not math.isfinite(metrics["train/loss"] + norm):
        raise TrainingError(
            f"At step {attachment.steps_done} the loss is {metrics['train/loss']:.4g} and the "
            f"gradient norm {norm:.4g}. Try a lower optim.lr or optim.gate_lr."
        )
    if metrics["train/tokens"]:  # otherwise momentum and decay alone would move the weights
        optimizer.step()
    optimizer.zero_grad()
    return metrics | {"train/grad_norm": norm}
