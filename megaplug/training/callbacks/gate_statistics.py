"""Logs how much the gates skip."""

from collections import deque

import torch

from megaplug.gateskip.gates import Gates
from megaplug.training.callbacks import Callback, Metrics, Step
from megaplug.transfers import Staged


class GateStatistics(Callback):
    def __init__(self, gates: Gates) -> None:
        self.gates = gates
        self._queued: deque[Staged] = deque()

    def on_step_queued(self, number: int) -> None:
        if (tally := self.gates.last_step) is not None:
            threshold = self.gates.threshold.sigmoid().mean().double()  # as a gate value, 0 to 1
            overall = torch.stack([tally.kept_share(), threshold])
            self._queued.append(Staged(torch.cat([overall, tally.kept_by_branch()])))

    def on_step_end(self, step: Step) -> Metrics:
        if not self._queued:
            return {}
        kept, threshold, *shares = self._queued.popleft().read().tolist()
        by_branch = zip(self.gates.names, shares, strict=True)
        return {
            "gateskip/kept": kept,
            "gateskip/sparsity": 1 - kept,
            "gateskip/threshold": threshold,
            **{f"gateskip/sparsity/{name}": round(1 - share, 6) for name, share in by_branch},
        }
