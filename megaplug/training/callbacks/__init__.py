"""What a callback sees and may do. Each callback has a file of its own beside this one."""

from dataclasses import dataclass

Metrics = dict[str, float]


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    tokens: int  # targets, over all ranks
    work_s: float  # since the last step's callbacks ended


class Callback:
    """Runs on every rank. What the hooks return joins the step's metrics or the run's summary."""

    def on_train_start(self) -> None:
        pass

    def on_step_end(self, step: Step) -> Metrics:
        return {}

    def on_train_end(self) -> Metrics:
        return {}

    def close(self) -> None:
        """Runs however training ends, so it must not wait for other ranks."""
