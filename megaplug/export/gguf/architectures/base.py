"""What every architecture has to say about a model, with the answers that most of them share.

llama.cpp has one graph for each architecture, and a file only fills in its sizes and weights. What
a file cannot say, the graph assumes. So an architecture first refuses any model for which those
assumptions are wrong: its file would load without complaint, and be a different model.
"""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from megaplug.errors import ExportError
from megaplug.export.gguf.architectures import rope
from megaplug.export.gguf.transforms import Transform

Metadata = dict[str, Any]  # a bool, an int, a float, a str, or a list of an int for each layer

MAX_LAYERS, MAX_EXPERTS = 512, 1024  # llama.cpp's
TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")  # three spellings of one function
_WEIGHT = re.compile(r"(\w+\.(\w+\.(?P<layer>\d+)\.)?)?(?P<module>.+)\.(?P<kind>weight|bias)")


class Architecture:
    """One of llama.cpp's architectures, for one model. Raises ExportError if it cannot be that."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # The file's name for each module, by its path in a block, or else by its own name.
    modules: ClassVar[Mapping[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v")},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in ("q", "k")},
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        "mlp.gate": "ffn_gate_inp",
        **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    }
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")
    has_gelu: ClassVar[bool] = False
    # Whether llama.cpp tells a layer's kind from its number, so that no layer can be removed.
    numbers_layers: ClassVar[bool] = False

    def __init__(self, config: Any, added_biases: bool = False) -> None:
        """`added_biases` says that the routers have selection biases which their class lacks."""
        self.config, self.added_biases = config, added_biases
        if not getattr(config, "is_causal", True):
            raise self.refusal("attends to earlier tokens only")
        if config.num_hidden_layers > MAX_LAYERS:
            raise self.refusal(f"has at most {MAX_LAYERS} layers")
        self.check()

    def check(self) -> None:
        self.require(hidden_act="silu", attention_bias=False, mlp_bias=False)
        self.check_rope()

    def metadata(self) -> Metadata:
        """The file's keys, without the architecture's prefix. llama.cpp insists on their types."""
        config = self.config
        return {
            "block_count": config.num_hidden_layers,
            "context_length": self.context_length,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": self.head_dim,
            **rope.metadata(self.rope, config.max_position_embeddings),
        }

    def tensor_name(self, weight: str) -> str:
        """The file's name for one of the model's weights."""
        match: Any = _WEIGHT.fullmatch(weight)
        block = f"blk.{match['layer']}." if match["layer"] else ""
        return f"{block}{self.modules[match['module']]}.{match['kind']}"

    def omits(self, tensor_name: str) -> bool:
        """Whether the file lacks this tensor, which then has no part in the model's result."""
        return False

    def transform(self, tensor_name: str) -> Transform:
        """How the file's tensor of this name differs from the model's."""
        return Transform()

    def computed_tensors(self) -> dict[str, Tensor]:
        """The file's tensors that come from the config, and are no weights of the model."""
        return {}

    def computed_in(self, dtype: str) -> str:
        """The precision with which llama.cpp runs a file. It looks GELU up in a table of f16s."""
        return "f16" if self.has_gelu and dtype == "f32" else dtype

    def notes(self) -> list[str]:
        """What a user must know to run the file as the model."""
        if self.context_length == self.config.max_position_embeddings:
            return []
        return [
            f"llama.cpp's {self.name} has no sliding window, so the GGUF gives the model's window, "
            f"{self.context_length:,} tokens, as its context. Up to there the two are the same."
        ]

    @property
    def context_length(self) -> int:
        """The context up to which llama.cpp's full attention is the model's."""
        config = self.config
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None
        return int(min(window or config.max_position_embeddings, config.max_position_embeddings))

    @property
    def short_context(self) -> int:
        """The length past which LongRoPE changes its frequencies, or 0 if nothing does."""
        return 0

    @property
    def head_dim(self) -> int:
        config = self.config
        return getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters)

    def refusal(self, reason: str) -> ExportError:
        return ExportError(f"llama.cpp's {self.name} {reason}")

    def require(self, **assumed: Any) -> None:
        """Refuses a config whose keys are not as llama.cpp assumes. A tuple lists choices."""
        for key, wanted in assumed.items():
            allowed = wanted if isinstance(wanted, tuple) else (wanted,)
            if (found := getattr(self.config, key, allowed[0])) not in allowed:
                raise self.refusal(f"needs {key} to be {allowed[0]}, not {found}")

    def check_rope(self, **yarn: Any) -> None:
        """`yarn` goes to `rope.yarn_unsupported_reason`."""
        self.config.standardize_rope_params()  # an override may have left keys out
        if (kind := self.rope["rope_type"]) not in self.rope_types:
            raise self.refusal(f"has no {kind} scaling of RoPE")
        length = self.config.max_position_embeddings
        if kind == "yarn" and (reason := rope.yarn_unsupported_reason(self.rope, length, **yarn)):
            raise self.refusal(reason)

    def check_experts(self, count: int) -> None:
        if self.added_biases:
            raise self.refusal("has no selection biases in its routers")
        if count > MAX_EXPERTS:
            raise self.refusal(f"has at most {MAX_EXPERTS} experts")
