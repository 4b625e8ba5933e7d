"""The training loop.

Nothing in a step waits for the device. Its figures are copied to the host behind it, and are read
once the next step is queued, so a GPU always has work.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from megaplug.attachment import Attachment
from megaplug.config import OptimConfig
from megaplug.data.batches import Batch
from megaplug.errors import TrainingError
from megaplug.training.callbacks import Callback, Metrics, Step
from megaplug.training.optimizer import build_optimizer, gradient_norm, lr_share, update
from megaplug.transfers import Staged


class _Moment:
    """When the device has done all that was queued before."""

    def __init__(self, device: torch.device) -> None:
        self._host_s, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def since(self, earlier: "_Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._host_s - earlier._host_s
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


@dataclass(frozen=True)
class _Queued:
    number: int
    lr: float
    metrics: Callable[[], Metrics]
    norm: Staged
    began: _Moment
    ended: _Moment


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
    model.train()
    tokens = time_s = 0.0
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.close)
            callback.on_train_start()
        last = _Moment(model.device)
        queue = _queue_steps(model, attachment, batches, steps, config, callbacks)
        if model.device.type == "cuda" and not any(callback.pauses for callback in callbacks):
            queue = one_behind(queue)

        for queued in queue:
            metrics, ended = _read(queued), queued.ended
            step_s, last = ended.since(last), ended
            step = Step(
                queued.number, int(metrics["train/tokens"]), ended.since(queued.began), step_s
            )
            for callback in callbacks:
                metrics |= callback.on_step_end(step)
            report(metrics | {"train/tokens_per_s": step.tokens / step_s})
            tokens, time_s = tokens + step.tokens, time_s + step_s

        figures = {
            "train/steps": steps,
            "train/total_tokens": int(tokens),
            "train/final_loss": metrics["train/loss"],
            "train/time_s": time_s,
            "train/mean_tokens_per_s": tokens / time_s,
        }
        for callback in callbacks:
            figures |= callback.on_train_end()
    return figures


def _queue_steps(
    model: Any,
    attachment: Attachment,
    batches: Iterator[Sequence[Batch]],
    steps: int,
    config: OptimConfig,
    callbacks: Sequence[Callback],
) -> Iterator[_Queued]:
    optimizer, device = build_optimizer(model, config), model.device
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    for number in range(1, steps + 1):
        began, share = _Moment(device), lr_share(config, number, steps)
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * share

        micro_batches = next(batches)
        attachment.begin_step(micro_batches)
        for batch in micro_batches:
            model(**batch, use_cache=False).loss.backward()
        sound, metrics = attachment.queue_end_step()
        norm = gradient_norm(model)
        update(optimizer, norm, config.max_grad_norm, skip=~(sound & norm.isfinite()))

        for callback in callbacks:
            callback.on_step_queued(number)
        yield _Queued(number, config.lr * share, metrics, Staged(norm), began, _Moment(device))


def one_behind(queue: Iterator[_Queued]) -> Iterator[_Queued]:
    """The same steps, each handed on only once the next is queued."""
    for earlier, _ in itertools.pairwise(itertools.chain(queue, [None])):
        assert earlier is not None
        yield earlier


def _read(queued: _Queued) -> Metrics:
    metrics, norm = queued.metrics(), float(queued.norm.read())
    if not math.isfinite(metrics["train/loss"] + norm):
        raise TrainingError(
            f"At step {queued.number} the loss is {metrics['train/loss']:.4g} and the "
            f"gradient norm {norm:.4g}. Try a lower optim.lr or optim.gate_lr."
        )
    return {"step": queued.number, "train/lr": queued.lr, **metrics, "train/grad_norm": norm}
