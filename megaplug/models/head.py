"""Runs a model up to its head, so that a fused kernel can take over from there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.errors import ConfigError, UnsupportedModelError

_ADVICE = "Set model.enable_chunk_loss=false to use the model's own logits."


def find_head(model: Any, path: str = "lm_head") -> nn.Linear:
    """The head at a module path. The default path also finds a head of another name."""
    modules = dict(model.named_modules())
    head = model.get_output_embeddings()
    named = modules.get(path, head if path == "lm_head" else None)
    if named is None or (head is not None and named is not head):
        actual = next((name for name, module in modules.items() if module is head), "unknown")
        raise ConfigError(
            f"model.chunkloss_plan.apply_module cannot be {path!r}. "
            f"Allowed: the path of the model's head, which is {actual}."
        )
    if not isinstance(named, nn.Linear) or named.bias is not None:
        raise UnsupportedModelError(
            f"The head of {type(model).__name__} is not a linear layer without bias. {_ADVICE}"
        )
    return named


def run_to_head(
    forward: Callable[..., Any], head: nn.Linear, inputs: dict[str, Any]
) -> tuple[Any, Tensor]:
    """The model's output, whose logits mean nothing, and the (batch, seq, hidden) head input.

    The head is handed no tokens, and a ramp of values stands in for its result. If the ramp comes
    out changed, the model scales or caps its logits, which the fused kernels would not do.
    """
    seen: dict[str, Tensor] = {}

    def withhold(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        seen["hidden"] = args[0]
        return (args[0][:, :0].detach(),)

    def substitute(_: nn.Module, args: Any, empty: Tensor) -> Tensor:
        seen["ramp"] = _ramp(empty)
        return seen["ramp"]

    with head.register_forward_pre_hook(withhold), head.register_forward_hook(substitute):
        output = forward(**inputs)

    ramp = seen.get("ramp")
    untouched = ramp is not None and (
        (output.logits is ramp and not _written_to(ramp))
        or torch.equal(output.logits.float(), _ramp(ramp).float())
    )
    if not untouched:
        raise UnsupportedModelError(
            f"This model changes its logits after the head, by a scale or a cap. {_ADVICE}"
        )
    return output, seen["hidden"]


def _ramp(logits: Tensor) -> Tensor:
    values = torch.linspace(-100, 100, logits.shape[-1], device=logits.device)
    return values.to(logits.dtype)[None, None]


def _written_to(tensor: Tensor) -> bool:
    """Whether an in-place operation may have run, told without waiting for the device."""
    return tensor.is_inference() or tensor._version > 0
