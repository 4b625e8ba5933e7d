"""One gate at work: the two hooks on its branch."""

from typing import Any

import torch
from torch import Tensor, nn

NORM_EPS = 1e-6


class Site:
    """It does not know its layer, and a moving budget reaches it as a tensor. So compiled blocks
    share their code, and never compile it anew."""

    def __init__(self) -> None:
        # A pass's weight, bias, threshold and forced tokens. They outlive the pass, because
        # recomputation runs the hooks again.
        self.given: tuple[Tensor, Tensor, Tensor | float, Tensor] | None = None
        self.logit: Tensor | None = None

    def read_residual(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if self.given is None:
            return
        weight, bias, *_rest = self.given
        with torch.autocast(args[0].device.type, enabled=False):
            normed = nn.functional.rms_norm(args[0].detach().float(), weight.shape, eps=NORM_EPS)
            self.logit = normed @ weight + bias

    def scale_output(self, _: nn.Module, args: Any, output: Any) -> Any:
        if self.given is None or self.logit is None:
            return output
        gate = self.logit.sigmoid()
        # Straight-through: a skipped token's scale is 0, but its gate still gets the gradient.
        scale = gate - gate.detach() * ~kept(self.logit, *self.given[2:])
        update = output[0] if isinstance(output, tuple) else output
        update = update * scale.to(update.dtype).view(*update.shape[:-1], 1)
        return (update, *output[1:]) if isinstance(output, tuple) else update

    def __getstate__(self) -> dict[str, Any]:
        return {"given": None, "logit": None}  # a live graph cannot be copied


def kept(logits: Tensor, threshold: Tensor | float, forced: Tensor) -> Tensor:
    return (logits >= threshold) | forced
