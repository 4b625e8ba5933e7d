import pytest
import torch

from megaplug.kernels.rescale import rescaled_twice


def test_kernel_writes_both_orders(device, dtype):
    from megaplug.kernels.rescale_triton import launch

    matrix, scales = torch.randn(130, 300, device=device)[:, :270], torch.rand(130, device=device)
    by_row, by_column = (
        matrix.new_empty(130, 270, dtype=dtype),
        matrix.new_empty(270, 130, dtype=dtype).T,
    )
    launch(matrix, scales, by_row, by_column)
    assert torch.equal(by_row, (matrix * scales[:, None]).to(dtype))
    assert torch.equal(by_column, by_row)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_rounds_to_the_nearest_and_saturates(where, kind):
    matrix = torch.tensor([[0.49, -0.76, 1e6], [0.0, 1.01, -1e6]], device=where)
    by_row, by_column = rescaled_twice(matrix, matrix.new_tensor(2.0), kind)
    largest = torch.finfo(kind).max
    assert by_row.tolist() == by_column.tolist() == [[1, -1.5, largest], [0, 2, -largest]]
    assert (by_row.stride(), by_column.stride()) == ((3, 1), (1, 2))
