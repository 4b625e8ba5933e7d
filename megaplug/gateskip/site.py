"""One gate at work: the two hooks on its branch."""

from typing import Any

import torch
from torch import Tensor, nn

from megaplug.gateskip.choices import Choice, OnDevice, OneToken, OnHost
from megaplug.kernels.kept_rows import NORM_EPS


class Site:
    """It does not know its layer, and a moving budget reaches it as a tensor. So compiled blocks
    share their code, and never compile it anew."""

    def __init__(self) -> None:
        # A pass's weight, bias, threshold and forced tokens. They outlive the pass, because
        # recomputation runs the hooks again.
        self.given: tuple[Any, ...] | None = None
        self.logit: Tensor | None = None
        # In a pass that really skips: how to choose the tokens, and those chosen.
        self.way: type[Choice] | None = None
        self.choice: Any = None
        self.mlp_returns: int | None = None  # how many values besides its output, once it has run

    def read_residual(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if self.given is None:
            return
        if self.way is not None:
            masks = self.way is OneToken and torch.compiler.is_compiling()
            self.choice = (OnHost if masks else self.way)(args[0], *self.given)
            return
        weight, bias, *_rest = self.given
        with torch.autocast(args[0].device.type, enabled=False):
            normed = nn.functional.rms_norm(args[0].detach().float(), weight.shape, eps=NORM_EPS)
            self.logit = normed @ weight + bias

    def scale_output(self, _: nn.Module, args: Any, output: Any) -> Any:
        if self.given is None:
            return output
        update = output[0] if isinstance(output, tuple) else output
        if self.way is not None:
            update = self.choice.scaled(update)
        elif self.logit is not None:
            gate = self.logit.sigmoid()
            # Straight-through: a skipped token's scale is 0, but its gate still gets the gradient.
            scale = gate - gate.detach() * ~kept(self.logit, *self.given[2:])
            update = update * scale.to(update.dtype).view(*update.shape[:-1], 1)
        return (update, *output[1:]) if isinstance(output, tuple) else update

    def kept_tokens(self) -> Any:
        if self.way is OnDevice:
            return self.choice.scales
        return False if self.choice.empty else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(Site())  # a live graph cannot be copied


def kept(logits: Tensor, threshold: Tensor | float, forced: Tensor) -> Tensor:
    return (logits >= threshold) | forced
