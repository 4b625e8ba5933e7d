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
    close(launch_gate(residual, weight / 8, bias, threshold, forced, True), expected, dtype)
    close(launch_gate(residual, weight / 8, bias, threshold, forced, False), expected > 0, dtype)


@pytest.mark.parametrize("height", [2, 300, 5000])
def test_the_list_has_the_kept_rows_first(device, height):
    from megaplug.kernels.kept_rows_triton import launch_listing

    scales = torch.randn(height).relu()
    listed = launch_listing(scales.to(device)).tolist()
    kept = scales.nonzero()[:, 0].tolist()
    assert (listed[: len(kept)], listed[height]) == (kept, len(kept))
    assert sorted(listed[:height]) == list(range(height))
    assert [listed[listed[height + 1 + row]] for row in range(height)] == list(range(height))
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

    listed = launch_listing(scales) if height > kept_rows.FEW_ROWS else None
    close(launch_linear(x, weight, bias, scales, listed, gate), expected * scales[:, None], dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the rows that are not stored
@pytest.mark.parametrize("width", [0, 48])
@pytest.mark.parametrize(
    ("height", "share"), [(1, 1), (1, 0), (5, 0), (5, 1), (40, 0.6), (300, 0.7), (70, 0)]
)
def test_the_mlp_gives_the_skipped_rows_to_the_narrow_one(device, dtype, width, height, share):
    from megaplug.kernels.kept_rows_triton import launch_listing, launch_swiglu

    def mlp(size):
        shapes = (size, 72), (size, 72), (72, size)
        weights = [(torch.randn(shape, device=device) / 12).to(dtype) for shape in shapes]
        gate, up, down = (weight.double() for weight in weights)
        return weights, (F.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T

    x = torch.randn(height, 72, device=device).to(dtype)
    scales = (torch.rand(height, device=device) < share).to(dtype)
    (whole, kept), (narrow, skipped) = mlp(280), mlp(width)
    expected, narrow = torch.where(scales[:, None] > 0, kept, skipped), narrow if width else []
    listed = launch_listing(scales)
    given = listed if height > kept_rows.FEW_ROWS else None
    close(launch_swiglu(x, whole + narrow, scales, given), expected, dtype)
    close(kept_rows.gathered_swiglu(x, whole, narrow, listed), expected, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(("height", "share"), [(5, 0), (5, 1), (40, 0.6)])
def test_the_parts_of_a_few_rows_sums_add_up(device, dtype, narrow, height, share):
    from megaplug.kernels.kept_rows_triton import launch_swiglu

    shapes = [shape for n in (384, 128)[: 1 + narrow] for shape in ((n, 72), (n, 72), (72, n))]
    weights = [(torch.randn(shape, device=device) / 12).to(dtype) for shape in shapes]
    x = torch.randn(height, 72, device=device).to(dtype)
    scales = (torch.rand(height, device=device) < share).to(dtype)
    expected = launch_swiglu(x, weights, scales, None)
    parts = launch_swiglu(x, weights, scales, None, kept_rows.PARTS)
    close(parts.view(kept_rows.PARTS, height, 72).sum(0), expected, dtype)
    close(kept_rows.kept_swiglu(x, weights[:3], weights[3:], scales, None), expected, dtype)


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
