"""Computes a gate's scale for each token, and linear layers that multiply only the kept tokens.

Each token is a row, and a scale of 0 skips it. The kernels read the scales on the device, so a CUDA
graph can hold them. An MLP may come with a narrow one, which then takes the skipped rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megaplug.base.async_copy import AsyncCopy
from megaplug.kernels import operators
from megaplug.kernels.support import has_kernels

NORM_EPS = 1e-6
FEW_ROWS = 64  # so many are one tile, and need no list
PARTS = 8  # of the sums in a few rows' down projection, which alone has too few tiles to fill a GPU
NEARLY_ALL = 0.85  # of the rows. For more, our kernel takes longer than cuBLAS does for all.


class NarrowMlp(NamedTuple):
    """`silu(x @ gate.T) * (x @ up.T) @ down.T`"""

    gate: Tensor  # (width, hidden)
    up: Tensor
    down: Tensor  # (hidden, width)


def gate_scales(
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    threshold: Tensor,
    forced: Tensor,
    scaled: bool = True,
) -> Tensor:
    """(n, hidden), the gate's fp32 (hidden,) and (), and (n,) rows that may not skip -> (n,).

    A kept row's scale is its gate if `scaled`, and otherwise 1.
    """
    if not torch.compiler.is_compiling() and has_kernels(residual):
        from megaplug.kernels import kept_rows_triton

        return kept_rows_triton.launch_gate(residual, weight, bias, threshold, forced, scaled)
    wide = residual.float()  # as sums, which the compiler fuses with those of the branch's norm
    logits = (wide * weight).sum(-1) * (wide.square().mean(-1) + NORM_EPS).rsqrt() + bias
    kept = (logits >= threshold) | forced
    return (torch.where(kept, logits.sigmoid(), 0) if scaled else kept).to(residual.dtype)


def list_rows(scales: Tensor) -> Tensor:
    """(n,) -> (2n + 1,) int32, in three parts: the kept rows, and the others from last to first;
    how many are kept; and each row's place in that list."""
    listed: Tensor = torch.ops.megaplug.list_rows(scales)
    return listed


