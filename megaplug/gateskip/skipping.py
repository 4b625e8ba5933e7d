"""Keeps skipped tokens away from a branch's weights.

For the length of one pass, the skippable parts of each branch get a stand-in for their `forward`.
It computes the tokens that the branch's site has kept, and gives zeros for the rest. A part that is
not known here runs as it is. Its result is still multiplied by 0, so that only time is lost.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megaplug.gateskip.choices import Choice, OnDevice, OnDeviceWaiting, OneToken, OnHost
from megaplug.gateskip.site import Site
from megaplug.kernels.kept_rows import gathered_swiglu, kept_linear
from megaplug.models import expert_backend
from megaplug.models.backends import KEPT_TOKENS
from megaplug.models.k2_horizon.experts import SparseFeedForward
from megaplug.models.linears import (
    is_llamas_mlp,
    is_plain,
    kernels_fit,
    matrix_of,
    method,
    one_linear,
)
from megaplug.models.norms import OneTokenNorm
from megaplug.models.structure import Branch

# A module, the name of one of its attributes, and what stands in for that.
StandIn = tuple[nn.Module, str, Any]

# Attention's layers that no other token depends on.
_OWN_LAYERS = frozenset(
    ("q_proj", "q_a_proj", "q_b_proj", "gate_proj", "o_proj", "out_proj", "c_proj", "dense")
)
# Layers that make keys and values too, by class: their name, and their groups of outputs and the
# queries at the start of each.
_FUSED: dict[str, tuple[str, Callable[[Any], tuple[int, int]]]] = {
    "GPT2Attention": ("c_attn", lambda body: (1, body.split_size)),
    "Phi3Attention": ("qkv_proj", lambda body: (1, body.o_proj.in_features)),
    "GPTNeoXAttention": (
        "query_key_value",
        lambda body: (body.config.num_attention_heads, body.head_size),
    ),
}
_ABSENT = object()
WORTH_WAITING_TOKENS = 4096


def way_to_skip(tokens: Tensor, dtype: torch.dtype) -> type[Choice] | None:
    """How a pass over (batch, seq) `tokens` should skip, or None if masks are faster."""
    if tokens.device.type == "cpu":
        return OneToken if tokens.shape == (1, 1) else OnHost
    if not tokens.is_cuda:
        return None
    may_wait = tokens.shape[1] > 1 and not torch.cuda.is_current_stream_capturing()
    if kernels_fit(tokens.device, dtype):
        return OnDeviceWaiting if may_wait and tokens.numel() >= WORTH_WAITING_TOKENS else OnDevice
    return OnHost if may_wait else None


class Skipper:
    def __init__(self, sites: Sequence[Site], branches: Sequence[Branch]) -> None:
        self._pairs = list(zip(sites, branches, strict=True))
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

    @property
    def active(self) -> bool:
        return bool(self._replaced)

    def begin(self, way: type[Choice], lasting: bool) -> None:
        """The parts are looked up in each pass, since an adapter may have replaced them."""
        find: Any = _on_device if issubclass(way, OnDevice) else _on_host
        if lasting and way is OneToken:
            find = _with_fewest_calls
        for site, branch in self._pairs:
            site.way = way
            for module, name, stand_in in find(site, branch):
                own = vars(module)
                self._replaced.append((own, name, own.get(name, _ABSENT)))
                own[name] = stand_in

    def end(self) -> None:
        while self._replaced:
            own, name, before = self._replaced.pop()
            if before is _ABSENT:
                del own[name]
            else:
                own[name] = before


def _on_host(site: Site, branch: Branch, bind: Any = method) -> Iterator[StandIn]:
    body: Any = branch.body
    if not branch.attends:
        yield body, "forward", bind(_gathered, site, body.forward, None)
        return
    yield body, KEPT_TOKENS, site.kept_tokens
    fused, layout = _FUSED.get(type(body).__name__, (None, None))
    for name, layer in body._modules.items():
        if name in _OWN_LAYERS and (width := _outputs(layer)):
            yield layer, "forward", bind(_gathered, site, layer.forward, width)
        elif name == fused and layout and is_plain(layer):
            yield layer, "forward", bind(_queries_gathered, site, layer, *layout(body))


def _gathered(
    site: Any, forward: Callable[..., Any], width: int | None, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A layer with `width` outputs, or a whole MLP, on the kept tokens as one sequence."""
    choice = site.choice
    if choice.rows is None or args or kwargs:
        output = forward(x, *args, **kwargs)
    elif choice.empty and (width or site.mlp_returns is not None):
        zeros = x.new_zeros(*x.shape[:-1], width or x.shape[-1])
        return zeros if width or not site.mlp_returns else (zeros, *[None] * site.mlp_returns)
    else:
        tokens = x.flatten(0, -2)
        output = forward(tokens[None, :1] if choice.empty else tokens[choice.rows][None])
        update, *others = output if isinstance(output, tuple) else [output]
        update = _scattered(update.flatten(0, -2)[: len(choice.rows)], choice.rows, x)
        output = (update, *others) if isinstance(output, tuple) else update
    if not width and site.mlp_returns is None:
        site.mlp_returns = len(output) - 1 if isinstance(output, tuple) else 0
    return output


