import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megaplug import linear_cross_entropy
from megaplug.losses import chunked, products
from megaplug.losses.chunked import LossOptions, weighted_cross_entropy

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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_all_options_together_match_autograd(device, dtype):
    shapes = [(70, 40), (301, 40), (301,), (70,)]
    leaves = [(torch.rand(shape, device=device) - 0.3).to(dtype) for shape in shapes]
    labels = torch.randint(301, (70,)).masked_fill(torch.arange(70) % 3 == 0, -100)

    def ours(hidden, weight, bias, weights):
        options = {"logit_scale": 1.5, "softcap": 4.0, "z_loss": 0.01, "chunk_size": 32}
        return linear_cross_entropy(
            hidden, weight, labels, bias=bias, token_weights=weights, **options
        )

    def expected(hidden, weight, bias, weights):
        z, targets = 4 * (1.5 * (hidden @ weight.T + bias) / 4).tanh(), labels.to(device)
        losses = F.cross_entropy(z, targets, reduction="none") + 0.01 * z.logsumexp(-1).square()
        return (losses * weights)[targets >= 0].mean()

    results = []
    for function, kind in ((ours, dtype), (expected, torch.float64)):
        given = [leaf.to(kind).requires_grad_() for leaf in leaves]
        results.append([loss := function(*given), *torch.autograd.grad(loss * 64, given)])
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() / want.norm() < (1e-5 if dtype == torch.float32 else 1e-2)


def test_masked_rows_and_a_frozen_head_are_never_multiplied(monkeypatch):
    rows, results = [], []
    head_loss, product = chunked.head_loss, products.product
    monkeypatch.setattr(chunked, "head_loss", lambda *a: (rows.append(len(a[0])), head_loss(*a))[1])
    monkeypatch.setattr(products, "product", lambda *a: results.append(product(*a)) or results[-1])
    hidden, weight = torch.randn(20, 8), torch.randn(15, 8)
    labels = torch.tensor([3, -100] * 10)
    expected = with_gradients(plain, hidden, weight, labels)
    hidden[1::2] = torch.nan

    loss = linear_cross_entropy(hidden.requires_grad_(), weight, labels, chunk_size=6)
    (3 * loss).backward()

    torch.testing.assert_close((loss, hidden.grad), expected[:2])
    assert rows == [6, 4]
    assert [result.shape for result in results] == [(6, 8), (4, 8)]


def test_the_tokens_own_losses_carry_no_gradient():
    hidden, weight = torch.randn(4, 8, requires_grad=True), torch.randn(15, 8)
    _, losses, _ = weighted_cross_entropy(hidden, weight, torch.arange(4), torch.ones(4), 2)
    with pytest.raises(RuntimeError, match="does not require grad"):
        losses.backward(torch.arange(4.0))


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_gradients_are_close_and_the_loss_is_not_rounded(device):
    hidden = torch.randn(100, 64, device=device).bfloat16()
    weight = (torch.randn(512, 64, device=device) / 4).bfloat16()
    labels, weights = torch.randint(-50, 512, (100,), device=device), torch.rand(100, device=device)

    def run(fp8):
        def loss(*problem):
            return weighted_cross_entropy(*problem, weights, 40, options=LossOptions(fp8=fp8))[0]

        return with_gradients(loss, hidden, weight, labels)

    errors = [(a - b).norm() / b.norm() for a, b in zip(run(True), run(False), strict=True)]
    assert errors[0] < 1e-5
    assert all(0.01 < error < 0.08 for error in errors[1:])


@pytest.mark.gpu
def test_the_loss_can_be_captured_in_a_cuda_graph():
    hidden, weight = torch.randn(2, 40, 32, device="cuda").bfloat16()
    labels = torch.randint(40, (40,), device="cuda")
    linear_cross_entropy(hidden, weight, labels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = linear_cross_entropy(hidden, weight, labels)
    labels[::2] = -100
    graph.replay()
    torch.testing.assert_close(
        loss, plain(hidden.float(), weight.float(), labels), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(
    "wrong",
    [{"softcap": 0}, {"logit_scale": -1}, {"z_loss": -1}, {"bias": torch.ones(3)}],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        linear_cross_entropy(torch.ones(2, 8), torch.ones(15, 8), torch.arange(2), **wrong)


def test_autocast_gives_fp32_gradients_for_fp32_weights():
    hidden, weight, labels = torch.randn(5, 8), torch.randn(15, 8), torch.arange(5)
    with torch.autocast("cpu", torch.bfloat16):
        ours = with_gradients(linear_cross_entropy, hidden, weight, labels)
    expected = with_gradients(plain, hidden, weight, labels)
    torch.testing.assert_close(ours, expected, atol=0.05, rtol=0.05)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\(n, hidden\)"):
        linear_cross_entropy(torch.ones(2, 3, 8), torch.ones(15, 8), torch.ones(2, 3))


def test_a_gpu_before_ampere_is_not_asked_for_an_fp32_product_of_bf16(monkeypatch):
    """The CPU stands for a T4, since it refuses `out_dtype` too."""

    def loss(hidden, weight, labels):
        return weighted_cross_entropy(hidden, weight, labels, torch.ones(40), 16)[0] / 40

    hidden, weight = torch.randn(40, 8).bfloat16(), torch.randn(15, 8).bfloat16()
    labels = torch.randint(15, (40,))
    expected = with_gradients(plain, hidden.double(), weight.double(), labels)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    for ours, exact in zip(with_gradients(loss, hidden, weight, labels), expected, strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()
