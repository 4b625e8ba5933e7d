"""Puts native-sparse attention together from the kernels of its three parts.

The windows are the packed kernels' work, with each window in the place of a document. Then, a span
of queries at a time, blocks are chosen and visited.
"""

from typing import Any

import torch
from torch import Tensor

from megaplug.kernels import chosen_blocks_triton, packed_attention_triton
from megaplug.kernels.block_choice import Chooser, Pattern, block_starts, spans_of, window_starts
from megaplug.kernels.block_choice_triton import launch_best, launch_scores
from megaplug.kernels.chosen_blocks_triton import Blocks

SPAN_BYTES = 2**31  # for a span's scores or partial results, whose places must fit an int32


def launch_forward(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, sizes: list[int], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the log-sum-exps, and the chosen blocks of the queries that have any."""
    (batch, length, heads, _), pattern = query.shape, Pattern(*sizes)
    query, starts = query.contiguous(), starts.contiguous()
    parts = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
    out, sums = packed_attention_triton.launch_forward(*parts, _windows(starts, pattern), scale)
    out, by_row = out.view(query.shape), sums.view(heads, batch, length)
    chosen = starts.new_empty(batch, length, key.shape[2], pattern.blocks + 1)
    for row in range(batch if length > pattern.dense_length else 0):
        chooser = Chooser(key[row], starts[row], pattern)
        for span in _spans(query, key, pattern):
            chosen[row, span] = chooser.choose(query[row], span, scale, launch_scores, launch_best)
            earlier = chooser.block_starts[: span.stop // pattern.block_size]
            chosen_blocks_triton.launch_forward(
                Blocks(key[row], value[row], earlier, pattern.block_size),
                *(chosen[row, span], query[row, span], out[row, span], by_row[:, row, span], scale),
            )
    return out, sums, chosen


def launch_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    out: Tensor,
    sums: Tensor,
    chosen: Tensor,
    sizes: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, heads, _), pattern = query.shape, Pattern(*sizes)
    query, gradient, means = query.contiguous(), gradient.contiguous(), torch.empty_like(sums)
    windows = _windows(starts, pattern)
    tokens = torch.arange(len(windows), device=windows.device, dtype=windows.dtype)
    ends = torch.searchsorted(windows, tokens, right=True, out_int32=True)
    parts = [part.flatten(0, 1) for part in (gradient, query, key, value, out)]
    arguments: list[Any] = [*parts, sums, windows, ends, scale, means]
    found = packed_attention_triton.launch_backward(*arguments)
    for_query, for_key, for_value = (part.unflatten(0, (batch, length)) for part in found)
    sums, means = sums.view(heads, batch, length), means.view(heads, batch, length)
    for row in range(batch if length > pattern.dense_length else 0):
        size = pattern.block_size
        blocks = Blocks(key[row], value[row], block_starts(starts[row], size), size)
        totals = chosen_blocks_triton.new_totals(blocks, pattern.blocks + 1)
        for span in _spans(query, key, pattern):
            chosen_blocks_triton.launch_backward(
                blocks._replace(starts=blocks.starts[: span.stop // size]),
                *(chosen[row, span], query[row, span], gradient[row, span]),
                (sums[:, row, span], means[:, row, span]),
                *(for_query[row, span], totals, scale),
            )
        chosen_blocks_triton.add_totals(totals, for_key[row], for_value[row])
    return for_query, for_key, for_value


def _windows(starts: Tensor, pattern: Pattern) -> Tensor:
    """Where each token's window starts, with all rows end to end."""
    rows = torch.arange(len(starts), device=starts.device, dtype=starts.dtype)[:, None]
    return (window_starts(starts, pattern) + rows * starts.shape[1]).flatten()


def _spans(query: Tensor, key: Tensor, pattern: Pattern) -> list[slice]:
    (_, length, key_heads, _), visits = key.shape, query[0, 0].nbytes * (pattern.blocks + 1)
    scores = 4 * key_heads * (length // pattern.block_size)
    return spans_of(pattern.dense_length, length, max(SPAN_BYTES // max(visits, scores), 1))
