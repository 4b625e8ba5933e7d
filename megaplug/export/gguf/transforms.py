"""The ways in which a tensor in a GGUF differs from the model's. Each can be undone.

The export applies one to write a tensor, and undoes it to run the model with the file's weights.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from megaplug.errors import ExportError


class Transform:
    """Changes nothing. Both methods may write over their argument."""

    def to_file(self, weight: Tensor) -> Tensor:
        return weight

    def to_model(self, stored: Tensor) -> Tensor:
        return stored

    def blocks_to_file(self, blocks: Tensor, row_bytes: int) -> Tensor:
        """For packed blocks, whose rows run as the file's do. The file's take `row_bytes`."""
        return blocks


class Transposed(Transform):
    def to_file(self, weight: Tensor) -> Tensor:
        return weight.T.contiguous()

    def to_model(self, stored: Tensor) -> Tensor:
        return stored.T.contiguous()


@dataclass(frozen=True)
class Reordered(Transform):
    """Within each attention head, the file's row i is the model's row `order[i]`."""

    order: Tensor

    def to_file(self, weight: Tensor) -> Tensor:
        return weight.view(-1, len(self.order), *weight.shape[1:])[:, self.order].flatten(0, 1)

    def to_model(self, stored: Tensor) -> Tensor:
        return Reordered(self.order.argsort()).to_file(stored)

    def blocks_to_file(self, blocks: Tensor, row_bytes: int) -> Tensor:
        return self.to_file(blocks)


@dataclass(frozen=True)
class FirstRows(Transform):
    """The file holds so many of the model's rows, in the form of `then`. The others are zeros."""

    kept: int
    whole: int
    then: Transform

    def to_file(self, weight: Tensor) -> Tensor:
        return self.then.to_file(weight[: self.kept])

    def to_model(self, stored: Tensor) -> Tensor:
        missing = (0, 0) * (stored.ndim - 1) + (0, self.whole - self.kept)
        return F.pad(self.then.to_model(stored), missing)

    def blocks_to_file(self, blocks: Tensor, row_bytes: int) -> Tensor:
        return self.then.blocks_to_file(blocks[: self.kept], row_bytes)


@dataclass(frozen=True)
class FirstColumns(Transform):
    """The same for columns, which may be none at all."""

    kept: int
    whole: int

    def to_file(self, weight: Tensor) -> Tensor:
        if not weight.is_meta and weight[:, self.kept :].any():
            raise ExportError(
                "This model has weights where its config.json says that it was pruned. To export "
                "it whole, remove pruned_sizes from that file."
            )
        return weight[:, : self.kept].contiguous()

    def to_model(self, stored: Tensor) -> Tensor:
        return F.pad(stored, (0, self.whole - self.kept))

    def blocks_to_file(self, blocks: Tensor, row_bytes: int) -> Tensor:
        return blocks[:, :row_bytes]


@dataclass(frozen=True)
class Repeated(Transform):
    times: int

    def to_file(self, weight: Tensor) -> Tensor:
        return weight.repeat(self.times)

    def to_model(self, stored: Tensor) -> Tensor:
        return stored[: len(stored) // self.times]


@dataclass(frozen=True)
class Affine(Transform):
    """The file holds (weight + offset) * scale."""

    offset: float = 0
    scale: float = 1

    def to_file(self, weight: Tensor) -> Tensor:
        return weight.add_(self.offset).mul_(self.scale)

    def to_model(self, stored: Tensor) -> Tensor:
        return stored.div_(self.scale).sub_(self.offset)
