"""The resolvers by which an experiment sizes itself."""

import math
from collections.abc import Mapping
from typing import Any

from megaplug.config.gateskip import WARMUP_SHARE, GateSkipConfig


def machine_size() -> str:
    """Returns `cpu` or `gpu`. The number of ranks plays no part, to change no loss."""
    import torch

    return "gpu" if torch.cuda.is_available() else "cpu"


def by_machine(choices: Mapping[str, Any]) -> Any:
    """`${by_machine:{cpu: 2, gpu: 8}}`"""
    return choices[machine_size()]


def if_true(condition: object, then: Any, otherwise: Any) -> Any:
    """`${if_true:${lora.enabled},1e-3,1e-4}`"""
    return then if condition is True else otherwise


def share_of(share: float, steps: object) -> int:
    """`${share_of:0.4,${train.steps}}`, rounded down to whole steps."""
    # A wrong number of steps is reported under its own key, when the dataclasses are built.
    return int(share * steps) if isinstance(steps, int | float) and 0 < steps < math.inf else 0


def budget_warmup(steps: object, gated: object) -> int:
    """The default of `gateskip.budget_warmup_steps`, shortened for a run that would end first."""
    default = GateSkipConfig.budget_warmup_steps
    too_short = isinstance(steps, int | float) and steps < default
    return share_of(WARMUP_SHARE, steps) if gated and too_short else default
