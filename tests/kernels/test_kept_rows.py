import pytest
import torch
import torch.nn.functional as F

from megaplug.kernels import kept_rows


def close(got, expected, dtype):
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(got.double(), expected.double(), atol=tolerance, rtol=tolerance)


def test_the_gate_kernel_scales_kept_rows_and_zeroes_the_rest(device, dtype):
    from megaplug.kernels.kept_rows_triton import launch_gate

    residual, weight = torch.randn(60, 72, device=device).to(dtype), torch.randn(72, device=device)
    forced, (bias, threshold) = torch.arange(60, device=device) < 20, weight.new_tensor([0.5, 1.0])
    logits = F.rms_norm(residual.double(), (72,), eps=1e-6) @ weight.double() / 8 + 0.5
    expected = logits.sigmoid() * ((logits >= 1) | forced)
    assert expected[20:].any()
    assert not expected.all()
    assert (logits[:20] < 1).any()
    close(launch_gate(residual, weight / 8, bias, threshold, forced), expected, dtype)


@pytest.mark.parametrize("height", [2, 300, 5000])
def test_the_list_has_the_kept_rows_first(device, height):
    from megaplug.kernels.kept_rows_triton import launch_listing

    scales = torch.randn(height).relu()
    listed = launch_listing(scales.to(device)).tolist()
    kept = scales.nonzero()[:, 0].tolist()
    assert (listed[: len(kept)], listed[height]) == (kept, len(kept))
    assert sorted(listed[:height]) == list(range(height))
    assert [listed[listed[height + 1 + row]] for row in kept] == kept
    assert listed == kept_rows.list_rows(scales).tolist()


@pytest.mark.parametrize("form", ["plain", "transposed with a bias", "gated"])
@pytest.mark.parametrize(("height", "share"), [(1, 1), (1, 0), (5, 0), (40, 0.6), (300, 0.7)])
def test_the_matmul_computes_kept_rows_and_reads_no_other(device, dtype, form, height, share):
    from megaplug.kernels.kept_rows_triton import launch_linear, launch_listing

    x = torch.randn(height, 200, device=device).to(dtype)
    weight, gate = (torch.randn(2, 280, 200, device=device) / 14).to(dtype)
    bias, gate = None, gate if form == "gated" else None
    if "bias" in form:
        weight, bias = weight.T.contiguous().T, weight[:, 0] * 10
    scales = (torch.rand(height, device=device) < share).to(dtype)
    expected = x.double() @ weight.double().T + (0 if bias is None else bias)
    if gate is not None:
        expected *= F.silu(x.double() @ gate.double().T)
    x[scales == 0] = torch.nan

    listed = launch_listing(scales) if height > 1 else None
    close(launch_linear(x, weight, bias, scales, listed, gate), expected * scales[:, None], dtype)


def test_the_gating_kernel_multiplies_in_place(device, dtype):
    from megaplug.kernels.kept_rows_triton import launch_gating

    inner, gates = (torch.randn(2, 7, 500, device=device) * 3).to(dtype)
    expected = inner.double() * F.silu(gates.double())
    launch_gating(inner, gates)
    close(inner, expected, dtype)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements_are_right():
    x, weight = (torch.randn(n, 64, device="cuda").bfloat16() / 3 for n in (2**17 + 9, 2**14))
    scales = (torch.arange(len(x), device="cuda") % 2 == 0).bfloat16()
    out = kept_rows.kept_linear(x, weight, None, scales, kept_rows.list_rows(scales))
    close(out[-4:], (x[-4:] @ weight.T) * scales[-4:, None], torch.bfloat16)
