"""Keeps skipped tokens away from a branch's weights.

For the length of one pass, the skippable parts of a branch get a patched `forward`, which computes
the tokens that the gate has kept and gives zeros for the rest. A part that is not known here runs
as it is. Its result is still thrown away, so that only time is lost.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from megaplug.gateskip.hooks import GateHook
from megaplug.gateskip.inference import on_device, on_host
from megaplug.gateskip.inference.choices import Choice, OnDevice, OnDeviceWaiting, OnHost
from megaplug.gateskip.inference.patches import Patch
from megaplug.models.fast.linears import kernels_supported
from megaplug.models.structure import Branch

_ABSENT = object()
MIN_WAITING_TOKENS = 4096


def choose_strategy(tokens: Tensor, dtype: torch.dtype) -> type[Choice] | None:
    """How a pass over (batch, seq) `tokens` should skip, or None if masks are faster."""
    if tokens.device.type == "cpu":
        return OnHost
    if not tokens.is_cuda:
        return None
    may_wait = tokens.shape[1] > 1 and not torch.cuda.is_current_stream_capturing()
    if kernels_supported(tokens.device, dtype):
        return OnDeviceWaiting if may_wait and tokens.numel() >= MIN_WAITING_TOKENS else OnDevice
    return OnHost if may_wait else None


class Skipper:
    def __init__(self, gate_hooks: Sequence[GateHook], branches: Sequence[Branch]) -> None:
        self._pairs = list(zip(gate_hooks, branches, strict=True))
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []
        self.active = False

    def begin(self, strategy: type[Choice]) -> None:
        """The host patches a branch only once a token skips it, so a kept one loses no time."""
        self.active = True
        for hook, branch in self._pairs:
            hook.strategy = strategy
            if issubclass(strategy, OnDevice):
                self._patch(on_device.patched_forwards(hook, branch))
            else:
                hook.patch = functools.partial(self._patch_on_host, hook, branch)

    def _patch_on_host(self, hook: GateHook, branch: Branch) -> None:
        hook.patch = None
        self._patch(on_host.patched_forwards(hook, branch))

    def _patch(self, patches: Iterable[Patch]) -> None:
        """A branch's parts are looked up anew in each pass, since adapters may replace them."""
        for module, name, replacement in patches:
            own = vars(module)
            self._replaced.append((own, name, own.get(name, _ABSENT)))
            own[name] = replacement

    def end(self) -> None:
        self.active = False
        while self._replaced:
            own, name, before = self._replaced.pop()
            if before is _ABSENT:
                del own[name]
            else:
                own[name] = before
