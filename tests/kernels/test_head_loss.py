import pytest
import torch

from megaplug.kernels.head_loss import LogitRule, reference


@pytest.fixture
def launch(device, monkeypatch):
    from megaplug.kernels import head_loss_triton

    monkeypatch.setattr(head_loss_triton, "_GROUP", 2)  # so that few rows make several groups
    return head_loss_triton.launch


def problem(device, rows, width, vocab, spread=2.0):
    """bf16 on a GPU. The interpreter gets that wrong, and fp16 lacks the range."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    hidden = torch.randn(rows, width, device=device).to(dtype)
    weight = (spread * torch.randn(vocab, width, device=device) / width**0.5).to(dtype)
    labels = torch.randint(vocab, (rows,), device=device)
    labels[:3] = torch.tensor([0, -100, vocab - 1])
    return hidden, weight, labels


def assert_matches_float64(result, hidden, weight, bias, labels, rule, z_loss):
    wide = [None if part is None else part.double() for part in (hidden, weight, bias)]
    exact = reference(*wide, labels, rule, z_loss, True)
    for got, want in zip(result[:2], exact[:2], strict=True):
        torch.testing.assert_close(got.double(), want, atol=1e-3, rtol=1e-4)
    gradient = result.directions.double() * result.row_scales[:, None]
    errors = (gradient - exact.directions).norm(dim=1)
    assert (errors <= 6e-3 * exact.directions.norm(dim=1) + 1e-12).all()


@pytest.mark.parametrize(
    ("shape", "biased", "rule", "z_loss"),
    [
        ((5, 64, 256), False, LogitRule(), 0),
        ((40, 72, 301), True, LogitRule(0.25), 0),
        ((150, 30, 1001), False, LogitRule(softcap=3.0), 0.01),
        ((330, 16, 300), True, LogitRule(2.0, 5.0), 0.001),
    ],
)
def test_kernel_matches_float64(launch, device, shape, biased, rule, z_loss):
    hidden, weight, labels = problem(device, *shape)
    given = (hidden, weight, weight[:, 0] * 9 if biased else None, labels, rule, z_loss)
    result = launch(*given, True)
    assert_matches_float64(result, *given)
    assert launch(*given, False).directions is None
    assert torch.equal(launch(*given, False).total, result.total)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_targets_hundreds_below_the_best_logit_do_not_overflow(launch, device):
    hidden, weight, labels = problem(device, 150, 32, 700)
    hidden[[2, 140]] *= 64
    given = (hidden, weight, None, labels, LogitRule(), 0)
    result = launch(*given, True)
    assert result.total[[2, 140]].min() > 100
    assert_matches_float64(result, *given)


def test_a_sure_target_keeps_its_tiny_gradient(launch, device):
    hidden, weight, labels = problem(device, 5, 64, 256)
    hidden = 6 * weight[labels.clamp(min=0)]
    given = (hidden, weight, None, labels, LogitRule(), 0)
    result = launch(*given, True)
    assert result.total.max() < 1e-2
    assert_matches_float64(result, *given)


def test_a_label_past_the_vocabulary_gives_nan(launch, device):
    hidden, weight, labels = problem(device, 5, 64, 256)
    labels[3] = 256
    losses = launch(hidden, weight, None, labels, LogitRule(), 0, True).total
    assert losses.isnan().tolist() == [False, False, False, True, False]


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements_are_right():
    from megaplug.kernels.head_loss_triton import launch

    hidden, weight, labels = problem("cuda", 16_800, 64, 128_256)
    result = launch(hidden, weight, None, labels, LogitRule(), 0, True)
    last = type(result)(*(part[-2:] for part in result))
    assert_matches_float64(last, hidden[-2:], weight, None, labels[-2:], LogitRule(), 0)
