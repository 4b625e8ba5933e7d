"""One training step, as a function of its micro-batches and one tensor of scalars.

Whatever changes from step to step, such as the learning rate, the budget and the noise, arrives in
that tensor. Clipping and skipping are decided on the device, so nothing in a step waits for it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch.distributed.fsdp import FSDPModule

from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.base.async_copy import to_device
from megaplug.base.metrics import DeviceMetrics
from megaplug.data.batches import Batch
from megaplug.models.technique import Scalars
from megaplug.training.optimizer import gradient_norm, update

LR_MULTIPLIER, GRADIENT_NORM = "lr_multiplier", "train/grad_norm"


def scalars_on(device: torch.device, values: Mapping[str, float]) -> Scalars:
    """Copies the values to the device as one tensor, and returns its elements by name."""
    packed = torch.tensor(list(values.values()), dtype=torch.float64, device="cpu")
    return dict(zip(values, to_device(packed, device).unbind(), strict=True))


def train_step(
    handle: Handle,
    optimizer: torch.optim.Optimizer,
    micro_batches: Sequence[Batch],
    scalars: Scalars,
    max_grad_norm: float | None,
    copies: Mapping[torch.Tensor, torch.Tensor] | None = None,
) -> list[DeviceMetrics]:
    handle.begin_step(micro_batches, scalars)
    for number, batch in enumerate(micro_batches, 1):
        if isinstance(handle.model, FSDPModule) and distributed.world_size() > 1:
            handle.model.set_requires_all_reduce(number == len(micro_batches))  # among replicas
        handle.model(**batch, use_cache=False).loss.backward()
    for technique in handle.techniques:
        technique.before_update()
    norm = gradient_norm(optimizer)
    is_finite, metrics = handle.end_step_async(norm.isfinite())
    update(optimizer, scalars[LR_MULTIPLIER], norm, max_grad_norm, ~is_finite, copies)
    for technique in handle.techniques:
        technique.after_update()
    return [*metrics, DeviceMetrics({GRADIENT_NORM: norm})]
