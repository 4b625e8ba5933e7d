"""GateSkip, the chunked loss and the throttler in transformers' `Trainer`, and in TRL's."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import FSDPModule

from megaplug.attachment.attach import attach, has_default_warmup
from megaplug.attachment.manifest import save_gates_too
from megaplug.base import distributed
from megaplug.config import OptimConfig
from megaplug.config.checking import section
from megaplug.config.gateskip import WARMUP_SHARE, GateSkipConfig
from megaplug.errors import CheckpointError, ConfigError, refuse_newer_format
from megaplug.gateskip.calibration import calibrate
from megaplug.gateskip.gates import Gates, gates_of
from megaplug.models.gated.modeling_gated import GATE_WEIGHTS
from megaplug.models.io.gate_record import CALLBACK_KEY
from megaplug.models.lora import base_of, has_adapters
from megaplug.models.shards import gathered, is_sharded

STATE_VERSION = 1
_OTHER_MODEL = (
    "The Trainer has another model than megaplug.TrainerCallback was given. If it loads its own, "
    "use trainer.add_callback(megaplug.TrainerCallback(trainer.model, ...))."
)


class TrainerCallback(transformers.TrainerCallback):
    """Attaches to the model at once, and makes the handle's calls for the `Trainer`.

    `gate_lr` is the gates' peak learning rate, or None to leave that to the optimizer. The other
    keywords are `attach`'s. Unless `gateskip` sets `budget_warmup_steps`, the budget falls over a
    share of the `Trainer`'s steps. A dataclass keeps its default in a run that is long enough.
    """

    def __init__(
        self, model: nn.Module, *, gate_lr: float | None = OptimConfig.gate_lr, **techniques: Any
    ) -> None:
        given: Any = techniques.get("gateskip")
        self._sizes_warmup, self._is_mapping = has_default_warmup(given), isinstance(given, Mapping)
        if self._sizes_warmup:  # in a copy, once the run's length is known
            config = section("gateskip", GateSkipConfig, given)
            techniques["gateskip"] = dataclasses.replace(config, budget_warmup_steps=1)
        self.handle = attach(model, **techniques)
        self._adopt(model)
        self._gate_lr = gate_lr
        self._gate_factor = 1.0
        self._before_step: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._unlogged: dict[str, float] = {}

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """TRL adds the adapters of a `peft_config` itself, which freezes the gates."""
        gates, model = self.handle.gates, parts["model"]
        if base_of(model) is not self.handle.model:
            raise ConfigError(_OTHER_MODEL)
        if gates is not None and gates.reference and has_adapters(model):
            for weight in gates.requires_grad_(True).parameters():
                weight.data = weight.data.float()  # and on a quantized model TRL rounds them
        save_gates_too(model)
        self._adopt(model)

    def _adopt(self, model: nn.Module) -> None:
        if self.handle.gates and self.handle.gates.stand_ins and hasattr(model, "peft_config"):
            vars(model)["load_adapter"] = functools.partial(_load_adapter_and_gates, model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if base_of(parts["model"]) is not self.handle.model:
            raise ConfigError(_OTHER_MODEL)
        if getattr(args, "sync_ref_model", False) and self.handle.gates is not None:
            raise ConfigError("sync_ref_model must be false: TRL cannot synchronize gates.")
        if args.n_gpu > 1:
            raise ConfigError(
                "With several GPUs in one process the Trainer uses DataParallel, which cannot copy "
                "an attached model. Start it with torchrun or accelerate launch, or on one GPU."
            )
        if (gates := self.handle.gates) is not None:
            groups = parts["optimizer"].param_groups
            found = [group for group in groups if any(p is gates.bias for p in group["params"])]
            if not found or not gates.bias.requires_grad:
                raise ConfigError(
                    "The optimizer lacks the gates, or they are frozen. The order is: "
                    "get_peft_model, this callback, and then the optimizer."
                )
            peak = found[0].get("initial_lr", found[0]["lr"])
            self._gate_factor = self._gate_lr / peak if self._gate_lr is not None and peak else 1.0
            if self._sizes_warmup:
                gates.config.budget_warmup_steps = self._warmup_for(state.max_steps)
            elif shortfall := gates.config.shortfall(state.max_steps):
                raise ConfigError(
                    f"{shortfall} Set it to at most {state.max_steps}, or leave it out."
                )
        if state.global_step:
            named = args.resume_from_checkpoint
            self._resume(state, named if isinstance(named, str) else _checkpoint_of(args, state))

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Under a trainer's own loss, the gates' terms are scaled as that loss will be."""
        scaler = getattr(parts["optimizer"], "scaler", None)
        self.handle.objective.loss_scale = 1.0 if scaler is None else scaler.get_scale()
        self.handle.objective.riding_weight = 1 / args.gradient_accumulation_steps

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
        self._unlogged.pop("loss", None)
        self._forget_early_best(state)
        self._note_state(state)  # at every step, since a later callback may yet ask for a save

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (gates := self.handle.gates) is not None and self._fsdp_omits(gates):
            tensors = {name: part.cpu().contiguous() for name, part in _whole(gates).items()}
            if args.should_save:
                save_file(tensors, _checkpoint_of(args, state) / GATE_WEIGHTS)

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
            self._resume(transformers.TrainerState.load_from_json(best), best.parent)
        batches, sequences = [], 0
        for batch in parts["train_dataloader"]:
            batches.append(batch)
            sequences += args.per_device_train_batch_size * distributed.world_size()
            if sequences >= gates.config.calibration_rows:
                break
        if batches:
            # Under FSDP only the outermost model gathers the weights.
            model = parts["model"] if isinstance(parts["model"], FSDPModule) else self.handle.model
            calibrate(cast(Any, model), gates, batches)

    def _warmup_for(self, steps: int) -> int:
        default = GateSkipConfig.budget_warmup_steps
        keeps_default = not self._is_mapping and steps >= default
        return default if keeps_default else max(1, int(WARMUP_SHARE * steps))

    def _forget_early_best(self, state: Any) -> None:
        """A model that skips less scores better, so only those at `budget_end` may compete."""
        gates, best_step = self.handle.gates, state.best_global_step or state.global_step - 1
        if gates is not None and gates.config.shortfall(best_step):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def _note_state(self, state: Any) -> None:
        """Of a model with adapters the Trainer saves those alone, so the gates go in here."""
        saved = {"format_version": STATE_VERSION, "handle": self.handle.state_dict()}
        if (gates := self.handle.gates) is not None:
            saved["warmup_steps"] = gates.config.budget_warmup_steps
            if has_adapters(self.handle.model) and gates.stand_ins is None:  # those are too large
                saved["gates"] = {name: part.tolist() for name, part in _whole(gates).items()}
            elif self._fsdp_omits(gates):  # by which their file is known again
                saved["biases"] = gathered(gates.bias).tolist()
        state.stateful_callbacks[CALLBACK_KEY] = saved

    def _resume(self, state: Any, folder: str | Path) -> None:
        gates = self.handle.gates
        if (saved := state.stateful_callbacks.get(CALLBACK_KEY)) is None:
            if gates is not None:
                raise CheckpointError(
                    "This checkpoint was saved without megaplug.TrainerCallback, so it lacks the "
                    "gates' state. Load its weights, and train without resume_from_checkpoint."
                )
            self.handle.steps_done = state.global_step
            return
        refuse_newer_format("The checkpoint", saved["format_version"], STATE_VERSION, ConfigError)
        if gates is not None and self._sizes_warmup and "warmup_steps" in saved:
            # Sized anew for a longer run, the warm-up would raise the budget again.
            gates.config.budget_warmup_steps = min(saved["warmup_steps"], state.max_steps)
        self.handle.load_state_dict(saved["handle"])
        if gates is not None and "gates" in saved:
            gates.assign({name: torch.tensor(values) for name, values in saved["gates"].items()})
        elif gates is not None and self._fsdp_omits(gates):
            gates.assign(_read_gates(Path(folder, GATE_WEIGHTS), saved["biases"]))

    def _fsdp_omits(self, gates: Gates) -> bool:
        """Of a sharded model with adapters, the Trainer saves and restores those alone."""
        model = self.handle.model
        return gates.stand_ins is not None and has_adapters(model) and is_sharded(model)


def _checkpoint_of(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _whole(gates: Gates) -> dict[str, torch.Tensor]:
    return {name: gathered(part) for name, part in gates.state_dict().items()}


def _read_gates(file: Path, biases: list[float]) -> dict[str, torch.Tensor]:
    tensors = load_file(file) if file.exists() else {}
    if not tensors or tensors["bias"].tolist() != biases:
        raise CheckpointError(
            f"{file} does not hold the gates of the checkpoint that is resumed. Name that "
            "checkpoint in the training argument resume_from_checkpoint too."
        )
    return tensors


def _load_adapter_and_gates(model: Any, folder: str, *args: Any, **options: Any) -> Any:
    """The Trainer restores a model with adapters by `load_adapter` alone."""
    loaded = type(model).load_adapter(model, folder, *args, **options)
    if (file := Path(folder, GATE_WEIGHTS)).exists():
        cast(Gates, gates_of(base_of(model))).load_state_dict(load_file(file))
    return loaded
