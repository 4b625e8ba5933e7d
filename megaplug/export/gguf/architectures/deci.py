"""A pruned Llama, each of whose layers has its own number of heads and width of MLP.

transformers has no such class. There the model keeps its shapes, and what was removed is zeros at
the end of each matrix. Its config records how much is left, and the file holds only that.
"""

import re
from typing import Any, ClassVar

from megaplug.export.gguf.architectures.base import Metadata
from megaplug.export.gguf.architectures.llama import Llama
from megaplug.export.gguf.transforms import FirstColumns, FirstRows, Transform

SIZES = "pruned_sizes"  # in the config: "key_value_heads" and "mlp_widths", by layer
_TENSOR = re.compile(r"blk\.(?P<layer>\d+)\.(?P<role>\w+)\.(?P<kind>\w+)")


class Deci(Llama):
    name = "deci"
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "ministral")

    def metadata(self) -> Metadata:
        config, layers = self.config, self.config.num_hidden_layers  # which a user may have cut
        sizes = {key: by_layer[:layers] for key, by_layer in getattr(config, SIZES).items()}
        heads_per_key = config.num_attention_heads // config.num_key_value_heads
        return super().metadata() | {
            "feed_forward_length": list(sizes["mlp_widths"]),
            "attention.head_count": [keys * heads_per_key for keys in sizes["key_value_heads"]],
            "attention.head_count_kv": list(sizes["key_value_heads"]),
        }

    def omits(self, tensor_name: str) -> bool:
        match = _TENSOR.fullmatch(tensor_name)
        return bool(match and match["role"].startswith("attn") and not self._sizes(match)[0])

    def transform(self, tensor_name: str) -> Transform:
        match, then = _TENSOR.fullmatch(tensor_name), super().transform(tensor_name)
        if match is None or match["role"].endswith("norm"):
            return then
        kept, whole = self._sizes(match)
        if match["role"] in ("attn_output", "ffn_down"):
            return FirstColumns(kept, whole) if match["kind"] == "weight" else then
        return FirstRows(kept, whole, then if kept else Transform())

    def _sizes(self, match: Any) -> tuple[int, int]:
        """A tensor's inner channels: those that are kept, and all that the model has."""
        config, sizes, layer = self.config, getattr(self.config, SIZES), int(match["layer"])
        if match["role"].startswith("ffn"):
            return sizes["mlp_widths"][layer], config.intermediate_size
        is_shared = match["role"] in ("attn_k", "attn_v")
        keys = config.num_key_value_heads
        whole = self.head_dim * (keys if is_shared else config.num_attention_heads)
        return whole // keys * sizes["key_value_heads"][layer], whole
