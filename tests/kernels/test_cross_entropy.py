import pytest
import torch
import torch.nn.functional as F

from megaplug.kernels.cross_entropy import reference


@pytest.fixture
def launch(device):
    from megaplug.kernels.cross_entropy_triton import launch

    return launch


def problem(vocab, dtype=torch.float32, device="cpu"):
    logits = (4 * torch.randn(6, vocab)).to(device, dtype)
    labels = torch.tensor([0, vocab - 1, -100, 3, -1, vocab // 2], device=device)
    return logits, labels, torch.tensor([1, 0.5, 1, 0, 1, 2], device=device)


def test_reference_matches_autograd():
    logits, labels, weights = problem(15, torch.float64)
    leaf = logits.clone().requires_grad_()
    expected = F.cross_entropy(leaf, labels.clamp(min=-1), ignore_index=-1, reduction="none")
    (expected * weights).sum().backward()

    torch.testing.assert_close(reference(logits, labels, weights), expected)
    torch.testing.assert_close(logits, leaf.grad)


@pytest.mark.parametrize("vocab", [15, 8192, 20_001])
def test_kernel_matches_reference(launch, device, dtype, vocab):
    logits, labels, weights = problem(vocab, dtype, device)
    expected_gradient = logits.clone()
    expected = reference(expected_gradient, labels, weights)

    torch.testing.assert_close(launch(logits, labels, weights), expected)
    torch.testing.assert_close(logits, expected_gradient)


def test_kernel_leaves_logits_alone_when_no_gradient_is_asked_for(launch, device):
    logits, labels, _ = problem(300, device=device)
    before = logits.clone()
    torch.testing.assert_close(launch(logits, labels, None), reference(before, labels, None))
    assert torch.equal(logits, before)


def test_label_past_the_vocabulary_gives_nan(launch, device):
    losses = launch(torch.zeros(2, 8, device=device), torch.tensor([8, 1], device=device), None)
    assert losses.isnan().tolist() == [True, False]


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements_are_right():
    from megaplug.kernels.cross_entropy_triton import launch

    logits = torch.randn(16_800, 128_256, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(128_256, (16_800,), device="cuda")
    weights = torch.ones(16_800, device="cuda")
    last = logits[-1:].clone()
    expected = reference(last, labels[-1:], weights[-1:])

    torch.testing.assert_close(launch(logits, labels, weights)[-1:], expected)
    torch.testing.assert_close(logits[-1:], last)
