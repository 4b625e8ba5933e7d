"""Fits stand-ins and gates to a model by least squares, with forward passes alone.

An MLP's stand-in takes over the neurons whose output varies most. Its last matrix is then refitted,
so that they also speak for the other neurons. Only sums are kept from pass to pass, so the memory
does not grow with the text.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.gateskip.stand_ins import StandIn, StandIns, neurons_of, output_of
from megaplug.kernels.kept_rows import NORM_EPS, NarrowMlp
from megaplug.models.positions import real_and_first
from megaplug.models.regression import Regression
from megaplug.models.structure import Branch, find_branches

TOKENS_AT_ONCE = 4096
COVARIANCES_AT_ONCE = 2**28  # numbers. A wide model's gates are fitted in several passes.
# Each is as strong as so many tokens that speak for the answer which a fit starts from.
STAND_IN_RIDGE, GATE_RIDGE = 50.0, 1000.0


class Seen(NamedTuple):
    """What a branch had in one pass. Each is (..., hidden)."""

    residual: Tensor
    input: Tensor
    output: Tensor


def watch(hooks: ExitStack, branch: Branch, then: Callable[[Seen], None]) -> None:
    """Calls `then` each time that the branch has run, while FSDP still has its weights gathered."""
    held: list[Tensor] = []

    def after_branch(_: Any, args: Any, output: Any) -> None:
        update = output[0] if isinstance(output, tuple) else output
        then(Seen(held.pop(0), x := held.pop(0), update.view_as(x)))

    before = branch.norm.register_forward_hook(lambda _, args, x: held.extend((args[0], x)))
    hooks.enter_context(before)
    hooks.enter_context(branch.last.register_forward_hook(after_branch))


def fit_stand_ins(model: CausalLM, inputs: dict[str, Tensor], like: StandIns) -> list[StandIn]:
    branches, width = find_branches(model), like.gate.shape[1]
    choosers = [_NeuronChooser(branch, width) for branch in branches]
    _run(model, inputs, dict(enumerate(chooser.add for chooser in choosers)))
    fits = [Regression() for _ in branches]

    def add(chooser: _NeuronChooser, fit: Regression, seen: Seen) -> None:
        mlp = chooser.chosen(seen)
        inner = seen.input[:, :0] if mlp is None else neurons_of(seen.input, mlp.gate, mlp.up)
        fit.add(inner, seen.output if mlp is None else seen.output - inner @ mlp.down.T)

    calls = (functools.partial(add, *two) for two in zip(choosers, fits, strict=True))
    _run(model, inputs, dict(enumerate(calls)))
    stand_ins = []
    for chooser, fit in zip(choosers, fits, strict=True):
        change, offset = fit.solve(STAND_IN_RIDGE)
        mlp = chooser.mlp and chooser.mlp._replace(down=chooser.mlp.down + change)
        stand_ins.append(StandIn(offset, mlp))
    return stand_ins


def stacked(stand_ins: Sequence[StandIn]) -> dict[str, Tensor]:
    """By their names among the gates' parameters."""
    mlps = [stand_in.mlp for stand_in in stand_ins if stand_in.mlp is not None]
    parts = dict(zip(NarrowMlp._fields, zip(*mlps, strict=True), strict=True))
    parts["offset"] = tuple(stand_in.offset for stand_in in stand_ins)
    return {f"stand_ins.{name}": torch.stack(tensors) for name, tensors in parts.items()}


