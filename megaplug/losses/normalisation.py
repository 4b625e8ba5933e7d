"""What each `loss_type` divides by.

A micro-batch's loss is its share of the step's: adding the shares of one rank's micro-batches, and
averaging over ranks as FSDP does with gradients, gives the loss of the step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megaplug.base import distributed

IGNORED = -100


@dataclass(frozen=True)
class StepSize:
    """A whole step: its micro-batches on one rank, and its counts averaged over the ranks."""

    micro_batches: int
    targets: Tensor
    tokens: Tensor

    @classmethod
    def count(cls, micro_batches: Sequence[Mapping[str, Tensor]]) -> "StepSize":
        # A loop that makes its own loss may have no labels.
        labelled: list[Any] = [
            {"labels": batch.get("input_ids"), **batch} for batch in micro_batches
        ]
        counts = [
            torch.stack([(targets_of(batch) >= 0).sum(), real_tokens(batch)]) for batch in labelled
        ]
        totals = distributed.all_reduce_sum(torch.stack(counts).sum(0)).clamp(min=1)
        targets, tokens = totals / distributed.world_size()
        return cls(len(micro_batches), targets, tokens)


@dataclass(frozen=True)
class Scales:
    """The factors that turn a micro-batch's terms into its share of the step."""

    token_weights: Tensor  # (batch, seq), inside the cross-entropy's sum
    cross_entropy: Tensor  # times that sum
    per_token: Tensor | float  # times a mean over this micro-batch's tokens
    per_batch: Tensor | float  # times a term that weighs every micro-batch alike


def targets_of(batch: Mapping[str, Tensor]) -> Tensor:
    """(batch, seq): each position's target, which is the next position's label.

    In a packed row, the last token of one document is not asked for the first of the next.
    """
    if (given := batch.get("shift_labels")) is not None:
        return given
    labels, positions = batch["labels"], batch.get("position_ids")
    if positions is not None and positions.ndim == 2:
        labels = labels.masked_fill(positions == 0, IGNORED)
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def real_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """How many positions of a micro-batch are not padding."""
    labels, mask = batch["labels"], batch.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return labels.new_full((), labels.numel())
    return mask[:, -labels.shape[1] :].count_nonzero()


def scales(
    loss_type: str | None,
    targets: Tensor,
    tokens: Tensor,
    step: StepSize | None,
    num_items_in_batch: Tensor | int | None = None,
) -> Scales:
    """The factors for a micro-batch with (batch, seq) `targets` and `tokens` real positions.

    `num_items_in_batch` is transformers' way to give the step's target count, and a caller who
    passes it expects the sum over that count. With neither it nor `step`, the micro-batch is taken
    as a whole step.
    """
    weights = (targets >= 0).float()
    if step is None and num_items_in_batch is not None:
        items = torch.as_tensor(num_items_in_batch, device=targets.device).clamp(min=1)
        return Scales(weights, 1 / items, weights.sum() / items, weights.sum() / items)
    per_batch = 1 / step.micro_batches if step else 1.0
    divisor = weights.sum().clamp(min=1)
    if loss_type == "per_token_loss" and step:
        return Scales(weights, 1 / step.targets, tokens / step.tokens, per_batch)
    if loss_type == "token_loss":
        divisor = distributed.all_reduce_sum(weights.sum()).clamp(min=1) / distributed.world_size()
    elif loss_type == "per_sample_loss":
        # 1 / (rows x the row's targets), with the common size moved out to keep weights near 1.
        weights = weights * divisor / (len(weights) * weights.sum(1, keepdim=True).clamp(min=1))
    return Scales(weights, per_batch / divisor, per_batch, per_batch)
