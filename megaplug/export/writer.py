"""Writes the GGUF file."""

from pathlib import Path
from typing import Any

import gguf
import torch

from megaplug.errors import ExportError
from megaplug.export import architecture
from megaplug.export.vocabulary import Vocabulary
from megaplug.publishing import publishing

FORMAT_VERSION = 1

_Type = gguf.GGMLQuantizationType
_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}


def obstacle(config: Any, tokenizer: Any) -> str | None:
    """Why a model has no exact K2-Horizon GGUF, or None if it has."""
    try:
        architecture.metadata(config)
        Vocabulary.of(tokenizer, config.vocab_size)
    except ExportError as error:
        return str(error)
    return None


@torch.no_grad()
def write_gguf(model: Any, tokenizer: Any, name: str, dtype: str, path: Path) -> None:
    """Writes an ungated fp32 model on the CPU, and rounds its weights to what the file holds.

    Afterwards `model` is the exported model, to be scored and compared with llama.cpp.
    """
    metadata, names = architecture.metadata(model.config), architecture.tensor_names(model.config)
    weights = dict(model.named_parameters())
    if odd := sorted(weights.keys() ^ names.keys()):
        raise ExportError(f"These tensors are missing or have no place in the file: {odd}")

    with publishing(path) as draft:
        writer = gguf.GGUFWriter(draft, architecture.ARCHITECTURE)
        writer.add_name(name)
        writer.add_file_type(_FILE_TYPES[dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_uint32("megaplug.format_version", FORMAT_VERSION)
        adders: dict[type, Any] = {
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
        }
        for key, value in metadata.items():
            adders[type(value)](f"{architecture.ARCHITECTURE}.{key}", value)
        Vocabulary.of(tokenizer, model.config.vocab_size).write(writer)

        for ours, theirs in names.items():
            weight = weights[ours]
            kind = _storage(weight.shape, gguf.GGMLQuantizationType[dtype.upper()])
            stored = gguf.quantize(weight.detach().numpy(), kind)
            writer.add_tensor(theirs, stored, raw_dtype=kind)
            if kind != _Type.F32:
                weight.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _storage(shape: torch.Size, wanted: _Type) -> _Type:
    if len(shape) == 1:
        return _Type.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if shape[-1] % block_size == 0 else _Type.F16
