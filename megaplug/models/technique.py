"""What every technique implements, such as gates, load balancing or distillation.

`attach` keeps a list of techniques. The loss, the optimizer, FSDP and checkpoints each go through
that list, and know no technique by name. A technique overrides only the hooks that it needs. They
are given here in the order in which they run.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplug.base.causal_lm import CausalLM
from megaplug.base.metrics import DeviceMetrics
from megaplug.config import OptimConfig
from megaplug.kernels.distillation import TeacherOutput

Scalars = Mapping[str, Tensor]  # by name, 0-dimensional float64 tensors on the model's device
KL_DIVERGENCE = "train/kl"  # among the `loss_names` of a technique that gives a `teacher_output`


class LossTerm(NamedTuple):
    """The loss gains `weight` x `value`, scaled to this micro-batch's share of the step."""

    name: str | None  # the metric that logs the value, if any
    value: Tensor
    weight: float = 1.0
    per_token: bool = True  # whether it is a mean over tokens, or one for the whole micro-batch


class ForwardResult(NamedTuple):
    """What a forward pass has given, for the loss terms."""

    inputs: Mapping[str, Any]  # with the `attention_mask`, if the micro-batch has padding
    output: Any  # the model's own
    has_tokens: Callable[[], bool]  # false for a micro-batch of padding alone


class TrainingOnly(nn.Module):
    """The base of a module that a technique adds to the model, and that `model/` leaves out.

    As a part of the model its parameters are sharded, reduced over ranks and kept in checkpoints.
    """


class Technique:
    """A technique must refuse what it cannot do before it changes the model."""

    loss_names: tuple[str, ...] = ()  # the metrics of its loss terms
    state_key: str | None = None  # its key in checkpoints, if it has state. Never rename one.
    # A user's loop is stopped if it ignores the model's loss, or `end_step`, where these matter.
    changes_loss = False
    needs_end_step = False
    # In place of `changes_loss`, if its terms need no labels, no `forward_context` and no output.
    # They then join any loss that a user makes of the model's outputs.
    rides_on_outputs = False
    # Whether it uses the model's weights or their gradients outside a pass, other than those of its
    # `fsdp_units` and `unsharded_parameters`. If none does, one rank keeps bf16 copies in place.
    needs_master_weights = True
    steps_done = 0
    _scalars: Scalars | None = None

    def install(self) -> None:
        """Changes the model, by adding hooks or modules.

        The model's weights may be on the meta device, so make new ones on the CPU.
        """

    def prepare(self, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
        """Learns how our trainer will run the model. A user's own loop does not call this."""

    def frozen_models(self) -> list[CausalLM]:
        """Other models that it runs. Our trainer gives them its attention, and compiles them."""
        return []

    def fsdp_units(self) -> list[nn.Module]:
        """Modules that are sharded as units of their own, and stay fp32 under mixed precision.

        FSDP gathers a unit when it is called, so its parameters cannot be read from outside.
        """
        return []

    def unsharded_parameters(self) -> list[nn.Parameter]:
        """Parameters without gradients that stay whole and fp32 on every rank."""
        return []

    def parameter_groups(self, optim: OptimConfig) -> list[dict[str, Any]]:
        """Optimizer groups for the parameters that need a rate or a decay of their own."""
        return []

    def set_steps_done(self, steps: int) -> None:
        """Learns its place in its schedule, after each step and on resuming."""
        self.steps_done = steps

    def schedule(self) -> dict[str, float]:
        """The numbers that change from step to step, as they are in the coming one."""
        return {}

    def set_scalars(self, scalars: Scalars | None) -> None:
        """Our trainer gives the `schedule` as tensors before a step, and None after it."""
        self._scalars = scalars

    def scalar(self, name: str, device: torch.device) -> Tensor:
        """Reads one number of the `schedule` inside a step, in any loop and in evaluation."""
        if self._scalars is not None:
            return self._scalars[name]
        return torch.full((), self.schedule()[name], dtype=torch.float64, device=device)

    def waits_for_device(self, tokens: int) -> bool:
        """Whether the coming step's pass over so many tokens does. It is then not captured."""
        return False

    def forward_context(self, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        """Surrounds a forward pass that has labels. It may add to the pass's `inputs`."""
        return nullcontext()

    def teacher_output(self, inputs: dict[str, Any], like: Tensor) -> TeacherOutput | None:
        """Soft targets for a pass with gradients, on the device and in the dtype of `like`."""
        return None

    def loss_terms(self, result: ForwardResult) -> Iterable[LossTerm]:
        return ()

    def before_update(self) -> None:
        """May change the step's gradients, before they are clipped. Only our trainer calls this."""

    def end_step(self, is_finite: Tensor) -> DeviceMetrics:
        """Updates what gradients do not, if the step `is_finite`, and returns its metrics.

        Every rank calls it. Like all of a step, it may be captured once and then replayed. So it
        must not wait for the device, and it changes only tensors, in place.
        """
        return DeviceMetrics({})

    def count_step(self) -> None:
        """Moves any state on the host past a step. It is called for a replayed step too."""

    def after_update(self) -> None:
        """Follows the optimizer's step. Only our trainer calls this."""

    def state_dict(self) -> dict[str, Any]:
        """As JSON, what a checkpoint needs beside the model's own state dict."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
