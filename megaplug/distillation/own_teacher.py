"""A model with LoRA as its own teacher: the same weights, with the adapters and the gates off."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.distillation.technique import teacher_inputs, teacher_output_of, teacher_rule
from megaplug.kernels.distillation import TeacherOutput
from megaplug.models.fast.compiling import compile_forward
from megaplug.models.head import run_to_head
from megaplug.models.modes import overriding
from megaplug.models.structure import find_blocks
from megaplug.models.technique import KL_DIVERGENCE, Technique


class OwnTeacher(Technique):
    """Its pass comes before the student's, whose gates' logits it would otherwise wipe.

    `without_gates` gives a context in which the model has none.
    """

    loss_names = (KL_DIVERGENCE,)
    changes_loss, needs_master_weights = True, False

    def __init__(
        self, model: CausalLM, weight: float, chunked: bool, without_gates: Callable[[], Any]
    ) -> None:
        self._without_gates = without_gates
        self._model, self._forward, self._weight = model, model.forward, weight
        self._rule = teacher_rule(model, chunked)
        self._compiled: dict[Any, Any] = {}  # by block
        self._output: Any = None  # the head's input, or without a rule the logits

    def prepare(self, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
        for block in find_blocks(self._model)[1] if compile else ():
            self._compiled[block] = compile_forward(block.forward, fallback_to_eager=True)

    @contextmanager
    def forward_context(self, inputs: dict[str, Any]) -> Iterator[None]:
        if torch.is_grad_enabled():
            self._output = self._run(teacher_inputs(inputs) | {"use_cache": False})
        try:
            yield
        finally:
            self._output = None

    def teacher_output(self, inputs: dict[str, Any], like: Tensor) -> TeacherOutput:
        return teacher_output_of(self._model, self._output, self._rule, self._weight)

    @torch.no_grad()
    def _run(self, inputs: dict[str, Any]) -> Any:
        model, replaced = self._model, dict(self._compiled)
        for layer in model.modules():
            if (base := getattr(layer, "base_layer", None)) is not None:
                replaced[layer] = base.forward
        with ExitStack() as stack:
            stack.callback(model.train, model.training)
            model.eval()
            stack.enter_context(self._without_gates())
            for module, forward in replaced.items():
                stack.enter_context(overriding(module, "forward", forward))
            if self._rule is None:
                return self._forward(**inputs).logits
            return run_to_head(self._forward, model.get_output_embeddings(), inputs, self._rule)[1]
