import itertools

import pytest
import torch
import torch.nn.functional as F

from megaplug.kernels.packed_attention import with_kernels


def each_document_alone(query, key, value, bounds, scale):
    def attend(start, end):
        parts = (part[start:end].transpose(0, 1) for part in (query, key, value))
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True, scale=scale, enable_gqa=True)
        return mixed.transpose(0, 1)

    return torch.cat([attend(*span) for span in itertools.pairwise(bounds.unique().tolist())])


def outcome(attention, parts, bounds, gradient):
    parts = [part.detach().to(gradient.dtype).requires_grad_() for part in parts]
    mixed = attention(*parts, bounds, 0.2)
    return mixed, *torch.autograd.grad(mixed, parts, gradient)


@pytest.mark.parametrize(
    ("lengths", "heads", "size"),
    [
        ([1], (1, 1), 64),
        ([384, 128], (2, 1), 64),
        ([3, 1, 60, 430, 1, 70, 0, 0], (4, 2), 64),
        ([100, 350, 31], (3, 1), 128),
    ],
    ids=str,
)
def test_kernels_give_each_document_its_own_causal_attention(device, lengths, heads, size):
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], device=device).int()
    together = torch.randn(sum(lengths), heads[0] + 2 * heads[1], size).to(device, dtype)
    parts = together.split([heads[0], heads[1], heads[1]], dim=1)  # as one projection gives them
    gradient = torch.randn(parts[0].shape).to(device, dtype)

    ours = outcome(with_kernels, parts, bounds, gradient)

    expected = outcome(each_document_alone, parts, bounds, gradient.double())
    for got, wanted in zip(ours, expected, strict=True):
        errors = (got - wanted).flatten(1).norm(dim=1)  # by token, or one wrong one would drown
        assert (errors <= 0.03 * wanted.flatten(1).norm(dim=1) + 0.05).all()
