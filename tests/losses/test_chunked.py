import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megaplug import linear_cross_entropy
from megaplug.losses.chunked import weighted_cross_entropy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def plain(hidden, weight, labels):
    return F.cross_entropy(hidden @ weight.T, labels)


def with_gradients(function, hidden, weight, labels, **settings):
    hidden, weight = hidden.clone().requires_grad_(), weight.clone().requires_grad_()
    loss = function(hidden, weight, labels, **settings)
    (3 * loss).backward()
    return loss.detach(), hidden.grad, weight.grad


@given(tokens=st.integers(1, 40), chunk_size=st.integers(1, 50), seed=st.integers(0, 1000))
def test_any_chunk_size_gives_plain_cross_entropy(tokens, chunk_size, seed):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(tokens, 8).double(), torch.randn(15, 8).double()
    labels = torch.randint(15, (tokens,))
    labels[1:][torch.rand(tokens - 1) < 0.4] = -100
    torch.testing.assert_close(
        with_gradients(linear_cross_entropy, hidden, weight, labels, chunk_size=chunk_size),
        with_gradients(plain, hidden, weight, labels),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_error_does_not_grow_with_the_number_of_chunks(device):
    hidden = torch.randn(2048, 32, device=device).bfloat16()
    weight = (torch.randn(100, 32, device=device) / 6).bfloat16()
    labels = torch.randint(100, (2048,), device=device)
    exact = with_gradients(plain, hidden.double(), weight.double(), labels)

    def errors(chunk_size):
        ours = with_gradients(linear_cross_entropy, hidden, weight, labels, chunk_size=chunk_size)
        return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)])

    assert (errors(2048) < 5e-3).all()
    assert (errors(2) <= 1.1 * errors(2048) + 1e-5).all()


@pytest.mark.parametrize("device", DEVICES)
def test_no_targets_give_zero_loss_and_gradients(device):
    hidden, weight = torch.randn(4, 8, device=device), torch.randn(15, 8, device=device)
    labels = torch.full((4,), -100, device=device)
    for result in with_gradients(linear_cross_entropy, hidden, weight, labels):
        assert not result.any()


@pytest.mark.parametrize("device", DEVICES)
def test_token_weights_match_weighted_cross_entropy(device):
    hidden, weight = torch.randn(8, 6, device=device), torch.randn(15, 6, device=device)
    labels = torch.tensor([1, 4, -100, 14, 0, 3, 3, 9], device=device)
    weights = torch.rand(8, device=device)
    torch.testing.assert_close(
        with_gradients(
            lambda *a: weighted_cross_entropy(*a, weights, 3)[0], hidden, weight, labels
        ),
        with_gradients(
            lambda h, w, y: F.cross_entropy(h @ w.T, y, reduction="none") @ weights,
            *(hidden, weight, labels),
        ),
    )


def test_a_frozen_head_still_passes_gradient_to_the_states():
    hidden, weight, labels = torch.randn(5, 8), torch.randn(15, 8), torch.arange(5)
    expected = with_gradients(plain, hidden, weight, labels)[1]
    (3 * linear_cross_entropy(hidden.requires_grad_(), weight, labels)).backward()
    torch.testing.assert_close(hidden.grad, expected)


def test_autocast_gives_fp32_gradients_for_fp32_weights():
    hidden, weight, labels = torch.randn(5, 8), torch.randn(15, 8), torch.arange(5)
    with torch.autocast("cpu", torch.bfloat16):
        ours = with_gradients(linear_cross_entropy, hidden, weight, labels)
    expected = with_gradients(plain, hidden, weight, labels)
    torch.testing.assert_close(ours, expected, atol=0.05, rtol=0.05)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\(n, hidden\)"):
        linear_cross_entropy(torch.ones(2, 3, 8), torch.ones(15, 8), torch.ones(2, 3))
