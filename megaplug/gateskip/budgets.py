"""Which budgets a trained model can run at."""

from collections.abc import Collection
from numbers import Real

from megaplug.errors import ConfigError

RANGE_BELOW = 0.2  # calibration finds thresholds down to this much under a model's own budget


def lowest_budget(own: float) -> float:
    return max(0.01, round(own - RANGE_BELOW, 2))


def nearest_budget(budget: float, known: Collection[float], key: str = "budget") -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise ConfigError(f"{key} cannot be {budget!r}. Allowed: a number.")
    nearest = min(known, key=lambda other: abs(other - budget))
    if abs(nearest - budget) <= 0.0051:
        return nearest
    if len(known) > 2:
        raise ConfigError(f"{key} cannot be {budget}. Allowed: from {min(known):g} to 1.")
    raise ConfigError(
        f"{key} cannot be {budget}: this model has no thresholds for other budgets. Allowed: "
        f"{min(known):g} or 1. For others, call megaplug.attach(model).calibrate(batches) "
        "and save it again."
    )
