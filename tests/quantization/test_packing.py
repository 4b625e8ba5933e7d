"""The gguf package reads every type, and llama.cpp writes every type, so they are the oracles."""

import ctypes

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaplug.quantization.grids import GRIDS
from megaplug.quantization.packing import pack, quantize
from megaplug.quantization.search import search_scales
from megaplug.quantization.unpacking import dequantize

pytestmark = pytest.mark.parametrize("name", GRIDS)


def read(packed, name):
    return torch.from_numpy(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[name]))


def weights(seed=0, shape=(16, 512)):
    """With heavy tails, as trained weights have."""
    return torch.from_numpy(np.random.default_rng(seed).standard_t(6, shape)).float()


@given(seed=st.integers(0, 2**31), size=st.sampled_from([1e-6, 0.02, 30.0]))
def test_the_bytes_hold_exactly_the_weights_that_scales_and_codes_give(name, seed, size):
    grid, weight = GRIDS[name], size * weights(seed, (2, 3, 512))
    scales = search_scales(weight, grid)
    scales = scales.stretched(0.5 + torch.rand(scales.d.shape))
    random = torch.Generator().manual_seed(seed)
    codes = torch.randint(len(grid.levels), grid.grouped(weight).shape, generator=random)
    levels = torch.tensor(grid.levels).float()[codes]
    assert torch.equal(read(pack(grid, scales, levels), name), scales.weights(levels).flatten(-3))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some random scales are not finite
def test_any_bytes_are_read_as_gguf_reads_them(name, device):
    shape = gguf.quant_shape_to_byte_shape((2, 30, 512), gguf.GGMLQuantizationType[name])
    data = torch.randint(256, shape, dtype=torch.uint8)
    ours = dequantize(data.to(device), GRIDS[name]).cpu()
    torch.testing.assert_close(ours, read(data, name), atol=0, rtol=0, equal_nan=True)
    assert ours.isfinite().float().mean() > 0.8


def test_every_number_goes_to_its_nearest_level(name):
    numbers, levels = torch.linspace(-140, 140, 9001), torch.tensor(GRIDS[name].levels)
    distances = (numbers[:, None] - levels).abs().amin(1)
    torch.testing.assert_close((GRIDS[name].nearest(numbers) - numbers).abs(), distances)


def test_zeros_constants_and_lone_weights_survive(name):
    weight = torch.zeros(5, 256)
    weight[1], weight[2], weight[3, 7], weight[4, 200] = 0.3, -0.3, 2.0, -2.0
    torch.testing.assert_close(read(quantize(weight, GRIDS[name]), name), weight, atol=0.03, rtol=0)


@pytest.mark.llama
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "by importance"])
def test_the_error_is_about_llama_cpps_or_less(name, weighted):
    from llama_cpp._ggml import libggml

    weight = weights()
    importance = weights(1, (512,)).exp().clamp(max=50) if weighted else None
    ours = quantize(weight, GRIDS[name], importance)
    theirs, pointer, count = torch.empty_like(ours), ctypes.c_void_p, ctypes.c_int64
    kinds = ctypes.c_size_t, ctypes.c_int, pointer, pointer, count, count, count, pointer
    ctypes.CFUNCTYPE(*kinds)(("ggml_quantize_chunk", libggml))(
        *(gguf.GGMLQuantizationType[name], weight.data_ptr(), theirs.data_ptr(), 0, *weight.shape),
        importance.data_ptr() if weighted else None,
    )
    errors = [(read(packed, name) - weight).square() for packed in (ours, theirs)]
    errors = [float((error * (importance if weighted else 1)).sum()) for error in errors]
    assert errors[0] < 1.03 * errors[1]
