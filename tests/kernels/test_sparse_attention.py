import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megaplug.kernels import block_choice, sparse_attention
from megaplug.kernels.block_choice import Chooser, Pattern
from megaplug.kernels.sparse_attention import reference, with_kernels

SMALL = Pattern(block_size=16, window=32, blocks=2, pool_size=4)  # dense up to 80 tokens


def starts_of(*rows):
    """Each row is the lengths of its documents."""
    firsts = ([0, *itertools.accumulate(row)][:-1] for row in rows)
    pairs = zip(map(torch.tensor, firsts), map(torch.tensor, rows), strict=True)
    return torch.stack([first.repeat_interleave(lengths) for first, lengths in pairs]).int()


def drawn(starts, heads=(4, 2), size=16):
    return [torch.randn(*starts.shape, count, size) for count in (heads[0], heads[1], heads[1])]


def outcome(attention, parts, starts, pattern, gradient):
    parts = [part.detach().to(gradient).requires_grad_() for part in parts]
    mixed = attention(*parts, starts.to(gradient.device), pattern, 0.2)
    return [t.cpu() for t in (mixed, *torch.autograd.grad(mixed, parts, gradient))]


def by_the_definition(query, key, value, starts, pattern, scale):
    """One query of one group of heads at a time."""
    (size, window, count, pool), group = pattern, query.shape[2] // key.shape[2]
    mixed = torch.zeros_like(query)
    for row, at, shared in itertools.product(*map(range, key.shape[:3])):
        heads, start = slice(shared * group, (shared + 1) * group), starts[row, at]
        own, keys = query[row, at, heads], key[row, start : at + 1, shared]
        blocks = list(torch.arange(len(keys)).split(size))
        if len(between := blocks[1 : -window // size]) > count:
            means = keys[torch.cat(between)].unflatten(0, (-1, pool)).mean(1)
            scores = (own @ means.T * scale).softmax(1).view(group, len(between), -1).sum((0, 2))
            best = [between[number] for number in scores.argsort()[-count:]]
            blocks = [blocks[0], *best, *blocks[-window // size :]]
        seen = torch.cat(blocks)
        weights = (own @ keys[seen].T * scale).softmax(1)
        mixed[row, at, heads] = weights @ value[row, start + seen, shared]
    return mixed


def test_the_reference_follows_the_definition(monkeypatch):
    monkeypatch.setattr(sparse_attention, "REFERENCE_SPAN", 70)
    starts = starts_of([230], [7, 130, 1, 92])
    parts, gradient = drawn(starts), torch.randn(2, 230, 4, 16).double()
    ours, expected = (
        outcome(attention, parts, starts, SMALL, gradient)
        for attention in (reference, by_the_definition)
    )
    torch.testing.assert_close(ours, expected)


def test_by_default_it_is_sdpa_for_6144_tokens_and_no_further():
    starts = starts_of([6200])
    parts = drawn(starts, (2, 1), 8)
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(part.transpose(1, 2) for part in parts), is_causal=True, scale=0.2, enable_gqa=True
    )
    errors = (
        (reference(*parts, starts, Pattern(), 0.2) - dense.transpose(1, 2)).abs().amax((0, 2, 3))
    )
    assert errors[:6144].max() < 1e-5 < errors[6144:].min()


def test_a_query_finds_the_one_far_key_that_it_matches():
    starts = starts_of([400])
    query, key, value = drawn(starts)
    for at, planted in (397, 40), (398, 150), (399, 290):
        key[0, planted] = 12 * query[0, at, ::2]
    mixed = reference(query, key, value, starts, SMALL, 0.2)
    torch.testing.assert_close(mixed[0, 397:, ::2], value[0, [40, 150, 290]], atol=1e-2, rtol=0)


@pytest.fixture(
    params=["reference", pytest.param("kernels", marks=pytest.mark.gpu)], scope="module"
)
def attend(request):
    on = ("cuda", torch.bfloat16) if request.param == "kernels" else ("cpu", torch.float32)
    return lambda parts, starts: sparse_attention.sparse_attention(
        *(part.to(*on) for part in parts), starts.to(on[0]), SMALL, 0.2
    ).cpu()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(lengths=st.lists(st.integers(1, 260), min_size=1, max_size=4), data=st.data())
def test_no_token_depends_on_a_later_one_or_on_another_document(attend, lengths, data):
    starts = starts_of(lengths)
    parts, last = drawn(starts), data.draw(st.integers(0, sum(lengths) - 1))
    own = slice(int(starts[0, last]), last + 1)
    others = [5 * other for other in drawn(starts)]
    for part, other in zip(parts, others, strict=True):
        other[:, own] = part[:, own]
    assert torch.equal(attend(others, starts)[:, own], attend(parts, starts)[:, own])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(lengths=st.lists(st.integers(1, 260), min_size=2, max_size=4))
def test_a_packed_document_gets_what_it_gets_alone(attend, lengths):
    parts = drawn(starts_of(lengths))
    documents = zip(*(part.split(lengths, 1) for part in parts), strict=True)
    alone = torch.cat([attend(one, starts_of([one[0].shape[1]])) for one in documents], 1)
    rounding = {"atol": 0.03, "rtol": 0.03} if alone.dtype == torch.bfloat16 else {}
    torch.testing.assert_close(attend(parts, starts_of(lengths)), alone, **rounding)


def half_on(device):
    return {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float16}


def test_the_kernels_score_blocks_as_the_reference_does(device):
    from megaplug.kernels.block_choice_triton import launch_scores

    starts, scores = starts_of([50, 1200, 150]).to(device), []

    def both(*arguments):
        scores.extend(score(*arguments) for score in (launch_scores, block_choice.reference_scores))
        return scores[-1]

    query, key, _ = (3 * part[0].to(**half_on(device)) for part in drawn(starts, (3, 1), 64))
    Chooser(key, starts[0], SMALL._replace(pool_size=8)).choose(query, slice(1130, 1400), 0.2, both)
    torch.testing.assert_close(*scores, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "heads", "size", "pattern"),
    [
        ([[70]], (2, 1), 64, SMALL),
        ([[200], [9, 150, 41]], (4, 2), 64, SMALL),
        ([[3, 290]], (3, 1), 80, Pattern(32, 32, 3, 16)),
        ([[30, 560]], (1, 1), 32, Pattern(128, 128, 1, 16)),
        ([[700]], (2, 1), 128, Pattern(128, 128, 2, 16)),
        ([[150]], (2, 1), 64, SMALL._replace(blocks=0)),
        ([[5, 400]], (2, 1), 64, Pattern(64, 128, 1, 16)),
    ],
    ids=str,
)
def test_the_kernels_give_the_references_result_and_gradients(
    device, monkeypatch, rows, heads, size, pattern
):
    from megaplug.kernels import sparse_attention_triton

    monkeypatch.setattr(sparse_attention_triton, "SPAN_BYTES", 2**17)  # several spans
    starts = starts_of(*rows)
    # The means of such keys are exact in any dtype, so both sides choose the same blocks.
    query, key, value = (part.to(**half_on(device)) for part in drawn(starts, heads, size))
    parts, gradient = [query, key.round(), value], torch.randn_like(query)

    ours = outcome(with_kernels, parts, starts, pattern, gradient)

    expected = outcome(reference, parts, starts, pattern, gradient.double().cpu())
    for got, wanted in zip(ours, expected, strict=True):
        errors = (got - wanted).flatten(2).norm(dim=2)  # by token, or one wrong one would drown
        assert (errors <= 0.03 * wanted.flatten(2).norm(dim=2) + 0.05).all()
