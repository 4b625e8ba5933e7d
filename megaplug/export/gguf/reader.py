"""Reads the weights back from a GGUF file, one at a time.

gguf's own reader makes two arrays for every token and merge, which for a vocabulary of
K2-Horizon's size takes 0.8 GiB, most of the export's allowance. This one steps over the metadata.
"""

import math
import os
import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor

from megaplug.errors import ExportError
from megaplug.export.gguf.layout import Layout
from megaplug.quantization.grids import GRIDS
from megaplug.quantization.unpacking import dequantize

CHUNK_VALUES = 2**22
# The coarsest rounding, q2_k's, moves a tensor by a third of its length. A mix-up moves it by all.
ROUNDING_LIMIT = 0.5

_Value = gguf.GGUFValueType


class GgufReader:
    """A file that has been written from `layout`."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        with path.open("rb") as file:
            self._tensors = _tensor_table(file)
        self._by_parameter: dict[str, list[str]] = defaultdict(list)
        for name, part in layout.parts.items():
            self._by_parameter[part.parameter].append(name)

    def read(self, name: str, into: Tensor | None = None) -> Tensor:
        """The fp32 values of the file's tensor of this name."""
        kind, offset, shape = self._tensors[name]
        if shape != (wanted := tuple(self.layout.shapes[name])):
            raise ExportError(
                f"{name} has the shape {shape} in {self.path}, but should be {wanted}."
            )
        tensor = torch.empty(self.layout.shapes[name]) if into is None else into
        width = tensor.shape[-1]
        (row_bytes,) = gguf.quant_shape_to_byte_shape((width,), kind)
        with self.path.open("rb") as file:
            file.seek(offset)
            for matrix in tensor if tensor.ndim == 3 else [tensor.view(-1, width)]:
                for rows in matrix.split(math.ceil(CHUNK_VALUES / width)):
                    data = np.fromfile(file, np.uint8, len(rows) * row_bytes).reshape(len(rows), -1)
                    if grid := GRIDS.get(kind.name):
                        rows.copy_(dequantize(torch.from_numpy(data).to(rows.device), grid))
                    else:
                        rows.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        return tensor

    def as_parameter(self, parameter: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """The file's values for a parameter of the model's own class."""
        if not (names := self._by_parameter[parameter]):  # the architecture omits it
            return torch.zeros(tuple(shape), device=device)
        name, *others = names
        if not others:
            stored = self.read(name, torch.empty(self.layout.shapes[name], device=device))
            return self.layout.transforms[name].to_model(stored)
        fused = torch.empty(tuple(shape), device=device)  # experts' gate and up
        for name, half in zip(names, fused.chunk(2, dim=1), strict=True):
            self.read(name, half)
        return fused

    def first_mismatch(self, trained: Collection[str] = ()) -> str | None:
        """The first tensor that is further from the model's than rounding explains.

        One that was `trained` through its rounding must be equal, in the dtype that held it.
        """
        for name in self.layout.shapes:
            wanted = self.layout.read(name)
            exact = name in trained or self.layout.types[name] == "F32"
            # f16, in which blocks keep their scales too, rounds the smallest values to zero.
            limit = ROUNDING_LIMIT * float(wanted.norm()) + 1e-6 * wanted.numel() ** 0.5
            found = self.read(name)
            is_held_in_bf16 = name in trained and torch.equal(found.bfloat16().float(), wanted)
            if not (is_held_in_bf16 or float(wanted.sub_(found).norm()) <= (0 if exact else limit)):
                return name
            del wanted, found
        return None


def _tensor_table(file: BinaryIO) -> dict[str, tuple[gguf.GGMLQuantizationType, int, Any]]:
    """Each tensor's type, where in the file its data starts, and its shape."""
    _, _, tensors, keys = _unpack(file, "4sIQQ")
    for _ in range(keys):
        _text(file)
        _skip(file, *_unpack(file, "I"))
    table = {}
    for _ in range(tensors):
        name, (dimensions,) = _text(file).decode(), _unpack(file, "I")
        *sizes, kind, offset = _unpack(file, f"{dimensions}QIQ")
        table[name] = gguf.GGMLQuantizationType(kind), offset, tuple(sizes[::-1])
    start = gguf.GGUFWriter.ggml_pad(file.tell(), gguf.GGUF_DEFAULT_ALIGNMENT)
    return {name: (kind, start + at, shape) for name, (kind, at, shape) in table.items()}


def _skip(file: BinaryIO, kind: int, count: int = 1) -> None:
    if kind == _Value.ARRAY:
        _skip(file, *_unpack(file, "IQ"))
    elif kind == _Value.STRING:
        for _ in range(count):
            _text(file)
    else:
        size = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[_Value(kind)]).itemsize
        file.seek(count * size, os.SEEK_CUR)


def _text(file: BinaryIO) -> bytes:
    return file.read(*_unpack(file, "Q"))


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))
