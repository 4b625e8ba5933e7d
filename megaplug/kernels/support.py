"""Whether the Triton kernels can run on a tensor's device."""

import functools
import importlib.util
import logging

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype != torch.float64 and is_supported(tensor.device)


@torch.compiler.assume_constant_result
def is_supported_in_graph(device: torch.device) -> bool:
    """`is_supported`, which the compiler cannot trace, for code that may be compiled."""
    return is_supported(device)


@functools.cache
def is_supported(device: torch.device) -> bool:
    """Whether Triton can run on this device. For a GPU that it cannot, the reason is logged
    once."""
    if device.type != "cuda":
        return False
    if importlib.util.find_spec("triton") is None:
        reason = "Triton is not installed"
    elif torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        reason = "the Triton kernels need an NVIDIA GPU from Ampere on"
    else:
        return True
    log.info("Using the PyTorch reference kernels: %s.", reason)
    return False
