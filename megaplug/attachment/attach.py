"""Applies the techniques to a model. The trainer and a user's own loop both come through here.

The order matters. The teacher is copied first, from the model as it was given. The techniques then
add their hooks and parameters, and the loss wraps the root forward, where FSDP has the head
gathered. Sharding comes after that, and the optimizer last: one that is built before sharding holds
parameters that are no longer the model's.
"""

import copy
import functools
import inspect
import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from megaplug.attachment.handle import Handle
from megaplug.attachment.loop_checks import ORDER
from megaplug.attachment.manifest import refuse_frozen_gates, save_gates_too
from megaplug.attachment.model_folder import load
from megaplug.attachment.objective import Objective
from megaplug.base.causal_lm import CausalLM
from megaplug.config import (
    ChunkLossPlanConfig,
    DistillConfig,
    GateSkipConfig,
    LossArguments,
    ThrottleConfig,
)
from megaplug.config.checking import Block, section
from megaplug.distillation.own_teacher import OwnTeacher
from megaplug.distillation.technique import Distillation, distill_weight
from megaplug.energy.own_loop import OwnLoopMonitor
from megaplug.errors import ConfigError, ModelError
from megaplug.gateskip.gates import gates_of
from megaplug.gateskip.technique import GateSkip
from megaplug.models.lora import base_of
from megaplug.models.technique import Technique
from megaplug.moe.balance import LoadBalancing

log = logging.getLogger(__name__)

# As a teacher: the model itself, without the adapters and the gates that it is about to get.
WITHOUT_ADAPTERS = nn.Module()
_DEFAULT_WARMUP = (
    "The budget reaches gateskip.budget_end=%g only after %d steps, so a shorter run ends with a "
    "model that skips less. Set gateskip.budget_warmup_steps, to about 40%% of your steps."
)


def attach(
    model: nn.Module,
    *,
    gateskip: GateSkipConfig | Mapping[str, Any] | None = None,
    distill: DistillConfig | Mapping[str, Any] | None = None,
    teacher: nn.Module | None = None,
    chunk_loss: ChunkLossPlanConfig | Mapping[str, Any] | None = None,
    loss: LossArguments | Mapping[str, Any] | None = None,
    throttle: ThrottleConfig | Mapping[str, Any] | None = None,
) -> Handle:
    """Changes a transformers causal language model in place.

    Called with `labels`, the model then returns the total loss, with every technique's terms. With
    `chunk_loss` such a call returns no logits. Without `labels` it returns logits as before,
    through the gates. Each block takes its dataclass, or a mapping of that one's fields, such as a
    block of a Hydra config.

    Args:
        gateskip: adds gates. A model from `megaplug.load` keeps the ones that it has, and
            without this argument stays at its saved budget.
        distill: trains the model toward a teacher's distribution.
        teacher: a loaded model, in place of `distill.teacher`. It is frozen, and follows the
            model to its device, and to its dtype if that is narrower.
        chunk_loss: computes the head and cross-entropy in chunks of tokens.
        loss: how the cross-entropy is normalised, and how routers are balanced.
        throttle: reads the GPU's power from the second step on, and may act on it.
    """
    wrapped, student = model, base_of(model)
    refuse_frozen_gates(student)
    if _is_attached(student):
        raise ModelError("This model is attached already. Call attach once, with every technique.")
    warmup_is_default = has_default_warmup(gateskip)
    gateskip = _block("gateskip", GateSkipConfig, gateskip)
    distill = _block("distill", DistillConfig, distill) or DistillConfig()
    chunk_loss = _block("chunk_loss", ChunkLossPlanConfig, chunk_loss)
    loss = _block("loss", LossArguments, loss) or LossArguments()
    throttle = _block("throttle", ThrottleConfig, throttle)
    weight = distill_weight(distill, gateskip, teacher is not None or bool(distill.teacher))
    gateskip = gateskip if gateskip and gateskip.enabled else None

    techniques: list[Technique] = []
    if weight and teacher is WITHOUT_ADAPTERS:
        without_gates = functools.partial(_without_gates, student)
        techniques.append(OwnTeacher(student, weight, chunk_loss is not None, without_gates))
    elif weight:
        source = _teacher_for(wrapped, distill.teacher, teacher)
        teachers_own = techniques_in(source)
        techniques.append(
            Distillation(student, source, weight, teachers_own, chunk_loss is not None)
        )
    if gateskip is not None and gates_of(student) is None:
        _require_undistributed(wrapped, "so each rank would train gates of its own")
    techniques += techniques_in(student, gateskip, loss)

    monitor = OwnLoopMonitor(throttle) if throttle and throttle.enabled else None
    handle = attach_techniques(student, techniques, loss, chunk_loss, monitor)
    save_gates_too(wrapped)
    if gateskip is not None and warmup_is_default and gateskip.shortfall(0):
        log.warning(_DEFAULT_WARMUP, gateskip.budget_end, gateskip.budget_warmup_steps)
    return handle


