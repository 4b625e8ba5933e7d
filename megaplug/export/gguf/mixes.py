"""Which type each tensor gets, in a file of a given `export.dtype`.

A file type is a mix: the tensors that rounding hurts most get more bits. These are the mixes of
llama.cpp's own quantizer, so a file is as large and as fast as its name leads people to expect.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
import numpy as np

from megaplug.export.gguf.architectures.base import Metadata

FLOAT_TYPES = ("f32", "f16", "bf16")
# Rounding would flip the routers' choices. llama.cpp's own tools keep GPT-2's positions whole too.
_KEPT_IN_F32 = re.compile(r"(ffn_gate_inp|attn_v_gate|position_embd)\.weight")
# For a matrix whose rows are no multiple of the 256 weights in a K-quant's block.
_FOR_NARROW_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_TENSOR = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<role>\w+?)(_exps|_shexp)?\.\w+")


def tensor_types(
    dtype: str, shapes: Mapping[str, Sequence[int]], metadata: Metadata
) -> dict[str, str]:
    """The name of each tensor's type, such as Q4_K, by the tensor's name."""
    mix, head = _Mix(dtype, metadata), "output" if "output.weight" in shapes else "token_embd"
    types = {}
    for name, shape in shapes.items():
        match = _TENSOR.fullmatch(name)
        assert match is not None
        if len(shape) == 1 or _KEPT_IN_F32.search(name):
            types[name] = "F32"
            continue
        role = "output" if match["role"] == head else match["role"]
        # The experts of K2-Horizon's values are no attn_v to llama.cpp.
        kind = mix.base if "attn_v_exps" in name else mix.type_of(role, int(match["layer"] or 0))
        kind = _FOR_NARROW_ROWS.get(kind, kind) if shape[-1] % 256 else kind
        block_size, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        types[name] = "F16" if shape[-1] % block_size else kind
    return types


class _Mix:
    def __init__(self, dtype: str, metadata: Metadata) -> None:
        self.dtype, self.base = dtype, re.sub(r"_[SML]$", "", dtype.upper())
        self._layers, heads = metadata["block_count"], metadata["attention.head_count"]
        keys: Any = metadata.get("attention.head_count_kv", heads)
        self._heads_per_key = int(np.max(heads) // np.max(keys))  # either may be by layer
        self._has_eight_experts = metadata.get("expert_count") == 8  # as Mixtral has

    def type_of(self, role: str, layer: int) -> str:
        if self.dtype in (*FLOAT_TYPES, "q8_0"):
            return self.base
        if role == "output":
            return "Q6_K"
        if self._has_eight_experts and role in ("attn_k", "attn_v"):
            return "Q8_0"
        if role == "attn_output":
            return self._attention_output()
        if role in ("attn_v", "attn_qkv"):
            kind = self._values(layer)
            is_70b = self._layers == 80 and self._heads_per_key > 1
            return "Q5_K" if is_70b and kind in ("Q3_K", "Q4_K") else kind
        return self._down(layer) if role == "ffn_down" else self.base

    def _attention_output(self) -> str:
        if self._has_eight_experts:
            raised = self.base in ("Q2_K", "Q3_K", "Q4_K", "IQ4_NL") and self.dtype != "q3_k_l"
            return "Q5_K" if raised else self.base
        return {"q2_k": "Q3_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K"}.get(self.dtype, self.base)

    def _values(self, layer: int) -> str:
        are_small = self._heads_per_key >= 4  # so more bits cost little
        return {
            "q2_k": "Q4_K" if are_small else "Q3_K",
            "q3_k_m": "Q5_K" if layer < 2 else "Q4_K",
            "q3_k_l": "Q5_K",
            "iq4_nl": "Q5_K" if are_small else self.base,
            "q4_k_s": "Q5_K" if layer < 4 else self.base,
        }.get(self.dtype) or self._medium(layer)

    def _down(self, layer: int) -> str:
        return {
            "q2_k": "Q3_K",
            "q3_k_m": "Q5_K" if layer < self._layers // 16 else "Q4_K",
            "q3_k_l": "Q5_K",
            "q4_k_s": "Q5_K" if layer < self._layers // 8 else self.base,
        }.get(self.dtype) or self._medium(layer)

    def _medium(self, layer: int) -> str:
        """These mixes raise the first and last eighth of the layers, and every third between."""
        eighth = self._layers // 8
        is_raised = not eighth <= layer < 7 * self._layers // 8 or (layer - eighth) % 3 == 2
        return "Q6_K" if is_raised and self.dtype in ("q4_k_m", "q5_k_m") else self.base
