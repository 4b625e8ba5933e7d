"""One AdamW update of one tensor. Its reference is PyTorch's fused AdamW, which is also the CPU
path. That one writes the clipped gradient back, and moves its bytes more slowly."""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def adamw_kernel(
    weight_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    square_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    size: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(factors_ptr) != 0:
        return
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    gradient = tl.load(gradient_ptr + places, mask=inside).to(tl.float32) / tl.load(factors_ptr + 1)
    mean, square = (
        tl.load(mean_ptr + places, mask=inside),
        tl.load(square_ptr + places, mask=inside),
    )
    weight = tl.load(weight_ptr + places, mask=inside)
    mean += (gradient - mean) * mean_rate
    square += (gradient * gradient - square) * square_rate
    move = tl.load(factors_ptr + 2) * mean / (tl.sqrt_rn(square * tl.load(factors_ptr + 3)) + eps)
    weight = weight - tl.load(factors_ptr + 4) * weight - move
    tl.store(weight_ptr + places, weight, mask=inside)
    if copy_ptr is not None:
        tl.store(copy_ptr + places, weight, mask=inside)
    tl.store(mean_ptr + places, mean, mask=inside)
    tl.store(square_ptr + places, square, mask=inside)


def launch(
    tensors: list[Tensor], copy: Tensor | None, factors: Tensor, group: Mapping[str, Any]
) -> None:
    """Updates contiguous (weight, gradient, mean, square) by an optimizer's `group`.

    All are fp32, but for the gradient and a `copy` of the weight, which may be narrower.

    `factors` is (5,): whether to skip, the gradient's divisor, the learning rate over the mean's
    bias correction, 1 over the square's, and the learning rate times the weight decay.
    """
    size, (beta1, beta2) = tensors[0].numel(), group["betas"]
    rates = (1.0 - beta1, 1.0 - beta2, group["eps"])
    if size:
        adamw_kernel[(-(-size // BLOCK),)](
            *tensors, copy, factors, size, *rates, BLOCK, num_warps=8
        )
