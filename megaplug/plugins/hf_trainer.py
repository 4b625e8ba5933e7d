"""GateSkip, the chunked loss and the throttler in transformers' `Trainer`."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from megaplug import ranks
from megaplug.attachment import GATE_LR, attach
from megaplug.errors import ConfigError, refuse_newer_format
from megaplug.models.adapters import has_adapters

log = logging.getLogger(__name__)

STATE_VERSION = 1
WARMUP_SHARE = 0.4  # of the steps, as in conf/gateskip/model_wide.yaml
_STATE = "megaplug"  # its key in a checkpoint's trainer_state.json


class TrainerCallback(transformers.TrainerCallback):
    """Attaches to the model at once, and makes the handle's calls for the `Trainer`.

    `gate_lr` is the gates' peak learning rate, or None to leave that to the optimizer. The other
    keywords are `attach`'s. If `gateskip` is a mapping without `budget_warmup_steps`, the budget
    falls over a share of the `Trainer`'s steps.
    """

    def __init__(self, model: Any, *, gate_lr: float | None = GATE_LR, **techniques: Any) -> None:
        self.handle = attach(model, **techniques)
        self._model, self._gate_lr = model, gate_lr
        given = techniques.get("gateskip")
        self._sizes_warmup = isinstance(given, Mapping) and "budget_warmup_steps" not in given
        self._gate_factor = 1.0
        self._before_step: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._unlogged: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.label_smoothing_factor:
            raise ConfigError("label_smoothing_factor must be 0: it bypasses the model's own loss.")
        if args.n_gpu > 1:
            raise ConfigError(
                "With several GPUs in one process the Trainer uses DataParallel, which cannot copy "
                "an attached model. Start it with torchrun or accelerate launch, or on one GPU."
            )
        if (gates := self.handle.gates) is not None:
            groups = parts["optimizer"].param_groups
            found = [group for group in groups if any(p is gates.bias for p in group["params"])]
            if not found:
                raise ConfigError("The optimizer lacks the gates. Make it after this callback.")
            peak = found[0].get("initial_lr", found[0]["lr"])
            self._gate_factor = self._gate_lr / peak if self._gate_lr is not None and peak else 1.0
            if self._sizes_warmup:
                gates.config.budget_warmup_steps = max(1, int(WARMUP_SHARE * state.max_steps))
            elif shortfall := gates.config.shortfall(state.max_steps):
                log.warning("%s", shortfall)
        if state.global_step:
            self._resume(state)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        gates = self.handle.gates
        if gates is not None and self._gate_factor != 1:
            self._before_step = [(p, p.detach().clone()) for p in gates.parameters()]

    @torch.no_grad()
    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Stretches the gates' move, which is what a higher rate does. A group of their own would
        not fit the optimizer and the scheduler that the Trainer rebuilds when it resumes."""
        while self._before_step:
            weight, before = self._before_step.pop()
            weight.copy_(before + (weight - before) * self._gate_factor)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metrics = self.handle.end_step()
        # The Trainer has a `loss` and a `train/` of its own.
        self._unlogged = {key.removeprefix("train/"): value for key, value in metrics.items()}
        del self._unlogged["loss"]
        self._note_state(state)  # at every step, since a later callback may yet ask for a save

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """The Trainer's integrations have been called already, so W&B is told here."""
        if "loss" not in logs:
            return
        metrics, self._unlogged = self._unlogged, {}
        state.log_history[-1].update(metrics)
        logs.update({key: value for key, value in metrics.items() if key.count("/") < 2})
        if "wandb" in args.report_to and (run := getattr(sys.modules.get("wandb"), "run", None)):
            named = {k if "/" in k else f"train/{k}": value for k, value in metrics.items()}
            run.log({**named, "train/global_step": state.global_step})

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        state.log_history[-1].update(self.handle.close())
        if (gates := self.handle.gates) is None:
            return
        if args.load_best_model_at_end and state.best_model_checkpoint:
            best = Path(state.best_model_checkpoint, transformers.trainer.TRAINER_STATE_NAME)
            self._resume(transformers.TrainerState.load_from_json(best))
        batches, rows = [], 0
        for batch in parts["train_dataloader"]:
            batches.append(batch)
            rows += args.per_device_train_batch_size * ranks.world_size()
            if rows >= gates.config.calibration_rows:
                break
        if batches:
            self.handle.calibrate(batches)

    def _note_state(self, state: Any) -> None:
        """Of a model with adapters the Trainer saves those alone, so the gates go in here."""
        saved = {"format_version": STATE_VERSION, "handle": self.handle.state_dict()}
        if (gates := self.handle.gates) is not None:
            saved["warmup_steps"] = gates.config.budget_warmup_steps
            if has_adapters(self._model):
                saved["gates"] = {name: part.tolist() for name, part in gates.state_dict().items()}
        state.stateful_callbacks[_STATE] = saved

    def _resume(self, state: Any) -> None:
        if (saved := state.stateful_callbacks.get(_STATE)) is None:
            log.warning("This checkpoint was saved without megaplug, so the gates start anew.")
            return
        refuse_newer_format("The checkpoint", saved["format_version"], STATE_VERSION, ConfigError)
        gates = self.handle.gates
        if gates is not None and self._sizes_warmup and "warmup_steps" in saved:
            # Sized anew for a longer run, the warm-up would raise the budget again.
            gates.config.budget_warmup_steps = saved["warmup_steps"]
        self.handle.load_state_dict(saved["handle"])
        if gates is not None and "gates" in saved:
            gates.load_state_dict({name: torch.tensor(v) for name, v in saved["gates"].items()})
