"""AdamW, its learning-rate schedule, and gradient clipping over shards."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.config import OptimConfig
from megaplug.kernels.support import is_supported

_MOMENTS = ("exp_avg", "exp_avg_sq")


def build_optimizer(handle: Handle, config: OptimConfig) -> torch.optim.AdamW:
    optimizer = torch.optim.AdamW(
        handle.parameter_groups_for(config),
        lr=config.lr,
        betas=(config.beta1, config.beta2),
        weight_decay=config.weight_decay,
        fused=True,
    )
    for group in optimizer.param_groups:
        group["peak_lr"] = group["lr"]
    return optimizer


def new_state(weight: Tensor) -> dict[str, Tensor]:
    """What the fused AdamW keeps for a weight, before its first step."""
    step = torch.zeros((), dtype=torch.float32, device=weight.device)
    return {"step": step, **{name: torch.zeros_like(weight) for name in _MOMENTS}}


def lr_multiplier(config: OptimConfig, step: int, steps: int) -> float:
    """The share of the peak learning rate for `step`, counted from 1, of `steps`."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    peak = max(1, config.warmup_steps)
    progress = (step - peak) / max(1, steps - peak)
    left = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
    }[config.schedule]
    return config.final_lr_share + (1 - config.final_lr_share) * left


@torch.no_grad()
def gradient_norm(optimizer: torch.optim.Optimizer) -> Tensor:
    """The norm of the sharded gradients, over all ranks.

    It is summed in float64. In fp32 it depends on the number of shards, by enough to tip a token
    over the gates' threshold within a few steps.
    """
    gradients = [weight.grad for weight in _weights(optimizer) if weight.grad is not None]
    norms: list[Tensor] = []
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):  # a kernel takes only one
        shards = [_local(gradient) for gradient in gradients if gradient.dtype == dtype]
        norms += torch._foreach_norm(shards, dtype=torch.float64)
    if not isinstance(gradients[0], DTensor):  # the model is whole, on one device
        return torch.stack(norms).square().sum().sqrt()
    mesh = gradients[0].device_mesh
    squares = torch.stack([norm.to(mesh.device_type) for norm in norms]).square().sum()
    replicas = mesh.size() // mesh.shape[-1]
    return (distributed.all_reduce_sum(squares) / replicas).sqrt()


@torch.no_grad()
def update(
    optimizer: Any,
    lr_multiplier: Tensor,
    norm: Tensor,
    max_norm: float | None,
    skip: Tensor,
    copies: Mapping[Tensor, Tensor] | None = None,
) -> None:
    """Clips the gradients, steps unless `skip`, and drops them, all decided on the device.

    A weight with an entry in `copies` is written there too, in that tensor's dtype.
    """
    divisor = torch.ones_like(norm) if max_norm is None else (norm / max_norm).clamp(min=1)
    if norm.is_cuda and not all(w.is_cuda for w in _weights(optimizer)):  # some are offloaded
        divisor, skip, lr_multiplier = divisor.cpu(), skip.cpu(), lr_multiplier.cpu()
    for group in optimizer.param_groups:
        lr = group["peak_lr"] * lr_multiplier
        group["lr"] = lr.float() if lr.is_cuda else lr  # the GPU's kernel reads fp32
    step = _step_with_kernel if is_supported(divisor.device) else _step_with_pytorch
    step(optimizer, divisor.float(), skip.float(), copies or {})
    optimizer.zero_grad()


def _weights(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _step_with_pytorch(
    optimizer: Any, divisor: Tensor, skip: Tensor, copies: Mapping[Tensor, Tensor]
) -> None:
    weights = [weight for weight in _weights(optimizer) if weight.grad is not None]
    for weight in weights:
        weight.grad = cast(Tensor, weight.grad).to(weight.dtype)
    optimizer.grad_scale, optimizer.found_inf = divisor, skip  # as a gradient scaler gives them
    optimizer.step()
    for weight in filter(copies.__contains__, weights):
        copies[weight].copy_(_local(weight))


def _step_with_kernel(
    optimizer: Any, divisor: Tensor, skip: Tensor, copies: Mapping[Tensor, Tensor]
) -> None:
    """Keeps the state that `optimizer.step` would."""
    from megaplug.kernels import adamw_triton

    for group in optimizer.param_groups:
        if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
            continue
        states = [optimizer.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(new_state(weight))
        counts = [state["step"] for state in states]
        steps = torch.stack(counts) + (1 - skip)
        torch._foreach_copy_(counts, steps.unbind())
        first, second = (1 - beta ** steps.double() for beta in group["betas"])
        lr, decay = group["lr"], group["lr"] * group["weight_decay"]
        columns = torch.broadcast_tensors(skip, divisor, lr / first, 1 / second, decay)
        for weight, state, factors in zip(
            weights, states, torch.stack(columns, 1).float(), strict=True
        ):
            tensors = (weight, weight.grad, *(state[name] for name in _MOMENTS))
            adamw_triton.launch([*map(_local, tensors)], copies.get(weight), factors, group)
