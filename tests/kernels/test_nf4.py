import pytest
import torch

from megaplug.kernels.nf4 import levels_on

bnb = pytest.importorskip("bitsandbytes.functional")


@pytest.mark.parametrize("rank", [0, 4, 40])
def test_the_kernel_gives_bitsandbytes_weight_plus_the_adapters_product(device, dtype, rank):
    from megaplug.kernels.nf4_triton import launch

    codes, state = bnb.quantize_4bit(torch.randn(150, 192), blocksize=64, quant_type="nf4")
    down, up = torch.randn(rank, 192).to(dtype), torch.randn(150, rank).to(dtype)
    adapter = (down.to(device), up.to(device), 0.25) if rank else None
    packed = codes.view(150, -1).to(device), state.absmax.view(150, -1).to(device)

    weight = launch(*packed, levels_on(torch.device(device)), adapter, dtype)

    expected = bnb.dequantize_4bit(codes, state).double() + 0.25 * up.double() @ down.double()
    torch.testing.assert_close(weight.cpu(), expected.to(dtype))
