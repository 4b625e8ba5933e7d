"""Applies one gate to its branch, through two hooks that leave the model's own code unchanged.

The hook on the branch's norm reads the residual and computes each token's logit. The hook after the
branch gives a token under the threshold the stand-in's output. Gates without stand-ins multiply the
branch's output instead: by the gate, or by zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplug.gateskip.gathering import Gathered
from megaplug.gateskip.inference.choices import Choice, OnDevice
from megaplug.gateskip.sampling import chance, mask_term
from megaplug.gateskip.stand_ins import StandIn, output_of
from megaplug.kernels.kept_rows import NORM_EPS


class GateInputs(NamedTuple):
    """What one gate's hooks need for a forward pass."""

    weight: Tensor
    bias: Tensor
    threshold: Tensor
    forced: Tensor  # the tokens that may not skip
    stand_in: StandIn | None = None
    noise: Tensor | None = None  # joins the logit in choosing, but not in scaling
    sampled: tuple[Tensor, Tensor] | None = None  # the softness, and the probe
    gathers: bool = False  # whether a training pass gives the branch only the tokens that it keeps


class GateHook:
    """A gate's hooks know nothing of their layer, and a moving budget reaches them as a tensor. So
    compiled blocks share their code, and never compile it anew."""

    def __init__(self) -> None:
        # The inputs outlive the pass: activation checkpointing runs the hooks again.
        self.gate_inputs: GateInputs | None = None
        self.logit: Any = None
        # A branch that ends in a norm does not show its input there, so a stand-in's is held.
        self.holds_input = False
        self.input: Tensor | None = None
        self.gathered: Any = None
        # In a pass that really skips: how to choose the tokens, and those chosen.
        self.strategy: type[Choice] | None = None
        self.choice: Any = None
        self.patch: Callable[[], None] | None = None  # on the host, to call before a token skips
        self.mlp_returns: int | None = None  # how many values besides its output, once it has run

    def read_residual(
        self, _: nn.Module, args: tuple[Tensor, ...], branch_input: Tensor
    ) -> Tensor | None:
        if self.gate_inputs is None:
            return None
        stand_in = self.gate_inputs.stand_in
        if self.holds_input:
            self.input = branch_input
        if self.strategy is not None:
            self.choice = self.strategy(args[0], self.gate_inputs[:4], stand_in)
            if self.choice.indices is not None and self.patch is not None:
                self.patch()
            return None
        with torch.autocast(args[0].device.type, enabled=False):
            residual = args[0].detach().float()
            normed = nn.functional.rms_norm(residual, residual.shape[-1:], eps=NORM_EPS)
            self._read(normed, self.gate_inputs)
        if not self.gate_inputs.gathers:
            return None
        self.gathered = gathered = Gathered(self._mask(self.gate_inputs)[0], branch_input, stand_in)
        return gathered.branch_input()

    def scale_output(self, _: nn.Module, args: Any, output: Any) -> Any:
        if self.gate_inputs is None:
            return output
        update = output[0] if isinstance(output, tuple) else output
        stand_in, x = self.gate_inputs.stand_in, None
        if self.holds_input:
            x, self.input = self.input, None
        elif stand_in is not None and stand_in.mlp is not None:
            x = args[0]
        if self.strategy is not None:
            update = self.choice.finished(update, x)
        elif self.gate_inputs.gathers:
            # Let go of first, since a recomputation ends by raising once it has what it needs.
            gathered, self.gathered = self.gathered, None
            update = gathered.finished(update)
        elif self.logit is not None and stand_in is not None:
            update = self._chosen(self.gate_inputs, update, output_of(stand_in, x))
        if self.strategy is None and self.logit is not None and stand_in is None:
            scales = self._scales(self.gate_inputs).to(update.dtype)
            update = update * scales.view(*update.shape[:-1], -1)
        return (update, *output[1:]) if isinstance(output, tuple) else update

    def forget(self) -> None:
        self.gate_inputs = self.logit = self.input = self.gathered = None
        self.strategy = self.choice = self.patch = None

    def kept_tokens(self) -> Any:
        """Tells the attention kernel what it may leave out: see `backends.KEPT_TOKENS`."""
        if isinstance(self.choice, OnDevice):
            return self.choice.scales
        return False if self.choice.empty else None

    def _read(self, normed: Tensor, inputs: GateInputs) -> None:
        self.logit = normed @ inputs.weight + inputs.bias

    def _scales(self, inputs: GateInputs) -> Tensor:
        mask, learning = self._mask(inputs)
        scales: Tensor = self.logit.detach().sigmoid() * mask + learning
        return scales

    def _chosen(self, inputs: GateInputs, update: Tensor, other: Tensor) -> Tensor:
        mask, learning = (part.view(*update.shape[:-1], 1) for part in self._mask(inputs))
        chosen = torch.where(mask, update, other := other.to(update.dtype))
        if not learning.requires_grad:
            return chosen
        return chosen + learning.to(update.dtype) * (update - other).detach()

    def _mask(self, inputs: GateInputs) -> tuple[Tensor, Tensor]:
        """The kept tokens, and zeros to add to that mask, which hand the logits their gradient."""
        score = self.logit if inputs.noise is None else self.logit + inputs.noise
        mask = kept(score, inputs.threshold, inputs.forced)
        if inputs.sampled is None:  # straight-through
            gate = self.logit.sigmoid()
            return mask, gate - gate.detach()
        softness, probe = inputs.sampled
        term = mask_term(self.logit, mask, chance(self.logit, inputs.threshold, softness), probe)
        return mask, term * ~inputs.forced

    def __getstate__(self) -> dict[str, Any]:
        return vars(type(self)()) | {"holds_input": self.holds_input}  # no live graph is copied


class VectorGateHook(GateHook):
    """The paper's gate, with a value for each channel. A token's logit is that of their mean."""

    def __init__(self) -> None:
        super().__init__()
        self.gate: Any = None
        self.square: Any = None

    def _read(self, normed: Tensor, inputs: GateInputs) -> None:
        self.gate = nn.functional.linear(normed, inputs.weight, inputs.bias).sigmoid()
        self.logit, self.square = self.gate.detach().mean(-1).logit(), self.gate.square().mean(-1)

    def _scales(self, inputs: GateInputs) -> Tensor:
        gate, self.gate = self.gate, None
        scales: Tensor = gate * kept(self.logit, inputs.threshold, inputs.forced)[..., None]
        return scales


def kept(logits: Tensor, threshold: Tensor, forced: Tensor) -> Tensor:
    return (logits >= threshold) | forced
