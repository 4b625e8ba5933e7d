"""Context managers that change a model temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from megaplug.models.shards import is_sharded


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. A sharded model is left as training expects to find it."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # with no backward, nothing else would


def reshard(model: nn.Module) -> None:
    """Has a sharded model show its shards again, even after a pass that has failed.

    FSDP's own `reshard` passes over a unit whose forward has not ended. Its hook for a state dict
    does not.
    """
    if is_sharded(model):
        model.state_dict()


@contextmanager
def overriding(module: nn.Module, method: str, replacement: Any) -> Iterator[None]:
    """Shadows a method or a child on this one module, leaving its class and state dict alone."""
    own = vars(module)
    before = {method: own[method]} if method in own else {}
    own[method] = replacement
    try:
        yield
    finally:
        del own[method]
        own.update(before)
