import pytest
import torch


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Where a Triton kernel runs."""
    pytest.importorskip("triton")
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("Triton either compiles or interprets in one process")
    return "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture(params=["full", "half"])
def dtype(request, device):
    """The interpreter gets bf16 arithmetic wrong, so fp16 stands in for it there."""
    half = torch.bfloat16 if device == "cuda" else torch.float16
    return torch.float32 if request.param == "full" else half
