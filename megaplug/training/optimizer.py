"""AdamW, its learning-rate schedule, and gradient clipping over shards."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megaplug import ranks
from megaplug.config import OptimConfig
from megaplug.gateskip.gates import gates_of


def build_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.AdamW:
    """Matrices decay; norms, biases and gates do not. The gates have their own learning rate."""
    gates = gates_of(model)
    of_gates = [] if gates is None else list(gates.parameters())
    gate_ids = set(map(id, of_gates))
    backbone = [p for p in model.parameters() if p.requires_grad and id(p) not in gate_ids]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in backbone if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in backbone if p.ndim <= 1]},
        {"params": of_gates, "lr": config.gate_lr},
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=config.lr,
        betas=(config.beta1, config.beta2),
        weight_decay=0.0,
        fused=True,
    )


def lr_share(config: OptimConfig, step: int, steps: int) -> float:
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
def gradient_norm(model: nn.Module) -> Tensor:
    """The norm of the sharded gradients, over all ranks.

    It is summed in float64. In fp32 it depends on the number of shards, by enough to tip a token
    over the gates' threshold within a few steps.
    """
    shards = [p.grad.to_local() for p in model.parameters() if isinstance(p.grad, DTensor)]
    norms = torch.stack(torch._foreach_norm(shards, dtype=torch.float64))
    return ranks.summed(norms.square().sum()).sqrt()


def update(optimizer: Any, norm: Tensor, max_norm: float | None, skip: Tensor) -> None:
    """Clips the gradients, steps unless `skip`, and drops them, all decided on the device.

    The fused AdamW takes both as it does from a gradient scaler, so clipping is no pass of its own.
    """
    optimizer.grad_scale = None if max_norm is None else (norm / max_norm).clamp(min=1).float()
    optimizer.found_inf = skip.float()
    optimizer.step()
    optimizer.zero_grad()
