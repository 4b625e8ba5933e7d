"""The training loop.

Nothing in a step waits for the device. Its metrics are copied to the host behind it, and are read
once the next step is queued, so a GPU always has work.

When a callback fails, the steps that are already queued are finished, so that the weights are those
of the last step counted. That step is saved, and then the error is raised.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from types import MappingProxyType

import torch

from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.base.callback import Callback, Metrics, Step
from megaplug.base.causal_lm import CausalLM
from megaplug.base.metrics import PendingMetrics, pending
from megaplug.config import OptimConfig
from megaplug.data.batches import Batch
from megaplug.errors import NotFiniteError
from megaplug.training.captured_step import CapturedStep
from megaplug.training.checkpoints.checkpointer import Checkpointer
from megaplug.training.checkpoints.state import TrainingState
from megaplug.training.failures import Failures
from megaplug.training.one_rank import OneRankWeights
from megaplug.training.optimizer import build_optimizer, lr_multiplier
from megaplug.training.step import GRADIENT_NORM, LR_MULTIPLIER, scalars_on, train_step

log = logging.getLogger(__name__)


class _Timestamp:
    """When the device has done all that was queued before."""

    def __init__(self, device: torch.device) -> None:
        self._host_s, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def since(self, earlier: "_Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._host_s - earlier._host_s
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


@dataclass(frozen=True)
class _QueuedStep:
    number: int
    lr: float
    metrics: PendingMetrics
    began: _Timestamp
    ended: _Timestamp


def train(
    handle: Handle,
    batches: Iterator[Sequence[Batch]],
    steps: int,
    config: OptimConfig,
    *,
    callbacks: Sequence[Callback] = (),
    report: Callable[[Metrics], None] | None = None,
    checkpointer: Checkpointer | None = None,
    max_bad_steps: int = 1,
    failures: Failures | None = None,
    cuda_graph: bool = False,
) -> Metrics:
    """Trains a model, from a checkpoint if there is one, and returns the summary.

    `batches` yields this rank's micro-batches for each step. `report` gets each step's metrics.
    A failure after the last update is left in `failures`, so that the caller can save the model.
    """
    model, state = handle.model, TrainingState(handle, build_optimizer(handle, config), callbacks)
    with ExitStack() as stack:
        failures = failures or stack.enter_context(Failures())
        if checkpointer is not None:
            stack.callback(checkpointer.close)
            if checkpointer.start is not None:
                state.restore(checkpointer.start)
        for callback in callbacks:
            stack.callback(failures.deferring()(callback.close))
            callback.on_train_start()

        last, saved_step = _Timestamp(model.device), state.progress.step
        waiting: deque[_QueuedStep] = deque()

        def finish_steps(ahead: int) -> None:
            nonlocal last
            while len(waiting) > (0 if failures.agreed else ahead):
                done = waiting.popleft()
                metrics = _finish(state, done, done.ended.since(last), failures)
                if report is not None:
                    with failures.deferring():
                        report(metrics)
                failures.agree()
                _require_health(state, max_bad_steps)
                last = done.ended

        weights = stack.enter_context(closing(OneRankWeights(handle)))
        for queued in _queue_steps(state, weights, batches, steps, config, failures, cuda_graph):
            waiting.append(queued)
            saves = checkpointer is not None and checkpointer.is_due(queued.number, steps)
            needs_model = any(callback.uses_model_after(queued.number) for callback in callbacks)
            is_last = queued.number == steps
            if saves or needs_model:
                weights.release()
            finish_steps(0 if saves or needs_model or is_last else _steps_ahead(model, callbacks))
            if needs_model:
                last = _Timestamp(model.device)
            if checkpointer is not None and saves:
                checkpointer.save(state, is_last, failures)
                saved_step = queued.number
                failures.agree()
            if failures.agreed:
                break

        weights.release()
        finish_steps(0)
        if state.progress.step < steps:
            failures.agree()
            if checkpointer is not None and state.progress.step > saved_step:
                checkpointer.save(state, False, failures)
            failures.raise_first()

        progress = state.progress
        summary = {
            "train/steps": steps,
            "train/total_tokens": progress.tokens,
            "train/final_loss": progress.last_loss,
            "train/time_s": progress.time_s,
            "train/mean_tokens_per_s": progress.tokens / progress.time_s,
            **({"train/bad_steps": progress.bad_steps} if progress.bad_steps else {}),
        }
        for callback in callbacks:
            with failures.deferring():
                summary |= callback.on_train_end()
        failures.agree()
    return summary


def _steps_ahead(model: CausalLM, callbacks: Sequence[Callback]) -> int:
    return int(model.device.type == "cuda" and not any(one.pauses for one in callbacks))


def _queue_steps(
    state: TrainingState,
    weights: OneRankWeights,
    batches: Iterator[Sequence[Batch]],
    steps: int,
    config: OptimConfig,
    failures: Failures,
    cuda_graph: bool,
) -> Iterator[_QueuedStep]:
    """Starts one step after another. It ends early if a lone rank fails before an update."""
    handle, device = state.handle, state.model.device
    take_step = CapturedStep(handle, weights) if cuda_graph else train_step
    for number in range(state.progress.step + 1, steps + 1):
        began, multiplier = _Timestamp(device), lr_multiplier(config, number, steps)
        scalars = scalars_on(device, {LR_MULTIPLIER: multiplier, **handle.schedule()})
        random_states, steps_done = state.random_states(), handle.steps_done
        try:
            weights.hold()
            arguments = next(batches), scalars, config.max_grad_norm, weights.copies
            step = take_step(handle, state.optimizer, *arguments)
        except Exception as error:
            # Other ranks are inside this step's collectives, and half an update cannot be saved.
            if distributed.world_size() > 1 or handle.steps_done != steps_done:
                raise
            failures.add(error)
            state.set_random_states(random_states)
            return

        for callback in state.callbacks:
            with failures.deferring():
                callback.on_step_queued(number)
        yield _QueuedStep(number, config.lr * multiplier, pending(step), began, _Timestamp(device))


def _finish(
    state: TrainingState, queued: _QueuedStep, step_s: float, failures: Failures
) -> Metrics:
    """Reads a step's metrics, counts it, and tells the callbacks."""
    metrics = {"step": queued.number, "train/lr": queued.lr, **queued.metrics()}
    loss, norm, progress = metrics["train/loss"], metrics[GRADIENT_NORM], state.progress
    if math.isfinite(loss + norm):
        progress.last_loss, progress.bad_in_a_row = loss, 0
    else:
        progress.bad_steps += 1
        progress.bad_in_a_row += 1
        metrics["train/skipped"] = 1
        message = "At step %d the loss is %.4g and the gradient norm %.4g, so it is skipped."
        log.warning(message, queued.number, loss, norm)

    work_s = queued.ended.since(queued.began)
    tokens = int(metrics["train/tokens"])
    step = Step(queued.number, tokens, work_s, step_s, MappingProxyType(metrics))
    metrics["train/tokens_per_s"] = tokens / step_s
    progress.step, progress.tokens = step.number, progress.tokens + step.tokens
    progress.time_s += step_s
    for callback in state.callbacks:
        with failures.deferring():
            metrics |= callback.on_step_end(step)
    return metrics


def _require_health(state: TrainingState, max_bad_steps: int) -> None:
    step, bad = state.progress.step, state.progress.bad_in_a_row
    if bad >= max_bad_steps:
        raise NotFiniteError(
            f"The loss or its gradient has not been finite from step {step - bad + 1} to {step}, "
            "and train.max_bad_steps allows no more. Try a lower optim.lr or optim.gate_lr."
        )
