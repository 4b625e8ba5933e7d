"""Finds the constants that best stand in for a model's gates."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from megaplug.attachment import Attachment
from megaplug.data.batches import Batch
from megaplug.errors import ExportError
from megaplug.models.structure import find_branches

LEARNING_RATE = 0.05


def settled(
    model: Any,
    attachment: Attachment,
    means: Mapping[str, float],
    batches: Iterator[Sequence[Batch]],
    steps: int,
) -> dict[str, float]:
    """A factor for each branch of an attached model without gates, trained from the gates' means.

    No weight changes, so the export can still be made from the saved folder, tensor by tensor.
    """
    branches = find_branches(model.requires_grad_(False))
    factors = torch.tensor([means[branch.name] for branch in branches], device=model.device)
    optimizer = torch.optim.Adam([factors.requires_grad_()], LEARNING_RATE, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)

    def scale(index: int, _: Any, args: Any, output: Any) -> Any:
        update: Tensor = output[0] if isinstance(output, tuple) else output
        update = (update * factors[index, None]).to(update.dtype)
        return (update, *output[1:]) if isinstance(output, tuple) else update

    with ExitStack() as stack:
        for index, branch in enumerate(branches):
            stack.enter_context(branch.last.register_forward_hook(functools.partial(scale, index)))
        for micro_batches in itertools.islice(batches, steps):
            attachment.begin_step(micro_batches)
            for batch in micro_batches:
                model(**batch, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    if not factors.isfinite().all():
        raise ExportError("Settling met a loss that is not finite. Set gateskip.settle_steps=0.")
    return {branch.name: factor for branch, factor in zip(branches, factors.tolist(), strict=True)}
