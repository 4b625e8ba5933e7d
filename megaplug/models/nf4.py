"""Frozen linear layers in NF4, the 4-bit format of QLoRA (Dettmers et al., 2023), by bitsandbytes.

A layer keeps its codes and its scales as plain parameters with a row for each output, so FSDP
shards them as it does any weight. Both are in the dtype that the model computes in, which FSDP then
has no reason to cast. The codes' bytes are only viewed so. A scale is a block's largest weight, so
that dtype holds it exactly.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.errors import import_extra
from megaplug.kernels import operators
from megaplug.kernels.nf4 import BLOCK, Adapter, unpack

CODES, SCALES = "nf4_codes", "nf4_scales"


class Nf4Linear(nn.Linear):
    nf4_codes: nn.Parameter
    nf4_scales: nn.Parameter
    read_original: Callable[[], Tensor | None]  # the unrounded weight, unless that is gone

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Made anew each time. Under FSDP it can be read only during the layer's block."""
        return _unpacked(self.nf4_codes, self.nf4_scales)

    def forward(self, input: Tensor, adapter: Adapter | None = None) -> Tensor:
        weight = self.nf4_codes, self.nf4_scales, *(adapter or (None, None, 0.0))
        output: Tensor = _Product.apply(input, *weight)
        return output if self.bias is None else output + self.bias


def can_quantize(layer: Any) -> bool:
    is_plain = type(layer) is nn.Linear and not layer.weight.requires_grad
    return bool(is_plain and layer.in_features % BLOCK == 0)


@torch.no_grad()
def quantize(
    layer: Any, read_original: Callable[[], Tensor | None], device: torch.device, dtype: torch.dtype
) -> None:
    """Makes an `Nf4Linear` of a linear layer, in place."""
    import_extra("bitsandbytes", "nf4", "lora.base=nf4")
    weight = layer._parameters.pop("weight").to(device, dtype).contiguous()
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(weight, BLOCK, "nf4", torch.uint8)
    layer.__class__, layer.read_original = Nf4Linear, read_original
    codes, scales = codes.view(len(weight), -1).view(dtype), scales.view(len(weight), -1).to(dtype)
    for name, stored in (CODES, codes), (SCALES, scales):
        layer.register_parameter(name, nn.Parameter(stored, requires_grad=False))


def fuse_adapter(layer: Any) -> None:
    """Has one of peft's LoRA layers hand its adapter to the `Nf4Linear` within it.

    Dropout gives the adapter an input of its own, so a layer with that stays as it is.
    """
    if isinstance(layer.lora_dropout["default"], nn.Identity):
        layer.forward = MethodType(_adapted, layer)


def _adapted(layer: Any, x: Tensor) -> Any:
    down, up = (factor["default"].weight.to(x.dtype) for factor in (layer.lora_A, layer.lora_B))
    return layer.base_layer(x, (down, up, layer.scaling["default"]))


def with_originals(model: nn.Module, part: dict[str, Tensor]) -> dict[str, Tensor]:
    """A part of the state dict, with each layer's original weight in place of its codes."""
    for name in [name.removesuffix(CODES) for name in part if name.endswith(CODES)]:
        rounded = part.pop(name + CODES), part.pop(name + SCALES)
        layer: Any = model.get_submodule(name.rstrip("."))
        original = layer.read_original()
        part[f"{name}weight"] = _unpacked(*rounded) if original is None else original
    return part


class _Product(torch.autograd.Function):
    """Each pass unpacks the weight inside an operator, where no compiler can keep it for later."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, down: Any, up: Any, scaling: float
    ) -> Tensor:
        ctx.save_for_backward(None if down is None else x, codes, scales, down, up)
        ctx.scaling = scaling
        output: Tensor = torch.ops.megaplug.nf4_product(x, codes, scales, down, up, scaling, True)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, codes, scales, down, up = ctx.saved_tensors
        for_x = for_down = for_up = None
        if ctx.needs_input_grad[0]:
            weight = codes, scales, down, up, ctx.scaling
            for_x = torch.ops.megaplug.nf4_product(gradient, *weight, False)
        if down is not None:
            x, gradient = x.flatten(0, -2), gradient.flatten(0, -2)
            for_down = (gradient @ up * ctx.scaling).T @ x
            for_up = gradient.T @ (x @ down.T * ctx.scaling)
        return for_x, None, None, for_down, for_up, None


def _unpacked(codes: Tensor, scales: Tensor, adapter: Adapter | None = None) -> Tensor:
    return unpack(codes.view(torch.uint8), scales, adapter, codes.dtype)


def _product(
    x: Tensor, codes: Tensor, scales: Tensor, down: Any, up: Any, scaling: float, transposed: bool
) -> Tensor:
    weight = _unpacked(codes, scales, None if down is None else (down, up, scaling)).to(x.dtype)
    return (x @ (weight.T if transposed else weight)).contiguous()


def _empty_product(x: Tensor, codes: Tensor, *others: Any) -> Tensor:
    rows, width = codes.shape[0], 2 * codes.shape[1] * codes.element_size()
    return x.new_empty(*x.shape[:-1], rows if others[-1] else width)


operators.define(
    "nf4_product(Tensor x, Tensor codes, Tensor scales, Tensor? down, Tensor? up, float scaling, "
    "bool transposed) -> Tensor",
    _product,
    _empty_product,
)
