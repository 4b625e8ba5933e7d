"""The sampler for a single row, in two launches.

For one row, the host takes longer to launch the six kernels of `sampler_triton` than the GPU takes
to read the head. And one row's logits are small. So here they are stored, and a second kernel sums
their masses by segments. The last of its programs to finish picks a segment, and then a token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.sampler_triton import first_past, kept_mass, lowest_kept, pick, store_draw

COLUMNS, DEPTH = tl.constexpr(8), tl.constexpr(1024)  # of a program, as was fastest on an H200
SEGMENT = tl.constexpr(2048)


@triton.jit
def _tables(
    scratch_ptr: tl.tensor, SEGMENTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The logits, the segments' kept and whole masses, how many are done, and the tiles' tops."""
    kept_ptr = scratch_ptr + SEGMENTS * SEGMENT
    done_ptr = (kept_ptr + 3 * SEGMENTS).to(tl.pointer_type(tl.int32))
    masses_ptr, tops_ptr = kept_ptr + 2 * SEGMENTS, kept_ptr + 3 * SEGMENTS + 1
    return scratch_ptr, kept_ptr.to(tl.pointer_type(tl.int64)), masses_ptr, done_ptr, tops_ptr


@triton.jit
def row_logits_kernel(
    x_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    eps: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    logits_ptr, _, _, done_ptr, tops_ptr = _tables(scratch_ptr, SEGMENTS)
    inverse_rms = 1.0
    if gain_ptr is not None:
        squares = tl.zeros((DEPTH,), tl.float32)
        for start in tl.static_range(0, WIDTH, DEPTH):
            depths = start + tl.arange(0, DEPTH)
            x = tl.load(x_ptr + depths, depths < WIDTH, 0.0).to(tl.float32)
            squares += x * x
        inverse_rms = tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows_ptr = weight_ptr + tl.minimum(columns, VOCAB - 1).to(tl.int64)[:, None] * WIDTH
    sums = tl.zeros((COLUMNS, DEPTH), tl.float32)
    for start in tl.static_range(0, WIDTH, DEPTH):
        across = start + tl.arange(0, DEPTH)[None, :]
        normed = tl.load(x_ptr + across, across < WIDTH, 0.0).to(tl.float32)
        if gain_ptr is not None:
            normed = normed * inverse_rms * tl.load(gain_ptr + across, across < WIDTH, 0.0)
        weights = tl.load(rows_ptr + across, across < WIDTH, 0.0)
        sums += normed.to(weights.dtype).to(tl.float32) * weights.to(tl.float32)
    logits = tl.sum(sums, 1)
    tl.store(logits_ptr + columns, logits, columns < VOCAB)
    tl.store(tops_ptr + tl.program_id(0), tl.max(logits, 0))
    tl.store(done_ptr, 0, tl.program_id(0) == 0)


@triton.jit
def row_draw_kernel(
    scratch_ptr: tl.tensor,
    u_ptr: tl.tensor,
    token_ptr: tl.tensor,
    aux_ptr: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    VOCAB: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    logits_ptr, kept_ptr, masses_ptr, done_ptr, tops_ptr = _tables(scratch_ptr, SEGMENTS)
    tiles = tl.arange(0, SEGMENTS * SEGMENT // COLUMNS)
    top = tl.max(tl.load(tops_ptr + tiles, tiles * COLUMNS < VOCAB, float("-inf")), 0)
    columns = tl.program_id(0) * SEGMENT + tl.arange(0, SEGMENT)
    logits = tl.load(logits_ptr + columns, columns < VOCAB, float("-inf"))
    tl.store(kept_ptr + tl.program_id(0), tl.sum(kept_mass(logits, top, beta, cut), 0))
    tl.store(masses_ptr + tl.program_id(0), tl.sum(tl.exp((logits - top) * beta), 0))
    tl.debug_barrier()
    if tl.atomic_add(done_ptr, 1) == SEGMENTS - 1:
        kept = tl.load(kept_ptr + tl.arange(0, SEGMENTS), volatile=True)
        mass = tl.sum(tl.load(masses_ptr + tl.arange(0, SEGMENTS), volatile=True), 0)
        segment, goal, total = pick(kept, tl.load(u_ptr))
        columns = segment * SEGMENT + tl.arange(0, SEGMENT)
        logits = tl.load(logits_ptr + columns, columns < VOCAB, float("-inf"))
        token = segment * SEGMENT + first_past(kept_mass(logits, top, beta, cut), goal)
        store_draw(token_ptr, aux_ptr, token, top * beta, mass, total)


def launch(
    x: Tensor,
    weight: Tensor,
    u: Tensor,
    temperature: float,
    min_p: float,
    norm: tuple[Tensor | None, float, int] = (None, 0.0, 1),
) -> tuple[Tensor, Tensor]:
    """Takes and returns what `sampler.reference` does. Every call here costs the host time."""
    (vocab, width), (gain, eps, _) = weight.shape, norm
    tiles, segments = -(-vocab // COLUMNS.value), 1 << ((vocab - 1) // SEGMENT.value).bit_length()
    scratch = x.new_empty(segments * (SEGMENT.value + 3) + 1 + tiles, dtype=torch.float32)
    gain = None if gain is None else gain.contiguous()
    with torch.cuda.device_of(x):
        row_logits_kernel[(tiles,)](
            x.contiguous(), gain, weight, scratch, eps, vocab, width, segments, num_warps=4
        )
        token, aux = x.new_empty(1, dtype=torch.int64), scratch.new_empty(1, 3)
        scalars = 1 / temperature, lowest_kept(temperature, min_p)
        row_draw_kernel[(segments,)](scratch, u, token, aux, *scalars, vocab, segments, num_warps=8)
    return token, aux
