"""Small K2-Horizon models: each feature alone, and all together."""

import zlib

import numpy as np
import torch
import transformers

from tests import tiny

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 8.0,
    "beta_slow": 2.0,
}
MOE = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MOVA = {**MOE, "mova_num_experts": 4, "mova_num_experts_per_tok": 2, "norm_topk_prob": True}
FEATURES = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "wide heads": {"head_dim": 32},
    "grouped norm": {"layernorm_num_groups": 4},
    "qk norm": {"query_key_norm": True},
    "partial rope": {"rope_head_dim": 8},
    "partial rope, qk norm": {"rope_head_dim": 4, "query_key_norm": True},
    "yarn": {"rope_parameters": YARN},
    "attention gate": {"attention_gate_func": "softplus"},
    "softmax router": MOE,
    "sigmoid router": {**MOE, "router_score_func": "sigmoid"},
    "softmax router, bias": {**MOE, "moe_gate_bias": True},
    "sigmoid router, bias": {**MOE, "moe_gate_bias": True, "router_score_func": "sigmoid"},
    "renormalised": {**MOE, "norm_topk_prob": True},
    "scaled": {**MOE, "router_scaling_factor": 2.5},
    "shared experts": {**MOE, "num_shared_experts": 2},
    "leading dense": {**MOE, "mlp_only_layers": [0, 1]},
    "num_dense_layers": {**MOE, "mlp_only_layers": [0, 1], "num_dense_layers": 1},
    "only dense layers": {**MOVA, "mlp_only_layers": [0, 1, 2]},
    "mova": MOVA,
    "mova, one expert": {**MOVA, "mova_num_experts_per_tok": 1, "norm_topk_prob": False},
    "odd widths": {**MOVA, "moe_intermediate_size": 18, "hidden_size": 54},
    "all": {
        **MOVA,
        "layernorm_num_groups": 2,
        "query_key_norm": True,
        "head_dim": 32,
        "rope_head_dim": 16,
        "rope_parameters": YARN,
        "attention_gate_func": "softplus",
        "router_score_func": "sigmoid",
        "moe_gate_bias": True,
        "router_scaling_factor": 2.5,
        "num_shared_experts": 1,
        "mlp_only_layers": [0],
    },
}
TOKENS = np.random.RandomState(0).randint(1, tiny.VOCAB, 96).tolist()  # past YaRN's first length


def config(feature="all", **overrides):
    return tiny.config("k2_horizon", **{**FEATURES[feature], **overrides})


def model(feature="all", **overrides):
    """Biases and norm weights are random. numpy's RandomState gives the same in every release."""
    built = transformers.AutoModelForCausalLM.from_config(config(feature, **overrides))
    for name, parameter in built.named_parameters():
        random, shape = np.random.RandomState(zlib.crc32(name.encode())), parameter.shape
        spread = 0.1 if parameter.ndim == 1 else 0.8 / shape[-1] ** 0.5
        values = (
            random.uniform(0.5, 1.5, shape) if "norm" in name else random.normal(0, spread, shape)
        )
        parameter.data.copy_(torch.from_numpy(values))
    return built.eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0]
