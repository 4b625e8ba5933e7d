"""A Llama-shaped model as K2-Horizon: its metadata and tensor names, or why it has no such form.

Llama is K2-Horizon with one norm group, no q/k norm, no attention gate and no experts. Unlike in
llama.cpp's own Llama architecture, the rows of Q and K keep transformers' order.
"""

from typing import Any

from megaplug.errors import ExportError

ARCHITECTURE = "k2-horizon"
LLAMA_SHAPED = ("llama", "mistral")

_BLOCK_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

Metadata = dict[str, int | float | str]


def metadata(config: Any) -> Metadata:
    """Keys without the architecture's prefix. llama.cpp insists on each value's type."""
    if config.model_type not in LLAMA_SHAPED:
        raise ExportError(
            f"only {' and '.join(LLAMA_SHAPED)} models export, not {config.model_type}"
        )
    if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        raise ExportError("K2-Horizon's projections have no biases")
    if getattr(config, "sliding_window", None):
        raise ExportError("K2-Horizon has no sliding window")
    if config.hidden_act != "silu":
        raise ExportError(f"K2-Horizon's activation is silu, not {config.hidden_act}")
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "expert_count": 0,
        "expert_used_count": 0,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.group_norm_groups": 1,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_dim,
        **_rope(config),
    }


def tensor_names(config: Any) -> dict[str, str]:
    """transformers' name -> GGUF's, for exactly the tensors that llama.cpp expects."""
    modules = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
    if not config.tie_word_embeddings:
        modules["lm_head"] = "output"
    for layer in range(config.num_hidden_layers):
        for ours, theirs in _BLOCK_TENSORS.items():
            modules[f"model.layers.{layer}.{ours}"] = f"blk.{layer}.{theirs}"
    return {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in modules.items()}


def _rope(config: Any) -> Metadata:
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    if kind not in ("default", "yarn"):
        raise ExportError(f"K2-Horizon has plain and YaRN RoPE, not {kind} scaling")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ExportError("partial RoPE does not export")
    keys: Metadata = {"rope.freq_base": float(rope["rope_theta"])}
    if kind == "default":
        return keys
    unusual = [key for key in ("attention_factor", "mscale", "mscale_all_dim") if rope.get(key)]
    if unusual or not rope.get("truncate", True):
        raise ExportError(f"llama.cpp ignores YaRN's {unusual[0] if unusual else 'truncate'}")
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return keys | {
        "rope.scaling.type": "yarn",
        "rope.scaling.original_context_length": original,
        "rope.scaling.factor": float(
            rope.get("factor") or config.max_position_embeddings / original
        ),
        "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
        "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
    }