def kept_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    listed: Tensor | None,
    gate: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias` in the kept rows, and zeros in the others.

    `FEW_ROWS` need no `listed`, and a single row without `scales` is kept. With a `gate` like
    `weight`, the result is multiplied by `silu(x @ gate.T)`, as in the first half of Llama's MLP.
    """
    rows = x.reshape(-1, x.shape[-1])
    out: Tensor = torch.ops.megaplug.kept_linear(rows, weight, bias, scales, listed, gate)
    return out.view(*x.shape[:-1], -1)


def kept_swiglu(
    x: Tensor,
    weights: Sequence[Tensor],
    narrow: NarrowMlp | None,
    scales: Tensor,
    listed: Tensor | None,
) -> Tensor:
    """Llama's MLP, from its gate, up and down `weights`, in the kept rows. The others get the
    `narrow` one's output, or zeros."""
    rows, matrices = x.reshape(-1, x.shape[-1]), [*weights, *(narrow or ())]
    is_split = (
        listed is None
        and len(rows) > 1
        and all(w.shape[1] % (16 * PARTS) == 0 for w in matrices[2::3])
    )
    out: Tensor = torch.ops.megaplug.kept_swiglu(
        rows, matrices, scales, listed, PARTS if is_split else 1
    )
    if is_split:  # here the compiler fuses the sum with what follows
        out = out.view(PARTS, len(rows), -1).sum(0).to(x.dtype)
    return out.view(*x.shape[:-1], -1)


def counted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, listed: Tensor, count: Tensor
) -> Tensor:
    """`kept_linear`, by the `count` of kept rows on the host. If that is nearly all, cuBLAS
    computes the skipped ones too."""
    rows = x.reshape(-1, x.shape[-1])
    out: Tensor = torch.ops.megaplug.counted_linear(rows, weight, bias, scales, listed, count)
    return out.view(*x.shape[:-1], -1)


def counting_linears(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], listed: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Fetches the count of kept rows. Meanwhile the device runs these layers, on every row."""
    count, *outs = torch.ops.megaplug.counting_linears(x, weights, biases, listed)
    return count, outs


def gathered_swiglu(
    x: Tensor, weights: Sequence[Tensor], narrow: NarrowMlp | None, listed: Tensor
) -> Tensor:
    """`kept_swiglu` by cuBLAS, for which the host waits to learn how many rows are kept."""
    rows = x.reshape(-1, x.shape[-1])
    out: Tensor = torch.ops.megaplug.listed_swiglu(rows, [*weights, *(narrow or ())], listed)
    return out.index_select(0, listed[len(rows) + 1 :]).view(*x.shape[:-1], -1)


def _counted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, listed: Tensor, count: Tensor
) -> Tensor:
    if count.item() >= NEARLY_ALL * len(x):
        return F.linear(x, weight, bias)
    return _kept_linear(x, weight, bias, scales, listed, None)


def _counting_linears(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], listed: Tensor
) -> list[Tensor]:
    copied = AsyncCopy(listed[len(listed) // 2])
    outs = [F.linear(x, *layer).contiguous() for layer in zip(weights, biases, strict=True)]
    return [copied.read(), *outs]


def _listed_swiglu(x: Tensor, weights: list[Tensor], listed: Tensor) -> Tensor:
    copied = AsyncCopy(listed[len(x)])
    x, out = x.index_select(0, listed[: len(x)]), x.new_empty(len(x), len(weights[2]))
    count = int(copied.read())  # it arrives while the device gathers
    _swiglu_into(out[:count], x[:count], weights[:3])
    _swiglu_into(out[count:], x[count:], weights[3:])
    return out


def _swiglu_into(out: Tensor, x: Tensor, weights: Sequence[Tensor]) -> None:
    if not weights or not len(x):
        out.zero_()
        return
    gate, up, down = weights
    gates, inner = F.linear(x, gate), F.linear(x, up)
    if has_kernels(x):
        from megaplug.kernels import kept_rows_triton

        kept_rows_triton.launch_gating(inner, gates)
    else:
        inner *= F.silu(gates)
    torch.mm(inner, down.T, out=out)


def _kept_swiglu(
    x: Tensor, weights: list[Tensor], scales: Tensor, listed: Tensor | None, parts: int
) -> Tensor:
    if has_kernels(x):
        from megaplug.kernels import kept_rows_triton

        return kept_rows_triton.launch_swiglu(x, weights, scales, listed, parts)
    listed = _list_rows(scales)
    out = _listed_swiglu(x, weights, listed)[listed[len(x) + 1 :]]
    return out if parts == 1 else F.pad(out.float(), (0, 0, 0, (parts - 1) * len(x)))


def _list_rows(scales: Tensor) -> Tensor:
    if has_kernels(scales):
        from megaplug.kernels import kept_rows_triton

        return kept_rows_triton.launch_listing(scales)
    kept, skipped = scales.nonzero()[:, 0], (scales == 0).nonzero()[:, 0]
    order = torch.cat([kept, skipped.flip(0)])
    return torch.cat([order, kept.new_tensor([len(kept)]), order.argsort()]).int()


def _kept_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    listed: Tensor | None,
    gate: Tensor | None,
) -> Tensor:
    if has_kernels(x):
        from megaplug.kernels import kept_rows_triton

        return kept_rows_triton.launch_linear(x, weight, bias, scales, listed, gate)
    out, kept = x.new_zeros(len(x), len(weight)), ... if scales is None else scales != 0
    product = F.linear(x[kept], weight, bias)
    out[kept] = product if gate is None else product * F.silu(F.linear(x[kept], gate))
    return out


operators.define(
    "list_rows(Tensor scales) -> Tensor",
    _list_rows,
    lambda scales: scales.new_empty(2 * scales.shape[0] + 1, dtype=torch.int32),
)
operators.define(
    "kept_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? scales, Tensor? listed, "
    "Tensor? gate) -> Tensor",
    _kept_linear,
    lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]),
)
operators.define(
    "counted_linear(Tensor x, Tensor weight, Tensor? bias, Tensor scales, Tensor listed, "
    "Tensor count) -> Tensor",
    _counted_linear,
    lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]),
    tags=(torch.Tag.cudagraph_unsafe,),
)
operators.define(
    "counting_linears(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor listed) -> Tensor[]",
    _counting_linears,
    lambda x, weights, _, listed: [
        listed.new_empty((), device="cpu"),
        *(x.new_empty(*x.shape[:-1], weight.shape[0]) for weight in weights),
    ],
    tags=(torch.Tag.cudagraph_unsafe,),
)
operators.define(
    "kept_swiglu(Tensor x, Tensor[] weights, Tensor scales, Tensor? listed, int parts) -> Tensor",
    _kept_swiglu,
    lambda x, weights, scales, listed, parts: x.new_empty(
        parts * x.shape[0], weights[2].shape[0], dtype=x.dtype if parts == 1 else torch.float32
    ),
)
operators.define(
    "listed_swiglu(Tensor x, Tensor[] weights, Tensor listed) -> Tensor",
    _listed_swiglu,
    lambda x, weights, _: x.new_empty(x.shape[0], weights[2].shape[0]),
    tags=(torch.Tag.cudagraph_unsafe,),
)
