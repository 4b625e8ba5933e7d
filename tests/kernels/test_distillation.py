import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize("vocab", [300, 9000])
def test_the_kernel_matches_float64(device, dtype, vocab):
    from megaplug.kernels.distillation_triton import launch

    student = torch.randn(4, vocab, device=device) * 4 + 100
    teacher = student + torch.randn_like(student) - 300
    labels = torch.tensor([3, -100, vocab - 1, 0], device=device)
    wide = student.double().requires_grad_()
    losses = F.cross_entropy(wide, labels, reduction="none")
    terms = F.kl_div(wide.log_softmax(-1), teacher.double().softmax(-1), reduction="none")
    divergences = terms.sum(-1) * (labels >= 0)
    totals = 0.3 * losses + 0.7 * divergences

    chunk, got = launch(student, teacher, labels, 0.7, dtype)

    close = {"atol": 3e-4, "rtol": 1e-4, "check_dtype": False}
    torch.testing.assert_close((chunk.cross_entropy, got), (losses, divergences), **close)
    torch.testing.assert_close(chunk.total, totals, **close)
    (expected,) = torch.autograd.grad(totals.sum(), wide)
    close |= {"atol": 2e-5, "rtol": 1e-3 if dtype == torch.float32 else 1e-2}
    torch.testing.assert_close(chunk.directions, expected, **close)
