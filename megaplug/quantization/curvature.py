"""Measures how the loss grows with each matrix's rounding errors.

An error E in a matrix costs about trace(outputs @ E @ inputs @ E.T). `inputs` is the second moment
of what the matrix multiplies, and `outputs` is that of the loss's gradient at its result. Together
they are a Kronecker factorization of the Fisher information, as in K-FAC and YAQA.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM

Batches = Sequence[Mapping[str, Any]]

# A token's part in the Fisher information is the square of its size, so a few tokens would decide
# everything. Each therefore counts by its size, plus this share of the square. That share is for
# attention sinks, whose huge activations must still cancel in the last layer.
SQUARED_SHARE = 0.03
LARGEST_SIZE = 400  # or the other weights would be wrecked to make one token exact
_TINY = 1e-30


@dataclass(frozen=True)
class Curvature:
    inputs: Tensor  # (..., width, width)
    outputs: Tensor | None  # (..., rows, rows), except for the head, which has too many
    tokens: int  # that it was measured on

    @staticmethod
    def stacked(parts: "Sequence[Curvature]") -> "Curvature":
        inputs = torch.stack([one.inputs for one in parts])
        outputs = [one.outputs for one in parts if one.outputs is not None]
        return Curvature(inputs, torch.stack(outputs) if outputs else None, parts[0].tokens)


def measurable_layers(model: CausalLM) -> dict[str, nn.Module]:
    """By the name of their weight. Stacked experts are out of sight."""
    names: dict[Any, str] = {weight: name for name, weight in model.named_parameters()}
    linear = (module for module in model.modules() if type(module) in (nn.Linear, Conv1D))
    return {names[module.weight]: module for module in linear}


def sides_of(layer: Any, model: CausalLM) -> tuple[int, ...]:
    """The sizes of its moments: how many inputs it has, and then how many outputs."""
    first, second = layer.weight.shape
    if layer is model.get_output_embeddings():
        return (second,)
    return (first, second) if isinstance(layer, Conv1D) else (second, first)


def measure_curvature(
    model: CausalLM, layers: Mapping[str, nn.Module], batches: Batches, device: torch.device
) -> dict[str, Curvature]:
    """Over all ranks' batches."""
    sums = {
        name: [torch.zeros(side, side, device=device) for side in sides_of(layer, model)]
        for name, layer in layers.items()
    }

    def watch(moments: list[Tensor], _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        output.register_hook(functools.partial(_add_tokens, moments, args[0].detach()))

    def keep(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.requires_grad_())  # a frozen layer is rounded too
        return output.clone()  # which the model may change in place

    embedded: list[Tensor] = []  # a backward pass to these alone spares the weights' gradients
    with ExitStack() as stack, torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        stack.enter_context(model.get_input_embeddings().register_forward_hook(keep))
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(functools.partial(watch, sums[name])))
        for batch in batches:
            ids, mask = batch["input_ids"], batch["attention_mask"]
            output = model(input_ids=ids, attention_mask=mask, use_cache=False)
            logits = output.logits[:, :-1].flatten(0, 1)
            targets = batch["labels"][:, 1:].flatten()
            nn.functional.cross_entropy(logits, targets, reduction="sum").backward(inputs=embedded)
            embedded.clear()
    mine = torch.tensor(sum(batch["counted_labels"] for batch in batches), device="cpu")
    tokens = int(distributed.all_reduce_sum(mine))
    found = {}
    for name in layers:  # one at a time, since a sum over ranks is a copy
        inputs, *outputs = map(distributed.all_reduce_sum, sums.pop(name))
        found[name] = Curvature(inputs, outputs[0] if outputs else None, tokens)
    return found


def _add_tokens(moments: list[Tensor], inputs: Tensor, gradients: Tensor) -> None:
    """A token's size is the norm of its gradient for the matrix, over a typical token's."""
    sides = [side.flatten(0, -2) for side in (inputs, gradients)]
    norms = [torch.linalg.vector_norm(side, dim=1, dtype=torch.float32) for side in sides]
    sizes = norms[0] * norms[1]
    typical = sizes.where(sizes > 0, torch.nan).log().nanmean().exp()  # padding has no size
    sizes = (sizes / typical).nan_to_num(0).clamp(max=LARGEST_SIZE)
    shares = (sizes + SQUARED_SHARE * sizes.square()).sqrt()
    for moment, side, norm in zip(moments, sides, norms, strict=False):
        scaled = side * (shares / norm.clamp(min=_TINY)).to(side.dtype)[:, None]
        scaled.nan_to_num_(0, 0, 0)  # the training that follows reports a loss that is not finite
        if scaled.is_cuda and scaled.dtype != torch.float32:
            torch.addmm(moment, scaled.T, scaled, out_dtype=torch.float32, out=moment)
        else:
            moment.addmm_(scaled.T.float(), scaled.float())
