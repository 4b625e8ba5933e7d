"""A dataset and a callback of your own, which experiment/sums.yaml names."""

import math
import random
from collections.abc import Iterator
from typing import Any

import megaplug


def problems(count: int) -> Iterator[dict[str, str]]:
    draws = random.Random(0)
    for _ in range(count):
        a, b = draws.randrange(100), draws.randrange(100)
        yield {"prompt": f"{a} + {b} =", "completion": f" {a + b}"}


class BestSoFar(megaplug.Callback):
    def __init__(self, key: str) -> None:
        self.key, self.best = key, math.inf

    def on_step_end(self, step: megaplug.Step) -> dict[str, float]:
        self.best = min(self.best, step.metrics[self.key])
        return {"sums/best": self.best}

    def state(self) -> dict[str, Any]:
        return {"best": self.best}

    def restore(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
