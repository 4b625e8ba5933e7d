"""Notes where a command's time goes."""

import time
from collections import defaultdict

from megaplug.base.callback import Metrics


class Stopwatch:
    """Every second belongs to one stage, so they add up. A rank goes on with a copy."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._stages: dict[str, float] = defaultdict(float)

    def lap(self, stage: str) -> None:
        """Adds the time since the last lap to `stage`, which may have had some already."""
        now = time.monotonic()
        self._stages[stage] += now - self._last
        self._last = now

    def metrics(self) -> Metrics:
        return {f"time/{stage}_s": seconds for stage, seconds in self._stages.items()}
