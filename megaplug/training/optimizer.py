"""AdamW, its learning-rate schedule, and gradient clipping over shards."""

import math
from typing import Any

import torch
from torch import nn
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
def clip_gradients(model: nn.Module, max_norm: float | None) -> float:
    """Scales the sharded gradients down to `max_norm`, and returns the norm that they had.

    The norm is summed in float64. In fp32 it depends on the number of shards, by enough to tip a
    token over the gates' threshold within a few steps.
    """
    shards = [p.grad.to_local() for p in model.parameters() if isinstance(p.grad, DTensor)]
    norms = torch.stack([torch.linalg.vector_norm(g, dtype=torch.float64) for g in shards])
    norm = float(ranks.summed(norms.square().sum()).sqrt())
    if max_norm is not None and norm > max_norm:
        torch._foreach_mul_(shards, max_norm / norm)
    return norm
