"""Logs how much the gates skip."""

from megaplug.gateskip.gates import Gates
from megaplug.training.callbacks import Callback, Metrics, Step


class GateStatistics(Callback):
    def __init__(self, gates: Gates) -> None:
        self.gates = gates

    def on_step_end(self, step: Step) -> Metrics:
        if (tally := self.gates.last_step) is None:
            return {}
        kept = tally.kept()
        by_branch = zip(self.gates.names, tally.kept_by_branch().tolist(), strict=True)
        return {
            "gateskip/kept": kept,
            "gateskip/sparsity": 1 - kept,
            "gateskip/threshold": float(self.gates.threshold.sigmoid()),  # as a gate value, 0 to 1
            **{f"gateskip/sparsity/{name}": round(1 - share, 6) for name, share in by_branch},
        }
