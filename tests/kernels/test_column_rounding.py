import pytest
import torch

from megaplug.quantization import feedback
from megaplug.quantization.grids import GRIDS


@pytest.mark.parametrize("name", ["IQ4_NL", "Q4_0", "Q3_K"])
def test_kernel_passes_errors_on_as_the_plain_loop_does(device, monkeypatch, name):
    def outcome(has_kernels):
        monkeypatch.setattr(feedback, "has_kernels", lambda _: has_kernels)
        left, positions = start.clone(), torch.zeros_like(start)
        feedback._round_columns(left[:, size:], positions[:, size:], steps, shares, grid)
        return left, positions

    grid = GRIDS[name]
    size, rows = grid.block_size, 7 if grid.block_size > 32 else 70
    start = torch.randn(2, 2 * size, rows).to(device)
    steps = (torch.rand(2, size, rows) + 1).to(device) / grid.levels[0]
    steps[0, 3] = 0
    shares = (torch.randn(2, size, size) / size).triu(1).to(device)
    torch.testing.assert_close(outcome(True), outcome(False), atol=1e-4, rtol=1e-4)
