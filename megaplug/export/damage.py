"""Measures the harm of removing parts of a model, and plans what to remove.

Each branch's error grows as its units go, and the model minds some branches' errors far more than
others'. One pass with a branch cut in half tells how much. Units then go wherever the KL divergence
for a weight is least.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.data.batches import without_labels
from megaplug.export.elimination import Cut, cuts_of
from megaplug.export.narrowing import Units, removed_share
from megaplug.models.modes import evaluating
from megaplug.models.probe import Hook, Probe
from megaplug.models.structure import find_branches
from megaplug.quantization.start import runs_within

Batch = Mapping[str, Any]

MOMENTS_BYTES = {"cpu": 2**30, "cuda": 2**32}  # that one pass over the text may fill
LAYER_ROUNDS = 3  # two neighbours may each be needless, and yet not both


def without_layers(model: CausalLM, layers: Sequence[int]) -> list[Hook]:
    branches = find_branches(model)
    return [(branches[2 * layer + half].last, _zeroed) for layer in layers for half in (0, 1)]


def least_needed_layers(probe: Probe, count: int) -> list[int]:
    layers, removed = range(probe.model.config.num_hidden_layers), list[int]()
    for done in range(1, LAYER_ROUNDS + 1):
        if more := -(-count * done // LAYER_ROUNDS) - len(removed):
            harms = {
                layer: probe.divergence(without_layers(probe.model, [*removed, layer]))
                for layer in layers
                if layer not in removed
            }
            removed += sorted(harms, key=harms.__getitem__)[:more]
    return sorted(removed)


def with_cut(units: Units, cut: Cut) -> Hook:
    def run_cut(layer: Any, args: Any, output: Tensor) -> Tensor:
        inputs = args[0].unflatten(-1, (units.count, -1))[..., cut.kept, :].flatten(-2)
        return torch.nn.functional.linear(inputs, cut.weight, layer.bias)

    return units.last, run_cut


def each_branchs_cuts(
    model: CausalLM, units: Sequence[Units], batches: Sequence[Batch]
) -> Iterator[tuple[Units, Iterator[Cut]]]:
    """Yields each branch with its cuts, one for each of its `choices`."""
    room = MOMENTS_BYTES[batches[0]["input_ids"].device.type]
    by_name = {one.branch.name: one for one in units}
    sizes = {name: 4 * one.last.in_features**2 for name, one in by_name.items()}
    for names in runs_within(room, list(by_name), sizes):
        some = [by_name[name] for name in names]
        tokens, found = _moments(model, some, batches)
        for one in some:
            weight, sums = found.pop(one.last)
            yield one, cuts_of(weight, sums / tokens, tokens, one.channels, one.choices)


def damage_curves(probe: Probe, units: Sequence[Units], batches: Sequence[Batch]) -> list[Tensor]:
    """By branch, the KL divergence to expect with each of its `choices`."""
    curves = []
    for one, cuts in each_branchs_cuts(probe.model, units, batches):
        errors, scale = [], 0.0
        for at, cut in enumerate(cuts):
            errors.append(cut.error)
            if at >= len(one.choices) // 2 and cut.error and not scale:
                scale = max(probe.divergence([with_cut(one, cut)]), 1e-9) / cut.error
        curves.append(scale * torch.tensor(errors, dtype=torch.float64))
    return curves


def curves_from_gates(units: Sequence[Units], use: Sequence[float]) -> list[Tensor]:
    """Curves by which each branch loses weights in proportion to how often it is skipped."""
    shares = (1 - torch.tensor(one.choices, dtype=torch.float64) / one.count for one in units)
    return [
        one.weights * gone.square() / max(1 - used, 1e-3)
        for one, gone, used in zip(units, shares, use, strict=True)
    ]


def plan(units: Sequence[Units], curves: Sequence[Tensor], share: float) -> list[int]:
    """The units to leave in each branch, so that `share` of the weights goes."""
    slopes = []
    for at, (one, curve) in enumerate(zip(units, curves, strict=True)):
        saved = -torch.tensor(one.choices).diff() * (one.weights / one.count)
        rising = (curve.diff() / saved).cummax(0).values  # so that a branch's steps stay in order
        slopes += [(slope, at, step) for step, slope in enumerate(rising.tolist(), 1)]
    counts, choices = [one.count for one in units], [one.choices for one in units]
    for _, at, step in sorted(slopes):
        if removed_share(units, counts) >= share:
            break
        counts[at] = choices[at][step]
    return counts


def _moments(
    model: CausalLM, units: Sequence[Units], batches: Sequence[Batch]
) -> tuple[int, dict[Any, tuple[Tensor, Tensor]]]:
    """The number of tokens, and by last layer its weight and the sum of its inputs' x x^T."""
    found: dict[Any, tuple[Tensor, Tensor]] = {}

    def add(real: Tensor, layer: Any, args: Any, _: Any) -> None:
        inputs = args[0][real].float()
        sums = found[layer][1] if layer in found else inputs.new_zeros([layer.in_features] * 2)
        found[layer] = layer.weight.detach(), sums.addmm_(inputs.T, inputs)

    for batch in batches:
        with ExitStack() as stack, evaluating(model):
            for one in units:
                hook = functools.partial(add, batch["attention_mask"].bool())
                stack.enter_context(one.last.register_forward_hook(hook))
            model(**without_labels(batch), use_cache=False, logits_to_keep=1)
    return sum(int(batch["attention_mask"].sum()) for batch in batches), found


def _zeroed(_: Any, args: Any, output: Any) -> None:
    (output[0] if isinstance(output, tuple) else output).zero_()
