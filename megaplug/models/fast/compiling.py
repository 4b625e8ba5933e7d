"""Compiles one block's forward. Blocks of the same kind share the code, so it is compiled once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config

# Just under 1, the compiler recomputes norms and activations, but no matmul.
LEAN_BUDGET = 0.99
# A norm then loads all that it reads at once. In loops it waits for memory anew for each of a
# gate's tensors. (PyTorch's comment on this option has 2 and 3 the wrong way round.)
_WHOLE_ROWS: dict[str, Any] = {"triton.multi_kernel": 3}
# By default a sharded block's attributes go unchecked, and so does the lack of a hook. A block
# would then run another's code.
_ALL_GUARDS: dict[str, Any] = {"skip_fsdp_guards": False, "skip_nnmodule_hook_guards": False}
# transformers sets and resets a context variable in a block, which recomputation need not repeat.
_RECOMPUTING = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}


def compile_forward(
    forward: Callable[..., Any],
    lean: bool = False,
    fallback_to_eager: bool = False,
    inference: bool = False,
    gathers: bool = False,
) -> Callable[..., Any]:
    """Compiles `forward` and the hooks on its block's parts. Hooks on the block itself stay out.

    A `lean` block saves less for its backward pass. With `fallback_to_eager`, a block that the
    compiler fails on runs as it is, with a warning. One that `gathers` may have tensors whose sizes
    depend on its data.
    """
    fast = torch.compile(forward, options=_WHOLE_ROWS if inference else None)
    budget = LEAN_BUDGET if lean else 1.0
    tracing = {"suppress_errors": fallback_to_eager, "capture_dynamic_output_shape_ops": gathers}

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._dynamo.config.patch(_ALL_GUARDS | _RECOMPUTING | tracing),
            torch._functorch.config.patch(activation_memory_budget=budget),
        ):
            return fast(*args, **kwargs)

    return run
