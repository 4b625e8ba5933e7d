"""Knowledge distillation, as a technique.

The student learns from a frozen teacher's whole distribution over the next token, and not only from
the one token in the text. The teacher may be any model with the student's vocabulary. Most often it
is the student itself, as it was before training. The teacher is none of the student's modules, so
it is never trained or saved.
"""

import functools
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.config import DistillConfig, GateSkipConfig
from megaplug.errors import ConfigError, TrainingError
from megaplug.kernels.distillation import TeacherOutput
from megaplug.kernels.head_loss import LogitRule
from megaplug.losses.products import head_logits
from megaplug.models.head import find_head, find_rule, run_to_head
from megaplug.models.shards import is_sharded
from megaplug.models.technique import KL_DIVERGENCE, Technique

log = logging.getLogger(__name__)

_STUDENTS_OWN = ("output_router_logits", "output_hidden_states", "cache", "past_key_values")


def distill_weight(
    distill: DistillConfig, gateskip: GateSkipConfig | None, has_teacher: bool
) -> float:
    """The KL divergence's share of the loss, which either config block may give."""
    if distill.weight is not None:
        return distill.weight
    if gateskip is not None and gateskip.enabled and gateskip.distill_weight:
        return gateskip.distill_weight
    if has_teacher:
        raise ConfigError(
            "There is a teacher, but distill.weight is not set. Try distill.weight=0.5."
        )
    if gateskip is not None and gateskip.distill_weight:
        log.warning("Without gates, gateskip.distill_weight is not used. distill.weight would be.")
    return 0.0


class Distillation(Technique):
    """`teacher_techniques` are those that the teacher was trained with, such as its own gates.

    With `chunked`, the teacher's logits never exist whole either.
    """

    loss_names = (KL_DIVERGENCE,)
    changes_loss, needs_master_weights = True, False

    def __init__(
        self,
        student: CausalLM,
        teacher: CausalLM,
        weight: float,
        teacher_techniques: Sequence[Technique],
        chunked: bool,
    ) -> None:
        sizes = [model.config.get_text_config().vocab_size for model in (teacher, student)]
        if sizes[0] != sizes[1]:
            raise ConfigError(
                f"The teacher has a vocabulary of {sizes[0]} tokens, and the student one of "
                f"{sizes[1]}. Allowed as distill.teacher: a model with the student's size, "
                "which for a new model is model.scratch_config.vocab_size."
            )
        self.teacher, self.teacher_techniques, self._weight = teacher, teacher_techniques, weight
        # How a user has sharded the head is unknown, so only its own forward may read it.
        self._rule = teacher_rule(teacher, chunked and not is_sharded(teacher))
        self._placed: tuple[torch.device, torch.dtype] | None = None

    def install(self) -> None:
        self.teacher.eval().requires_grad_(False)

    def prepare(self, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
        self._place(device, dtype)

    def frozen_models(self) -> list[CausalLM]:
        return [self.teacher]

    def teacher_output(self, inputs: dict[str, Any], like: Tensor) -> TeacherOutput:
        self._place(like.device, like.dtype)
        if self._rule is None:
            output = self._forward(**inputs).logits
        else:
            head = self.teacher.get_output_embeddings()
            _, output = run_to_head(self._forward, head, inputs, self._rule)
        return teacher_output_of(self.teacher, output, self._rule, self._weight)

    @torch.no_grad()
    def _forward(self, **inputs: Any) -> Any:
        shared = teacher_inputs(inputs)
        with ExitStack() as stack:
            for technique in self.teacher_techniques:
                stack.enter_context(technique.forward_context(shared))
            return self.teacher(**shared | {"use_cache": False})

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Follows the student, but never to a wider dtype. Buffers, such as RoPE's, stay exact."""
        if self._placed == (device, dtype) or is_sharded(self.teacher):
            return
        if self.teacher.device.type == "meta":
            raise TrainingError(
                "Distillation needs the teacher's weights, but it had none when the model was "
                "attached. Load them first."
            )
        fp32 = {p for one in self.teacher_techniques for p in one.unsharded_parameters()}
        units = (unit for one in self.teacher_techniques for unit in one.fsdp_units())
        fp32 |= {p for unit in units for p in unit.parameters()}
        for weight in self.teacher.parameters():
            is_wider = weight.is_floating_point() and weight.element_size() > dtype.itemsize
            if is_wider and weight not in fp32:
                weight.data = weight.data.to(dtype)
        self.teacher.to(device)
        self._placed = device, dtype


def teacher_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _STUDENTS_OWN}


def teacher_rule(teacher: CausalLM, chunked: bool) -> LogitRule | None:
    """How its head's product becomes logits, or None if the teacher is to make those itself."""
    return (find_rule(teacher, find_head(teacher)) or LogitRule()) if chunked else None


def teacher_output_of(
    teacher: CausalLM, output: Tensor, rule: LogitRule | None, weight: float
) -> TeacherOutput:
    """`output` is the input of the teacher's head, or without a rule its logits."""
    output = output.flatten(0, 1)
    if rule is None:
        return TeacherOutput(lambda tokens, _: output[tokens].float(), weight)
    head = teacher.get_output_embeddings()
    parts = output, head.weight.detach(), head.bias, rule
    return TeacherOutput(functools.partial(_logits_of, *parts), weight)


def _logits_of(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rule: LogitRule,
    tokens: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    logits = head_logits(hidden[tokens].to(dtype), weight, bias)
    return logits if rule == LogitRule() else rule(logits)
