"""Patched forwards whose kernels read the gates on the GPU, so that a CUDA graph can hold them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from megaplug.gateskip.hooks import GateHook
from megaplug.gateskip.inference.choices import OnDevice, OnDeviceWaiting
from megaplug.gateskip.inference.patches import SKIPPABLE_LAYERS, Patch
from megaplug.kernels.kept_rows import (
    counted_linear,
    counting_linears,
    gathered_swiglu,
    kept_linear,
    kept_swiglu,
)
from megaplug.models.experts import backend
from megaplug.models.fast.backends import KEPT_TOKENS
from megaplug.models.fast.linears import (
    bound_method,
    is_plain_linear,
    is_swiglu,
    matrix_of,
    one_token_linear,
)
from megaplug.models.k2_horizon.experts import SparseFeedForward
from megaplug.models.structure import Branch

MOST_ATTENTION_ROWS = 16


def patched_forwards(hook: GateHook, branch: Branch) -> Iterator[Patch]:
    if not branch.attends:
        yield from _mlp_on_device(hook, branch.body, ends_branch=branch.last is branch.body)
        return
    yield branch.body, KEPT_TOKENS, hook.kept_tokens
    plain = {name: layer for name, layer in branch.body.named_children() if is_plain_linear(layer)}
    shared = {name: plain[name] for name in ("k_proj", "v_proj") if name in plain}
    waits = hook.strategy is OnDeviceWaiting and "q_proj" in plain and len(shared) > 0
    for name, layer in plain.items():
        if waits and name == "q_proj":
            yield layer, "forward", bound_method(_queries_last, hook, layer, shared)
        elif waits and name in shared:
            yield layer, "forward", bound_method(_precomputed, hook, layer, name)
        elif name in SKIPPABLE_LAYERS:
            yield layer, "forward", bound_method(_attentions_linear, hook, layer)
        else:
            yield layer, "forward", bound_method(one_token_linear, layer)


def _queries_last(hook: Any, layer: Any, shared: dict[str, Any], x: Tensor) -> Any:
    """The keys and values keep the device busy while the host learns how many tokens are kept."""
    choice = hook.choice
    if _fits(choice, layer, x):
        weights = [matrix_of(other) for other in shared.values()]
        biases = [other.bias for other in shared.values()]
        choice.count, outputs = counting_linears(x, weights, biases, choice.listed)
        choice.precomputed = {"input": x, **dict(zip(shared, outputs, strict=True))}
    return _linear(hook, layer, x)


def _precomputed(hook: Any, layer: Any, name: str, x: Tensor) -> Any:
    precomputed = hook.choice.precomputed
    if name in precomputed and precomputed["input"] is x:
        output = precomputed.pop(name)
        if len(precomputed) == 1:
            precomputed.clear()  # a gate hook outlives the pass
        return output
    return type(layer).forward(layer, x)


def _mlp_on_device(hook: GateHook, mlp: Any, ends_branch: bool = False) -> Iterator[Patch]:
    if is_swiglu(mlp):
        yield mlp, "forward", bound_method(_swiglu, hook, mlp, ends_branch)
        return
    experts: Any = getattr(mlp, "experts", None)
    if isinstance(mlp, SparseFeedForward):
        yield mlp.gate, "forward", bound_method(_router, hook, mlp.gate.forward)
        yield mlp, "forward", bound_method(_cleared, hook, mlp.forward)
    elif backend.runs(experts) and _are_plain(experts):
        yield experts, "forward", bound_method(_experts, hook, experts)
    for name, part in mlp.named_children():
        if is_plain_linear(part):
            yield part, "forward", bound_method(_linear, hook, part)
        elif name.startswith("shared_"):
            yield from _mlp_on_device(hook, part)


def _linear(hook: Any, layer: Any, x: Tensor) -> Any:
    choice = hook.choice
    if not _fits(choice, layer, x):
        return type(layer).forward(layer, x)
    operands = x, matrix_of(layer), layer.bias, choice.scales, choice.listed
    if hook.strategy is OnDeviceWaiting and choice.count is not None:
        return counted_linear(*operands, choice.count)
    return kept_linear(*operands)


def _attentions_linear(hook: Any, layer: Any, x: Tensor) -> Any:
    """Gates keep attention for most tokens, and for many tokens cuBLAS is faster than our
    kernel."""
    if hook.strategy is OnDevice and len(hook.choice.scales) > MOST_ATTENTION_ROWS:
        return type(layer).forward(layer, x)
    return _linear(hook, layer, x)


def _fits(choice: OnDevice, layer: Any, x: Tensor) -> bool:
    return bool(x.shape[:-1].numel() == len(choice.scales) and x.dtype == layer.weight.dtype)


def _swiglu(hook: Any, mlp: Any, ends_branch: bool, x: Tensor) -> Any:
    """If its output is the branch's, the same kernels give the skipped tokens the stand-in's."""
    choice = hook.choice
    weights = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight
    choice.has_stood_in = ends_branch and choice.stand_in is not None
    narrow = choice.stand_in.mlp if choice.has_stood_in else None
    if hook.strategy is OnDeviceWaiting:
        return gathered_swiglu(x, weights, narrow, choice.listed)
    return kept_swiglu(x, weights, narrow, choice.scales, choice.listed)


# A skipped token goes to the expert after the last. Its rows then lie past the end of every group,
# where a grouped matmul reads and writes nothing, so they hold whatever the memory held.
def _unrouted(hook: Any, chosen: Tensor, experts: int) -> Tensor:
    return chosen.masked_fill(hook.choice.scales[:, None] == 0, experts)


def _cleared(hook: Any, forward: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    return forward(x, *args).masked_fill(hook.choice.scales.view(*x.shape[:-1], 1) == 0, 0)


def _router(hook: GateHook, forward: Callable[..., Any], tokens: Tensor) -> Any:
    logits, weights, chosen = forward(tokens)
    return logits, weights, _unrouted(hook, chosen, logits.shape[1])


def _experts(
    hook: GateHook, experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    forward = functools.partial(backend.run_experts, experts)
    return _cleared(hook, forward, tokens, _unrouted(hook, chosen, len(experts.down_proj)), weights)


def _are_plain(experts: Any) -> bool:
    weight = experts.down_proj
    wide = type(weight) is nn.Parameter and weight.is_floating_point() and weight.element_size() > 1
    return wide and "forward" not in vars(experts)