def _with_fewest_calls(site: Site, branch: Branch) -> Iterator[StandIn]:
    """For a run of single tokens on a CPU, where calling a hook costs as much as the gate does."""
    assert site.given is not None
    norm, last = branch.norm, branch.last
    yield from _on_host(site, branch, functools.partial)
    if OneTokenNorm.fits(norm) and len(norm._forward_pre_hooks) == len(last._forward_hooks) == 1:
        site.choice = choice = OneToken(site.given.weight, *site.given[:4])
        yield norm, "_forward_pre_hooks", {}
        yield norm, "forward", functools.partial(_gate_and_norm, choice, OneTokenNorm(norm))
        yield last, "_forward_hooks", {}
        yield last, "forward", functools.partial(_before_scale, choice.scales, last.forward)


def _gate_and_norm(choice: OneToken, norm: OneTokenNorm, x: Tensor) -> Tensor:
    state = x.numpy()
    return norm.given(state, choice.choose(state))


def _before_scale(scale: Tensor, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return (output[0].mul(scale), *output[1:]) if type(output) is tuple else output.mul(scale)


def _queries_gathered(site: Any, layer: Any, groups: int, queries: int, x: Tensor) -> Any:
    if (rows := site.choice.rows) is None:
        return type(layer).forward(layer, x)
    weight, tokens = matrix_of(layer).unflatten(0, (groups, -1)), x.flatten(0, -2)
    own = (tokens[rows] @ weight[:, :queries].mT).transpose(0, 1)
    shared = (tokens @ weight[:, queries:].mT).transpose(0, 1)
    whole = torch.cat([_scattered(own, rows, tokens), shared], -1).view(*x.shape[:-1], -1)
    return whole if layer.bias is None else whole.add_(layer.bias)


def _scattered(values: Tensor, rows: Tensor, like: Tensor) -> Any:
    whole = values.new_zeros(like.shape[:-1].numel(), *values.shape[1:])
    return whole.index_copy_(0, rows, values).unflatten(0, like.shape[:-1])


def _on_device(site: Site, branch: Branch) -> Iterator[StandIn]:
    if not branch.attends:
        yield from _mlp_on_device(site, branch.body)
        return
    yield branch.body, KEPT_TOKENS, site.kept_tokens
    for name, layer in branch.body.named_children():
        if name in _OWN_LAYERS and is_plain(layer):
            yield layer, "forward", method(_linear, site, layer)
        elif is_plain(layer):
            yield layer, "forward", method(one_linear, layer)


def _mlp_on_device(site: Site, mlp: Any) -> Iterator[StandIn]:
    if is_llamas_mlp(mlp):
        yield mlp, "forward", method(_swiglu, site, mlp)
        return
    experts: Any = getattr(mlp, "experts", None)
    if isinstance(mlp, SparseFeedForward):
        yield mlp.gate, "forward", method(_router, site, mlp.gate.forward)
        yield mlp, "forward", method(_cleared, site, mlp.forward)
    elif expert_backend.runs(experts) and _are_plain(experts):
        yield experts, "forward", method(_experts, site, experts)
    for name, part in mlp.named_children():
        if is_plain(part):
            yield part, "forward", method(_linear, site, part)
        elif name.startswith("shared_"):
            yield from _mlp_on_device(site, part)


def _linear(site: Any, layer: Any, x: Tensor) -> Any:
    choice = site.choice
    if x.shape[:-1].numel() != len(choice.scales) or x.dtype != layer.weight.dtype:
        return type(layer).forward(layer, x)
    return kept_linear(x, matrix_of(layer), layer.bias, choice.scales, choice.listed)


def _swiglu(site: Any, mlp: Any, x: Tensor) -> Any:
    choice, up, gate = site.choice, mlp.up_proj.weight, mlp.gate_proj.weight
    if site.way is OnDeviceWaiting:
        return gathered_swiglu(x, gate, up, mlp.down_proj.weight, choice.listed)
    return _linear(
        site, mlp.down_proj, kept_linear(x, up, None, choice.scales, choice.listed, gate)
    )


# A skipped token goes to the expert after the last. Its rows then lie past the end of every group,
# where a grouped matmul reads and writes nothing, so they hold whatever the memory held.
def _unrouted(site: Any, chosen: Tensor, experts: int) -> Tensor:
    return chosen.masked_fill(site.choice.scales[:, None] == 0, experts)


def _cleared(site: Any, forward: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    return forward(x, *args).masked_fill(site.choice.scales.view(*x.shape[:-1], 1) == 0, 0)


def _router(site: Site, forward: Callable[..., Any], tokens: Tensor) -> Any:
    logits, weights, chosen = forward(tokens)
    return logits, weights, _unrouted(site, chosen, logits.shape[1])


def _experts(site: Site, experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    forward = functools.partial(expert_backend.run_experts, experts)
    return _cleared(site, forward, tokens, _unrouted(site, chosen, len(experts.down_proj)), weights)


def _are_plain(experts: Any) -> bool:
    weight = experts.down_proj
    wide = type(weight) is nn.Parameter and weight.is_floating_point() and weight.element_size() > 1
    return wide and "forward" not in vars(experts)


def _outputs(layer: Any) -> int | None:
    return layer.nf if isinstance(layer, Conv1D) else getattr(layer, "out_features", None)