def techniques_in(
    model: CausalLM, gateskip: GateSkipConfig | None = None, loss: LossArguments | None = None
) -> list[Technique]:
    """The techniques that live inside a model. Without configs, those that it has already."""
    techniques: list[Technique] = []
    if gateskip is not None or gates_of(model) is not None:
        techniques.append(GateSkip(model, gateskip))
    if (balancing := LoadBalancing(model, loss or LossArguments("default"))).applies:
        techniques.append(balancing)
    return techniques


def attach_techniques(
    model: CausalLM,
    techniques: Sequence[Technique],
    loss: LossArguments,
    chunk_loss: ChunkLossPlanConfig | None,
    monitor: OwnLoopMonitor | None = None,
) -> Handle:
    """Installs the techniques, in their order, and the loss around them."""
    names = [name for t in techniques for name in (type(t).__name__, t.state_key, *t.loss_names)]
    if repeated := [name for name in names if name is not None and names.count(name) > 1]:
        raise ValueError(f"Two techniques use the name {repeated[0]}.")
    # Made before anything is changed, so that what it refuses leaves the model as it was.
    objective = Objective(model, techniques, loss, chunk_loss)
    for technique in techniques:
        technique.install()
    objective.install(model)
    return Handle(model, techniques, objective, monitor)


def has_default_warmup(gateskip: GateSkipConfig | Mapping[str, Any] | None) -> bool:
    """Whether the user has left the budget's warm-up unset, as far as that can be told."""
    if isinstance(gateskip, GateSkipConfig):
        return gateskip.budget_warmup_steps == GateSkipConfig.budget_warmup_steps
    return isinstance(gateskip, Mapping) and "budget_warmup_steps" not in gateskip


def _teacher_for(student: nn.Module, path: str | None, given: nn.Module | None) -> CausalLM:
    if given is not None:
        if not isinstance(given, nn.Module):
            raise ConfigError("teacher must be a loaded model. Give a path as distill.teacher.")
        teacher = base_of(given)
        if not set(teacher.parameters()).isdisjoint(student.parameters()):
            raise ModelError(
                "The teacher shares weights with the model, so freezing it would freeze those. "
                "Leave it out to distil from a copy of the model as it is now."
            )
        return teacher
    if path:
        return cast(CausalLM, load(path))
    _require_undistributed(student, "so it cannot be copied as its own teacher")
    return copy.deepcopy(base_of(student))


def _without_gates(model: nn.Module) -> AbstractContextManager[None]:
    return nullcontext() if (gates := gates_of(model)) is None else gates.bypassed()


def _require_undistributed(model: nn.Module, consequence: str) -> None:
    wrappers = FSDPModule, FullyShardedDataParallel, DistributedDataParallel
    if any(isinstance(module, wrappers) for module in model.modules()):
        raise ModelError(f"The model is sharded or wrapped in DDP already, {consequence}. {ORDER}")


def _is_attached(model: nn.Module) -> bool:
    """A trainer may have replaced the forward, but not the objective's hook."""

    def is_ours(function: Any) -> bool:
        return isinstance(getattr(function, "__self__", function), Objective)

    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    return is_ours(inspect.unwrap(model.forward, stop=is_ours)) or any(map(is_ours, hooks))


def _block(name: str, kind: type[Block], value: Any) -> Block | None:
    return None if value is None else section(name, kind, value)
