"""The publisher's config keys, with the publisher's defaults."""

import itertools
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from megaplug.errors import ConfigError

_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "layernorm_num_groups", "decoder_sparse_step"),
)
_CHOICES = {
    "router_score_func": ("softmax", "sigmoid"),
    "attention_gate_func": (None, "softplus", "silu"),
}
_ROPE_TYPES = ("default", "yarn", "linear", "llama3")  # those that do not change with the length


@strict
class K2HorizonConfig(PreTrainedConfig):
    model_type = "k2_horizon"
    keys_to_ignore_at_inference = ("past_key_values", "cache")

    vocab_size: int = 151936
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    hidden_act: str = "silu"
    layernorm_num_groups: int = 1
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False

    num_attention_heads: int = 32
    num_key_value_heads: int = 4
    head_dim: int = 128
    query_key_norm: bool = True
    attention_gate_func: str | None = None
    attention_bias: bool = False
    attention_dropout: float | int = 0.0
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_position_embeddings: int = 32768
    rope_head_dim: int | None = None
    rope_parameters: dict[str, Any] | None = None

    num_experts: int = 128
    num_experts_per_tok: int = 8
    num_shared_experts: int = 0
    moe_intermediate_size: int = 768
    mova_num_experts: int = 0
    mova_num_experts_per_tok: int = 0
    mlp_only_layers: list[int] | None = None
    num_dense_layers: int | None = None
    decoder_sparse_step: int = 1
    router_score_func: str = "softmax"
    moe_gate_bias: bool = False
    norm_topk_prob: bool = False
    router_scaling_factor: float | int | None = 1.0
    router_aux_loss_coef: float | int = 0.001
    output_router_logits: bool = False

    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None
        self.mlp_only_layers = self.mlp_only_layers or []
        if kwargs.get("rope_scaling") and (theta := (self.rope_parameters or {}).get("rope_theta")):
            # transformers lets the older key replace the newer, and the base would become 10,000.
            kwargs["rope_scaling"] = {"rope_theta": theta, **kwargs["rope_scaling"]}
        super().__post_init__(**kwargs)

    @property
    def rotary_dim(self) -> int:
        return self.head_dim if self.rope_head_dim is None else self.rope_head_dim

    @property
    def router_scale(self) -> float:
        return 1.0 if self.router_scaling_factor is None else float(self.router_scaling_factor)

    @property
    def sparse_layers(self) -> list[int]:
        """The layers with experts. `num_dense_layers` overrides `mlp_only_layers`' leading run."""
        dense = set(self.mlp_only_layers or ())
        if self.num_dense_layers is not None:
            leading = set(itertools.takewhile(dense.__contains__, itertools.count()))
            dense = dense - leading | set(range(self.num_dense_layers))
        layers = range(self.num_hidden_layers if self.num_experts > 0 else 0)
        return [i for i in layers if i not in dense and (i + 1) % self.decoder_sparse_step == 0]

    def check(self) -> None:
        """The model calls this, because keys may be overridden after the config is made."""
        for key in _SIZES:
            self._require(key, getattr(self, key) >= 1, "at least 1")
        for key, choices in _CHOICES.items():
            allowed = "one of " + ", ".join(choice or "null" for choice in choices)
            self._require(key, getattr(self, key) in choices, allowed)
        self._require("hidden_act", self.hidden_act in ACT2FN, "an activation, such as silu")
        for key, whole in (
            ("layernorm_num_groups", "hidden_size"),
            ("num_key_value_heads", "num_attention_heads"),
        ):
            size = getattr(self, whole)
            self._require(key, size % getattr(self, key) == 0, f"a divisor of {whole}, {size}")
        self._require("head_dim", self.head_dim % 2 == 0, "an even number")
        self._require(
            "rope_head_dim",
            self.rotary_dim in range(2, self.head_dim + 1, 2),
            f"an even number up to head_dim, {self.head_dim}",
        )
        self._require(
            "rope_parameters",
            (self.rope_parameters or {}).get("rope_type") in _ROPE_TYPES,
            f"a rope_type of {', '.join(_ROPE_TYPES)}",
        )
        if len(self.sparse_layers) < self.num_hidden_layers:
            self._require("intermediate_size", self.intermediate_size >= 1, "at least 1")
        if self.sparse_layers:
            self._require("moe_intermediate_size", self.moe_intermediate_size >= 1, "at least 1")
            for key in ("num_experts", "mova_num_experts"):
                experts, used = getattr(self, key), getattr(self, f"{key}_per_tok")
                allowed = f"from 1 to {key}, {experts}"
                self._require(f"{key}_per_tok", experts == 0 or 1 <= used <= experts, allowed)

    def _require(self, key: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise ConfigError(f"model.{key} cannot be {getattr(self, key)!r}. Allowed: {allowed}.")
