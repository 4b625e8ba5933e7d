"""Native-sparse attention: one softmax over a query's window and the blocks that it has chosen.

Queries are (batch, seq, heads, size), and keys and values (batch, seq, fewer heads, size). `starts`
is (batch, seq) int32, as in `block_choice`, and never falls within a row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaplug.kernels import operators
from megaplug.kernels.block_choice import NO_BLOCK, Chooser, Pattern, spans_of, window_starts
from megaplug.kernels.packed_attention import TUNED_SIZES
from megaplug.kernels.support import is_supported_in_graph

HEAD_LIMIT = max(TUNED_SIZES)
DENSE = Pattern(window=2**30, blocks=0)  # each query sees all from its start on
REFERENCE_SPAN = 512  # queries whose mask exists at once


def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, pattern: Pattern, scale: float
) -> Tensor:
    if query.dtype.itemsize == 2 and is_supported_in_graph(query.device):
        return with_kernels(query, key, value, starts, pattern, scale)
    mixed: Tensor = reference(query, key, value, starts, pattern, scale)
    return mixed


@torch.compiler.disable
def reference(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, pattern: Pattern, scale: float
) -> Tensor:
    """Its memory is linear in the length too, but it computes every score and then masks most."""
    rows, length = [], query.shape[1]
    for queries, keys, values, own in zip(query, key, value, starts, strict=True):
        chooser = Chooser(keys.detach(), own, pattern) if length > pattern.dense_length else None
        windows, pieces = window_starts(own, pattern), []
        for span in spans_of(0, length, REFERENCE_SPAN):
            blocks = None
            if chooser is not None and span.stop > pattern.dense_length:
                with torch.autocast(query.device.type, enabled=False):
                    blocks = chooser.choose(queries.detach(), span, scale)
            seen = windows[span], blocks, own[span], pattern.block_size
            parts = queries[span], keys[: span.stop], values[: span.stop]
            pieces.append(checkpoint(_attend, *parts, *seen, scale, use_reentrant=False))
        rows.append(torch.cat(pieces))
    return torch.stack(rows)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    windows: Tensor,
    chosen: Tensor | None,
    starts: Tensor,
    block_size: int,
    scale: float,
) -> Tensor:
    """The queries are those of the last keys."""
    places, heads = torch.arange(len(key), device=key.device), key.shape[1]
    sees = ((places >= windows[:, None]) & (places <= places[-len(query) :, None]))[:, None]
    if chosen is not None:
        spare = len(key) // block_size + 1  # a slot that no key is in
        is_chosen = sees.new_zeros(len(query), heads, spare + 1)
        is_chosen.scatter_(2, chosen.long().where(chosen != NO_BLOCK, spare), True)
        slots = (places - starts[:, None] % block_size) // block_size
        in_blocks = is_chosen.gather(2, slots.clamp(min=0)[:, None].expand(-1, heads, -1))
        sees = sees | (in_blocks & (slots >= 0)[:, None])
    # As (key heads, group, seq, size), so that a group shares one mask.
    grouped = query.unflatten(1, (heads, -1)).permute(1, 2, 0, 3)
    key, value = (
        part.transpose(0, 1)[:, None].expand(-1, grouped.shape[1], -1, -1) for part in (key, value)
    )
    mask = sees.transpose(0, 1)[:, None]
    mixed = F.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return mixed.permute(2, 0, 1, 3).flatten(1, 2)


def with_kernels(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, pattern: Pattern, scale: float
) -> Tensor:
    size, parts = query.shape[-1], [query, key, value]
    if size not in TUNED_SIZES:  # channels of zeros change no score
        padded = min(tuned for tuned in TUNED_SIZES if tuned > size)
        parts = [F.pad(part, (0, padded - size)) for part in parts]
    mixed: Tensor = _Attention.apply(*parts, starts, [*pattern], scale)
    return mixed[..., :size]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        sizes: list[int],
        scale: float,
    ) -> Any:
        results = torch.ops.megaplug.sparse_attention(query, key, value, starts, sizes, scale)
        ctx.save_for_backward(query, key, value, starts, *results)
        ctx.settings = sizes, scale
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arguments = gradient, *ctx.saved_tensors, *ctx.settings
        return *torch.ops.megaplug.sparse_attention_backward(*arguments), None, None, None


def _empty_results(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, sizes: list[int], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    batch, length, heads, _ = query.shape
    sums = query.new_empty(heads, batch * length, dtype=torch.float32)
    chosen = starts.new_empty(batch, length, key.shape[2], Pattern(*sizes).blocks + 1)
    return query.new_empty(query.shape), sums, chosen


operators.define(
    "sparse_attention(Tensor query, Tensor key, Tensor value, Tensor starts, int[] sizes, "
    "float scale) -> (Tensor, Tensor, Tensor)",
    operators.launching("sparse_attention_triton", "launch_forward"),
    _empty_results,
)
operators.define(
    "sparse_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, "
    "Tensor starts, Tensor out, Tensor sums, Tensor chosen, int[] sizes, float scale) "
    "-> (Tensor, Tensor, Tensor)",
    operators.launching("sparse_attention_triton", "launch_backward"),
    lambda _, *parts: tuple(part.new_empty(part.shape) for part in parts[:3]),
)