def fit_gates(
    model: CausalLM, inputs: dict[str, Tensor], stand_ins: Sequence[StandIn]
) -> tuple[Tensor, Tensor]:
    """Weights and biases whose logit is the log of a token's squared error, over the mean one."""
    hidden, weights, biases = len(stand_ins[0].offset), [], []

    def add(stand_in: StandIn, fit: Regression, seen: Seen) -> None:
        errors = (seen.output - output_of(stand_in, seen.input)).square().sum(1, keepdim=True)
        normed = F.rms_norm(seen.residual, seen.residual.shape[1:], eps=NORM_EPS)
        fit.add(normed, (errors + 0.01 * errors.median()).clamp(min=1e-30).log())

    for start in range(0, len(stand_ins), size := max(1, COVARIANCES_AT_ONCE // hidden**2)):
        fits = {at: Regression() for at in range(len(stand_ins))[start : start + size]}
        _run(model, inputs, {at: functools.partial(add, stand_ins[at], fits[at]) for at in fits})
        for fit in fits.values():
            weights.append(weight := fit.solve(GATE_RIDGE)[0][0])
            # The mean of a log-normal error lies half the logits' variance above their mean.
            biases.append(-weight @ fit.mean_input - weight @ fit.covariance @ weight / 2)
    return torch.stack(weights), torch.stack(biases)


class _NeuronChooser:
    """An MLP that has no gated neurons to give, such as GPT-2's or experts, gets random ones."""

    def __init__(self, branch: Branch, width: int) -> None:
        self._branch, self._width = branch, width
        self._sums: Any = 0  # of ones, of the neurons' outputs, and of their squares
        self.mlp: NarrowMlp | None = None

    def add(self, seen: Seen) -> None:
        if (whole := self._matrices()) is not None:
            inner = neurons_of(seen.input, whole.gate, whole.up)
            self._sums += torch.stack([inner.pow(power).sum(0) for power in range(3)])

    def chosen(self, seen: Seen) -> NarrowMlp | None:
        if self.mlp is not None or self._branch.attends:
            return self.mlp
        if (whole := self._matrices()) is None:
            shape, seeded = (2, self._width, seen.input.shape[1]), torch.Generator().manual_seed(0)
            drawn = torch.randn(shape, generator=seeded, device="cpu").to(seen.input)
            gate, up = drawn / seen.input.norm(dim=1).mean()
            self.mlp = NarrowMlp(gate, up, gate.new_zeros(gate.T.shape))
            return self.mlp
        _, mean, mean_square = self._sums / self._sums[0]
        best = ((mean_square - mean**2) * whole.down.square().sum(0)).topk(self._width).indices
        # Where a norm follows the MLP, the neurons' own outputs have another scale.
        down = whole.down[:, best] * (self._branch.last is self._branch.body)
        self.mlp = NarrowMlp(whole.gate[best], whole.up[best], down)
        return self.mlp

    def _matrices(self) -> NarrowMlp | None:
        layers: dict[str, Any] = dict(self._branch.body.named_children())
        if self._branch.attends or "down_proj" not in layers:
            return None
        if "gate_up_proj" in layers:
            gate, up = layers["gate_up_proj"].weight.chunk(2)
        elif "gate_proj" in layers:
            gate, up = layers["gate_proj"].weight, layers["up_proj"].weight
        else:
            return None
        return NarrowMlp(gate.float(), up.float(), layers["down_proj"].weight.float())


def _run(
    model: CausalLM, inputs: dict[str, Tensor], calls: Mapping[int, Callable[[Seen], None]]
) -> None:
    """Shows each call, by its branch's number, the tokens that may skip, as (tokens, hidden) in
    fp32."""

    def show(call: Callable[[Seen], None], places: Tensor, seen: Seen) -> None:
        with torch.autocast(places.device.type, enabled=False):
            call(Seen(*(part.flatten(0, 1)[places].float() for part in seen)))

    (rows, length), branches = inputs["input_ids"].shape, find_branches(model)
    for start in range(0, rows, size := max(1, TOKENS_AT_ONCE // length)):
        part = {name: value[start : start + size] for name, value in inputs.items()}
        real, first = real_and_first(part, None)
        places = (real & ~first).flatten().nonzero()[:, 0]
        with ExitStack() as hooks:
            for at, call in calls.items():
                watch(hooks, branches[at], functools.partial(show, call, places))
            model(**part, use_cache=False, logits_to_keep=1)
