"""The sampler's pool: each row's candidate logits, without the ones that cannot be kept.

A tile's candidates lie together, in the order of their columns. For each row and tile, a span says
where they start and how many they are, and a bitmap says which columns they came from.
"""

import triton
import triton.language as tl

# Of two neighbours $3 and $4, whose bits in the word $2 are $5 and the next, stores those that are
# set, at $1[the number of bits set below them]. By pairs, since the second store is seldom needed.
_STORE_PAIR = tl.constexpr("""{
    .reg .pred even, any, both; .reg .b32 two, held; .reg .b64 address; .reg .f32 first;
    mul.lo.u32 two, $5, 3; and.b32 held, $2, two;
    setp.ne.b32 any, held, 0; setp.eq.b32 both, held, two;
    and.b32 held, $2, $5; setp.ne.b32 even, held, 0; selp.f32 first, $3, $4, even;
    sub.u32 $0, $5, 1; and.b32 $0, $0, $2; popc.b32 $0, $0;
    mad.wide.u32 address, $0, 4, $1;
    @any st.global.f32 [address], first;
    @both st.global.f32 [address + 4], $4;
}""")


@triton.jit
def append(
    logits: tl.tensor,
    floor: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    slots: tl.tensor,
    used_ptr: tl.tensor,
    span_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    capacity: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    """Adds a tile's logits of at least `floor`. A row without room only has them counted."""
    WORDS: tl.constexpr = logits.shape[1] // 32
    logits = tl.reshape(logits, (logits.shape[0], WORDS, 32))
    bit = (1 << tl.arange(0, 32))[None, None, :]
    words = tl.sum(tl.where(logits >= floor[:, None, None], bit, 0), 2)
    counts = _count_bits(words)
    count = tl.sum(counts, 1)
    start = tl.atomic_add(used_ptr + rows, count, mask=real, sem="relaxed")
    fits = real & (start + count <= capacity)
    tl.store(span_ptr + 2 * slots, start, mask=real)
    tl.store(span_ptr + 2 * slots + 1, tl.where(fits, count, 0), mask=real)
    tl.store(bitmap_ptr + slots[:, None] * WORDS + tl.arange(0, WORDS), words, mask=real[:, None])

    words = tl.where(fits[:, None], words, 0)[:, :, None]
    first = (rows.to(tl.int64) * capacity + start)[:, None] + tl.cumsum(counts, 1) - counts
    pointers = (pool_ptr + first)[:, :, None]
    if PTX:  # tl.store would first move the whole tile to another layout, through shared memory
        even, odd = tl.split(tl.reshape(logits, (logits.shape[0], WORDS, 16, 2)))
        low = (1 << 2 * tl.arange(0, 16))[None, None, :]
        arguments = [pointers.to(tl.int64), words, even, odd, low]
        tl.inline_asm_elementwise(_STORE_PAIR, "=&r,l,r,f,f,r", arguments, tl.int32, False, 1)
    else:
        tl.store(pointers + _count_bits(words & (bit - 1)), logits, mask=words & bit != 0)


@triton.jit
def read_tile(
    slot: tl.tensor,
    span_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    row_pool_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """(TILE,) logits of one row, with minus infinity for those that were no candidates."""
    columns = tl.arange(0, TILE)
    start = tl.load(span_ptr + 2 * slot)
    held = (tl.load(bitmap_ptr + slot * (TILE // 32) + columns // 32) >> columns % 32) & 1
    places = start + tl.cumsum(held, 0) - held
    return tl.load(row_pool_ptr + places, mask=held != 0, other=float("-inf"))


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    pairs = words - ((words >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
