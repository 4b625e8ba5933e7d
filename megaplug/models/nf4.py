"""Frozen linear layers in NF4, the 4-bit format of QLoRA (Dettmers et al., 2023), by bitsandbytes.

A layer keeps its codes and its scales as plain parameters with a row for each output, so FSDP
shards them as it does any weight. Their bytes are viewed as the dtype that the model computes in,
which FSDP then has no reason to cast.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.errors import import_extra
from megaplug.kernels import operators

BLOCK = 64  # weights that share a scale
CODES, SCALES = "nf4_codes", "nf4_scales"


class Nf4Linear(nn.Linear):
    nf4_codes: nn.Parameter
    nf4_scales: nn.Parameter
    read_original: Callable[[], Tensor | None]  # the unrounded weight, unless that is gone

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Made anew each time. Under FSDP it can be read only during the layer's block."""
        return _dequantized(self.nf4_codes, self.nf4_scales)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _Product.apply(input, self.nf4_codes, self.nf4_scales)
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
    weight = layer._parameters.pop("weight").to(device).contiguous()
    parts = torch.ops.bitsandbytes.quantize_4bit(weight, BLOCK, "nf4", torch.uint8)
    layer.__class__, layer.read_original = Nf4Linear, read_original
    for name, part in zip((CODES, SCALES), parts, strict=True):
        stored = part.view(len(weight), -1).view(dtype)
        layer.register_parameter(name, nn.Parameter(stored, requires_grad=False))


def with_originals(model: nn.Module, part: dict[str, Tensor]) -> dict[str, Tensor]:
    """A part of the state dict, with each layer's original weight in place of its codes."""
    for name in [name.removesuffix(CODES) for name in part if name.endswith(CODES)]:
        rounded = part.pop(name + CODES), part.pop(name + SCALES)
        layer: Any = model.get_submodule(name.rstrip("."))
        original = layer.read_original()
        part[f"{name}weight"] = _dequantized(*rounded) if original is None else original
    return part


class _Product(torch.autograd.Function):
    """Each pass unpacks the weight inside an operator, where no compiler can keep it for later."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scales)
        output: Tensor = torch.ops.megaplug.nf4_product(x, codes, scales, True)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.megaplug.nf4_product(gradient, *ctx.saved_tensors, False), None, None


def _shape_of(codes: Tensor) -> tuple[int, int]:
    return codes.shape[0], 2 * codes.shape[1] * codes.element_size()


def _dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    packed = codes.view(torch.uint8).view(-1, 1), scales.view(torch.float32).flatten()
    weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        *packed, BLOCK, "nf4", _shape_of(codes), codes.dtype
    )
    return weight.view(_shape_of(codes))


def _product(x: Tensor, codes: Tensor, scales: Tensor, transposed: bool) -> Tensor:
    weight = _dequantized(codes, scales).to(x.dtype)
    return (x @ (weight.T if transposed else weight)).contiguous()


operators.define(
    "nf4_product(Tensor x, Tensor codes, Tensor scales, bool transposed) -> Tensor",
    _product,
    lambda x, codes, _, transposed: x.new_empty(*x.shape[:-1], _shape_of(codes)[not transposed]),
)
