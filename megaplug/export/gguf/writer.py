"""Writes the GGUF file, one tensor at a time."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
import torch
from safetensors import safe_open
from torch import Tensor

from megaplug.base.atomic import atomic_write
from megaplug.errors import ExportError
from megaplug.export.gguf.layout import Layout
from megaplug.export.gguf.vocabulary import Vocabulary
from megaplug.quantization.grids import GRIDS
from megaplug.quantization.importance import Importance
from megaplug.quantization.packing import quantize

FORMAT_VERSION = 1

_LARGEST_F16 = float(np.finfo(np.float16).max)
_PLAIN_FORMULA = ("Q4_0", "Q5_0", "Q5_1", "Q8_0")  # llama.cpp searches no scale for these


@dataclass(frozen=True)
class Quantizer:
    """How the quantized tensors get their values. With nothing given, it is plain rounding."""

    importance: Importance | None = None
    blocks: Path | None = None  # by parameter name, those that were trained through their rounding
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


def stream_gguf(
    layout: Layout, vocabulary: Vocabulary, name: str, path: Path, quantizer: Quantizer
) -> set[str]:
    """Returns the names of the tensors that are the model's bit for bit, though quantized."""
    trained = set()
    layout.check_omitted()
    with atomic_write(path) as temporary:
        writer = gguf.GGUFWriter(temporary, layout.architecture.name)
        _describe(writer, layout, vocabulary.general_name(name))
        vocabulary.write(writer)
        for key, shape in layout.shapes.items():
            kind = gguf.GGMLQuantizationType[layout.types[key]]
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor_info(key, shape, np.dtype(np.float32), size, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for key in layout.shapes:
                if (blocks := _trained_blocks(layout, key, quantizer.blocks)) is not None:
                    trained.add(key)
                writer.write_tensor_data(
                    _encoded(layout, key, quantizer) if blocks is None else blocks.numpy()
                )
        finally:
            writer.close()
    return trained


def _describe(writer: gguf.GGUFWriter, layout: Layout, name: str) -> None:
    dtype = layout.dtype.upper()
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_uint32("megaplug.format_version", FORMAT_VERSION)
    adders: dict[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in layout.architecture.metadata().items():
        adders[type(value)](f"{layout.architecture.name}.{key}", value)


def _trained_blocks(layout: Layout, key: str, path: Path | None) -> Tensor | None:
    """They have the file's orientation already, so a transform can act on their bytes."""
    if path is None or (part := layout.parts.get(key)) is None:
        return None
    with safe_open(path, "pt") as file:
        if part.parameter not in file.keys():  # noqa: SIM118  (it is no dict)
            return None
        blocks: Tensor = file.get_tensor(part.parameter)
    blocks = blocks if part.half is None else blocks.chunk(2, dim=1)[part.half]
    kind = gguf.GGMLQuantizationType[layout.types[key]]
    row_bytes = gguf.quant_shape_to_byte_shape(layout.shapes[key], kind)[-1]
    return layout.transforms[key].blocks_to_file(blocks, row_bytes).contiguous()


def _encoded(layout: Layout, key: str, quantizer: Quantizer) -> npt.NDArray[Any]:
    weight, kind = layout.read(key), layout.types[key]
    label = layout.parts[key].saved_as if key in layout.parts else key
    largest = float(torch.stack(weight.aminmax()).abs().max())
    if not math.isfinite(largest):
        raise ExportError(f"{label} holds NaN or infinity.")
    if kind not in ("F32", "BF16") and largest > _LARGEST_F16:  # blocks have f16 scales too
        raise ExportError(f"{label} holds {largest:.3g}, too much for f16. Set export.dtype=bf16.")
    is_plain = kind in _PLAIN_FORMULA and (quantizer.importance is None or kind == "Q8_0")
    if is_plain or kind not in GRIDS:
        return gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind])
    importance = (quantizer.importance or {}).get(layout.parts[key].parameter)
    if importance is not None:  # a pruned matrix has lost its last columns
        importance = importance[: weight.shape[-1]]
    return quantize(weight.to(quantizer.device), GRIDS[kind], importance).cpu().numpy()
