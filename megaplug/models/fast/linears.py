"""Finds the linear layers and MLPs that our kernels can replace, and does so for a single token."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megaplug.base.causal_lm import CausalLM
from megaplug.kernels.kept_rows import kept_linear
from megaplug.kernels.support import is_supported
from megaplug.models.experts.fused import is_silu
from megaplug.models.modes import overriding
from megaplug.models.structure import find_blocks

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def kernels_supported(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        dtype == torch.bfloat16 and is_supported(device) and not torch.is_autocast_enabled("cuda")
    )


@contextmanager
def using_one_token_kernels(model: CausalLM) -> Iterator[None]:
    """Runs the blocks' linear layers on our kernel, which for one row is faster than cuBLAS."""
    found = [
        (module, _one_token_swiglu if is_swiglu(module) else one_token_linear)
        for module in find_blocks(model)[1].modules()
        if is_plain_linear(module) or is_swiglu(module)
    ]
    with ExitStack() as stack:
        for module, forward in found:
            stack.enter_context(overriding(module, "forward", bound_method(forward, module)))
        yield


def one_token_linear(layer: Any, x: Tensor) -> Any:
    if x.numel() != x.shape[-1] or x.dtype != layer.weight.dtype:
        return type(layer).forward(layer, x)
    return kept_linear(x, matrix_of(layer), layer.bias, None, None)


def _one_token_swiglu(mlp: Any, x: Tensor) -> Any:
    if x.numel() != x.shape[-1]:
        return type(mlp).forward(mlp, x)
    return mlp.down_proj(kept_linear(x, mlp.up_proj.weight, None, None, None, mlp.gate_proj.weight))


def bound_method(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """`functools.partial` as a bound method. The compiler tells any other kind of `forward` by its
    identity, and would compile each block anew."""
    return MethodType(_call, (function, first))


def _call(bound: tuple[Any, Any], *args: Any, **kwargs: Any) -> Any:
    return bound[0](*bound[1], *args, **kwargs)


def is_plain_linear(layer: Any) -> bool:
    """Whether the layer is its matrix and its bias, and nothing that an adapter or FP8 adds."""
    return (
        type(layer) in (nn.Linear, Conv1D)
        and "forward" not in vars(layer)
        and type(layer.weight) is nn.Parameter
    )


def is_swiglu(mlp: Any) -> bool:
    """Whether the module is `down_proj(silu(gate_proj(x)) * up_proj(x))` and nothing more."""
    layers: list[Any] = [getattr(mlp, name, None) for name in _PROJECTIONS]
    return (
        all(type(layer) is nn.Linear and layer.bias is None for layer in layers)
        and all(map(is_plain_linear, layers))
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
        and is_silu(getattr(mlp, "act_fn", None))
        and "forward" not in vars(mlp)
        and _computes_swiglu(type(mlp).forward)
    )


class _TrialMLP(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise LookupError(name)  # getattr with a default would swallow an AttributeError


@functools.cache
def _computes_swiglu(forward: Callable[..., Any]) -> bool:
    """Tries a class's `forward` on random numbers, from tiny to huge so that any clamp shows.

    Its `self` has the three layers and the activation only. A `forward` that reads anything else,
    such as a multiplier or `training`, fails, so one trial answers for every instance.
    """
    on_cpu: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), **on_cpu)
    layers = {name: functools.partial(F.linear, weight=draw(8, 8)) for name in _PROJECTIONS}
    mlp = _TrialMLP(act_fn=F.silu, **layers)
    x = draw(1, 16, 8) * torch.logspace(-4, 11, 16, **on_cpu)[:, None]
    expected = mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
    try:
        takes_x_alone = len(inspect.signature(forward).parameters) == 2
        return takes_x_alone and torch.equal(forward(mlp, x), expected)
    except Exception:  # whatever it raises, it is an MLP of another kind
        return False


def matrix_of(layer: Any) -> Tensor:
    """The layer's weight as (outputs, inputs), which GPT-2's Conv1D stores transposed."""
    matrix: Tensor = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return matrix
