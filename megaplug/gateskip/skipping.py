"""Keeps skipped tokens away from a branch's weights.

For the length of one pass, the skippable parts of each branch get a stand-in for their `forward`.
It computes the tokens that the branch's site has kept, and gives zeros for the rest. A part that is
not known here runs as it is. Its result is still multiplied by 0, so that only time is lost.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

from megaplug.gateskip.choices import Choice, OnDevice, OneToken, OnHost
from megaplug.gateskip.site import Site
from megaplug.kernels.kept_rows import kept_linear
from megaplug.kernels.support import serves
from megaplug.models import expert_backend
from megaplug.models.backends import KEPT_TOKENS
from megaplug.models.k2_horizon.experts import SparseFeedForward
from megaplug.models.structure import Branch

# A module, the name of one of its attributes, and what stands in for that.
StandIn = tuple[nn.Module, str, Callable[..., Any]]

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
# On many rows cuBLAS is faster than our kernel, but the host must wait to tell it how many.
WORTH_WAITING_TOKENS = 4096


def way_to_skip(tokens: Tensor, dtype: torch.dtype) -> type[Choice] | None:
    """How a pass over (batch, seq) `tokens` should skip, or None if masks are faster."""
    if tokens.device.type == "cpu":
        return OneToken if tokens.shape == (1, 1) else OnHost
    if not tokens.is_cuda:
        return None
    may_wait = tokens.shape[1] > 1 and not torch.cuda.is_current_stream_capturing()
    fits = dtype == torch.bfloat16 and not torch.is_autocast_enabled("cuda")
    if fits and serves(tokens.device) and not (may_wait and tokens.numel() >= WORTH_WAITING_TOKENS):
        return OnDevice
    return OnHost if may_wait else None


class Skipper:
    def __init__(self, sites: Sequence[Site], branches: Sequence[Branch]) -> None:
        self._pairs = list(zip(sites, branches, strict=True))
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

    def begin(self, way: type[Choice]) -> None:
        """The parts are looked up in each pass, since an adapter may have replaced them."""
        find = _on_device if way is OnDevice else _on_host
        for site, branch in self._pairs:
            site.way = way
            for module, name, stand_in in find(site, branch):
                own = vars(module)
                self._replaced.append((own, name, own.get(name, _ABSENT)))
                own[name] = stand_in

    def end(self, *_: Any) -> None:
        while self._replaced:
            own, name, before = self._replaced.pop()
            if before is _ABSENT:
                del own[name]
            else:
                own[name] = before


def _method(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """`functools.partial` as a bound method. The compiler tells any other kind of `forward` by its
    identity, and would compile each block anew in each pass."""
    return MethodType(_call, (function, first))


def _call(bound: tuple[Any, Any], *args: Any, **kwargs: Any) -> Any:
    return bound[0](*bound[1], *args, **kwargs)


def _on_host(site: Site, branch: Branch) -> Iterator[StandIn]:
    body: Any = branch.body
    if not branch.attends:
        yield body, "forward", _method(_gathered, site, body.forward, None)
        return
    yield body, KEPT_TOKENS, site.kept_tokens
    fused, layout = _FUSED.get(type(body).__name__, (None, None))
    for name, layer in body._modules.items():
        if name in _OWN_LAYERS and (width := _outputs(layer)):
            yield layer, "forward", _method(_gathered, site, layer.forward, width)
        elif name == fused and layout and _is_plain(layer):
            yield layer, "forward", _method(_queries_gathered, site, layer, *layout(body))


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
        update = update.flatten(0, -2)
        update = choice.scattered(update[:0] if choice.empty else update).view(*x.shape[:-1], -1)
        output = (update, *others) if isinstance(output, tuple) else update
    if not width and site.mlp_returns is None:
        site.mlp_returns = len(output) - 1 if isinstance(output, tuple) else 0
    return output


def _queries_gathered(site: Any, layer: Any, groups: int, queries: int, x: Tensor) -> Any:
    if (rows := site.choice.rows) is None:
        return type(layer).forward(layer, x)
    weight, tokens = _matrix(layer).unflatten(0, (groups, -1)), x.flatten(0, -2)
    own = (tokens[rows] @ weight[:, :queries].mT).transpose(0, 1)
    shared = (tokens @ weight[:, queries:].mT).transpose(0, 1)
    own = site.choice.scattered(own.flatten(1)).unflatten(1, (groups, queries))
    whole = torch.cat([own, shared], -1).view(*x.shape[:-1], -1)
    return whole if layer.bias is None else whole.add_(layer.bias)


def _on_device(site: Site, branch: Branch) -> Iterator[StandIn]:
    if not branch.attends:
        yield from _mlp_on_device(site, branch.body)
        return
    yield branch.body, KEPT_TOKENS, site.kept_tokens
    for name, layer in branch.body.named_children():
        if name in _OWN_LAYERS and _is_plain(layer):
            yield layer, "forward", _method(_linear, site, layer)
        elif _is_plain(layer):
            yield layer, "forward", _method(_unskipped, layer)


def _mlp_on_device(site: Site, mlp: Any) -> Iterator[StandIn]:
    if _is_llamas(mlp):
        yield mlp, "forward", _method(_swiglu, site, mlp)
        return
    experts: Any = getattr(mlp, "experts", None)
    if isinstance(mlp, SparseFeedForward):
        yield mlp.gate, "forward", _method(_router, site, mlp.gate.forward)
        yield mlp, "forward", _method(_cleared, site, mlp.forward)
    elif expert_backend.runs(experts):
        yield experts, "forward", _method(_experts, site, experts)
    for name, part in mlp.named_children():
        if _is_plain(part):
            yield part, "forward", _method(_linear, site, part)
        elif name.startswith("shared_"):
            yield from _mlp_on_device(site, part)


def _linear(site: Any, layer: Any, x: Tensor) -> Any:
    choice = site.choice
    if x.shape[:-1].numel() != len(choice.scales) or x.dtype != layer.weight.dtype:
        return type(layer).forward(layer, x)
    return kept_linear(x, _matrix(layer), layer.bias, choice.scales, choice.listed)


def _unskipped(layer: Any, x: Tensor) -> Any:
    """For one token's keys or values, our kernel takes half of cuBLAS's time."""
    if x.numel() > x.shape[-1] or x.dtype != layer.weight.dtype:
        return type(layer).forward(layer, x)
    return kept_linear(x, _matrix(layer), layer.bias, None, None)


def _swiglu(site: Any, mlp: Any, x: Tensor) -> Any:
    choice, up = site.choice, mlp.up_proj
    inner = kept_linear(x, up.weight, up.bias, choice.scales, choice.listed, mlp.gate_proj.weight)
    return _linear(site, mlp.down_proj, inner)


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


def _is_plain(layer: Any) -> bool:
    """Whether the layer is its matrix and its bias, and nothing that an adapter or FP8 adds."""
    return (
        type(layer) in (nn.Linear, Conv1D)
        and "forward" not in vars(layer)
        and type(layer.weight) is nn.Parameter
    )


def _is_llamas(mlp: Any) -> bool:
    """Told by the code, which transformers copies from model to model. A clamp would change it."""
    own, known = getattr(type(mlp).forward, "__code__", None), LlamaMLP.forward.__code__
    if own is None or (own.co_code, own.co_names) != (known.co_code, known.co_names):
        return False
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    return (
        "forward" not in vars(mlp)
        and isinstance(mlp.act_fn, nn.SiLU | SiLUActivation)
        and all(type(layer) is nn.Linear and _is_plain(layer) for layer in layers)
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
        and mlp.gate_proj.bias is None
    )


def _matrix(layer: Any) -> Tensor:
    matrix: Tensor = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return matrix


def _outputs(layer: Any) -> int | None:
    return layer.nf if isinstance(layer, Conv1D) else getattr(layer, "out_features", None)
