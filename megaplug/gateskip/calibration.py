"""Sets the threshold so that the model, as it is now, keeps its budget on given text."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megaplug.data.batches import without_labels
from megaplug.gateskip.gates import Gates
from megaplug.models.modes import evaluating

TOLERANCE = 0.002
MOST_ROUNDS = 6


def calibrate(model: Any, gates: Gates, batches: Sequence[Mapping[str, Tensor]]) -> float:
    """Sets the gates' threshold and means, and returns the share kept. Every rank must call it.

    Skipping changes what later gates read, so one pass's quantile is only an estimate. Passes
    repeat with the new threshold until the share kept is the budget, and the closest one stands.
    """
    rounds: list[tuple[float, Tensor, Tensor]] = []
    for _ in range(MOST_ROUNDS):
        with evaluating(model), gates.measuring() as tally:
            for batch in batches:
                model(**without_labels(batch), use_cache=False, logits_to_keep=1)
        rounds.append((tally.kept(), gates.threshold.clone(), tally.scale_by_branch()))
        if abs(tally.kept() - gates.budget) <= TOLERANCE:
            break
        gates.threshold.copy_(tally.threshold(gates.budget, gates.threshold))

    kept, threshold, means = min(rounds, key=lambda result: abs(result[0] - gates.budget))
    gates.threshold.copy_(threshold)
    gates.means.copy_(means.to(torch.float32))
    return kept
