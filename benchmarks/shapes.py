"""The sizes that are measured, and the random models and the text that all contenders share."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.timing import device
from megaplug.config import DataConfig, JobConfig
from megaplug.data.corpus import training_texts
from megaplug.data.tokenizer import fit_tokenizer

DENSE = {  # Llama-3.2-1B
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 32_768,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}
MOVA = MOE | {
    "model_type": "k2_horizon",
    "intermediate_size": 4096,
    "mlp_only_layers": [0],
    "num_shared_experts": 1,
    "router_score_func": "sigmoid",
    "moe_gate_bias": True,
    "mova_num_experts": 16,
    "mova_num_experts_per_tok": 2,
    "attention_gate_func": "softplus",
}


@dataclass(frozen=True)
class Shapes:
    models: dict[str, dict[str, Any]] = field(
        default_factory=lambda: {"dense": DENSE, "moe": MOE, "mova": MOVA}
    )
    rows: int = 8
    seq_len: int = 2048
    warm_up_steps: int = 4
    timed_steps: int = 24
    sampler_batches: tuple[int, ...] = (1, 64, 256, 1024)
    generation_batches: tuple[int, ...] = (1, 64)
    prompt_tokens: int = 128
    new_tokens: int = 256

    @property
    def head(self) -> tuple[int, int]:
        return self.models["dense"]["vocab_size"], self.models["dense"]["hidden_size"]


def write_text(shapes: Shapes, folder: Path, batches: int = 20) -> None:
    """A tokenizer, and one document of real text that fills the batches without padding."""
    documents, tokens = training_texts(DataConfig()), batches * shapes.rows * (shapes.seq_len - 1)
    text = "\n".join(documents)[: 8 * tokens]
    vocab = min(model["vocab_size"] for model in shapes.models.values())
    tokenizer = fit_tokenizer(text.splitlines(), vocab)
    tokenizer.save_pretrained(folder / "tokenizer")
    ids = tokenizer.backend_tokenizer.encode(text).ids[:tokens]
    (folder / "text.txt").write_text(tokenizer.backend_tokenizer.decode(ids), encoding="utf-8")


def build_model(keys: dict[str, Any], seq_len: int) -> Any:
    """In bf16, with the same random weights each time."""
    torch.manual_seed(0)
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": seq_len}
    config = transformers.AutoConfig.for_model(**keys, **tokens)
    with device():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_model(shapes: Shapes, name: str, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    build_model(shapes.models[name], shapes.seq_len).save_pretrained(folder / name)


def job_from(keys: dict[str, Any]) -> JobConfig:
    """A job that only trains, but for these config keys, which have dots."""
    plain = {"model.enable_chunk_loss": True, "parallel.nproc": 1, "wandb.mode": "offline"}
    plain |= {f"{stage}.enabled": False for stage in ("gateskip", "checkpoint", "eval", "export")}
    nested: dict[str, Any] = {}
    for key, value in (plain | keys).items():
        *blocks, name = key.split(".")
        functools.reduce(lambda at, block: at.setdefault(block, {}), blocks, nested)[name] = value
    return JobConfig.from_mapping(nested)
