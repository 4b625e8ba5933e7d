"""Compiles one block's forward. Blocks of the same kind share the code, so it is compiled once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config

SETTINGS = {"budget": 0.99, "options": {}}


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Hooks on the block itself, such as FSDP's, stay outside. Those on its parts are compiled."""
    fast = torch.compile(forward, options=SETTINGS["options"])

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            # By default a sharded block's attributes go unchecked, and it would run another's code.
            torch._dynamo.config.patch(skip_fsdp_guards=False),
            # Just under 1: norms and activations are not saved, but every matmul's result is.
            torch._functorch.config.patch(activation_memory_budget=SETTINGS["budget"]),
        ):
            return fast(*args, **kwargs)

    return run
