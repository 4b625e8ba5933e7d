import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize(("group", "size", "mask_rows"), [(3, 64, 3), (1, 24, 1)])
def test_the_kernel_is_sdpa_and_reads_only_what_counts(device, dtype, group, size, mask_rows):
    from megaplug.kernels.token_attention_triton import launch

    query = torch.randn(3, 2, group, size, device=device).to(dtype)
    key, value = torch.randn(2, 3, 2, 300, size, device=device).to(dtype)
    mask = torch.rand(mask_rows, 1, 1, 300, device=device) < 0.7
    mask[..., :140] = False  # left padding longer than a block
    kept = query.new_tensor([0.9, 0, 1])
    expected = F.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), mask, scale=0.2
    )
    tolerance = {"atol": 1e-5 if dtype == torch.float32 else 1e-2, "rtol": 1e-2}
    torch.testing.assert_close(
        launch(query, key, value, mask, 0.2, None).double(), expected, **tolerance
    )

    value = value.masked_fill(~mask.mT, torch.nan)
    value[1], expected[1] = torch.nan, 0
    torch.testing.assert_close(
        launch(query, key, value, mask, 0.2, kept).double(), expected, **tolerance
    )
