"""One program for each row and key head: an online softmax for the heads that share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.tiles import LOG2_E

KEYS_BYTES = 16 * 1024  # in a block


@triton.jit
def token_attention_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    room: tl.tensor,
    mask_stride: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = row * tl.num_programs(1) + tl.program_id(1)
    members, channels = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    own, inside = (head * GROUP + members) * SIZE + channels, (members < GROUP) & (channels < SIZE)
    end = room
    if kept_ptr is not None:
        end = tl.where(tl.load(kept_ptr + row) != 0, room, 0)

    query = tl.load(query_ptr + own, inside, 0.0)
    top = tl.full((GROUP_BLOCK,), -1e30, tl.float32)  # finite, so that a masked block adds zeros
    mass, out = (
        tl.zeros((GROUP_BLOCK,), tl.float32),
        tl.zeros((GROUP_BLOCK, SIZE_BLOCK), tl.float32),
    )
    for start in range(0, end, PLACES):
        places = start + tl.arange(0, PLACES)
        seen = tl.load(mask_ptr + row * mask_stride + places, places < room, 0) != 0
        offsets, read = (
            (head * room + places[:, None]) * SIZE + channels,
            seen[:, None] & (channels < SIZE),
        )
        keys, values = (
            tl.load(key_ptr + offsets, read, 0.0),
            tl.load(value_ptr + offsets, read, 0.0),
        )
        scores = tl.dot(query, keys.T, input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        out = tl.dot(
            weights.to(values.dtype), values, out * shrink[:, None], input_precision="ieee"
        )
        top, mass = new_top, mass * shrink + tl.sum(weights, 1)
    tl.store(out_ptr + own, out / tl.maximum(mass, 1e-30)[:, None], inside)


def launch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, kept: Tensor | None
) -> Tensor:
    batch, heads, group, size = query.shape
    out, room, mask = query.new_empty(query.shape), key.shape[2], mask.contiguous()
    blocks = [max(16, triton.next_power_of_2(length)) for length in (group, size)]
    places = min(128, KEYS_BYTES // (blocks[1] * key.element_size()))
    with torch.cuda.device_of(query):
        token_attention_kernel[(batch, heads)](
            *(query.contiguous(), key.contiguous(), value.contiguous(), mask, kept, out),
            *(scale, room, room if len(mask) > 1 else 0, group, size, *blocks, places),
        )
    return out
