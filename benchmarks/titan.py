"""torchtitan 0.2.2's Llama, compiler settings and loss, with the weights that the others get."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def llama_of(source: Any, seq_len: int, real_rope: bool, fp8: bool, compile: bool) -> Any:
    """It takes and returns what the transformers model `source` does, and has its `layers`."""
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.models.llama3.infra.parallelize import apply_compile
    from torchtitan.models.llama3.model import model as llama
    from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
    from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter

    config = source.config
    arguments = TransformerModelArgs(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        vocab_size=config.vocab_size,
        multiple_of=config.intermediate_size,  # so that any smaller width is rounded up to it
        ffn_dim_multiplier=0.1,
        norm_eps=config.rms_norm_eps,
        rope_theta=config.rope_parameters["rope_theta"],
        rope_scaling_args=RoPEScalingArgs(scaling_factor=1.0),
        max_seq_len=seq_len,
    )
    with source.device:
        model = llama.Transformer(arguments)
    model.load_state_dict(Llama3StateDictAdapter(arguments, None).from_hf(source.state_dict()))
    if config.tie_word_embeddings:
        model.output.weight = model.tok_embeddings.weight
    if real_rope:
        model.freqs_cis = torch.view_as_real(model.freqs_cis)
        llama.apply_rotary_emb = _rotated_in_real_numbers
    if fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "output")
    if compile:
        apply_compile(model, SimpleNamespace(backend="inductor"))
    logits_of = model.forward
    summed_loss = torch.compile(cross_entropy_loss, disable=not compile)

    def forward(input_ids: Tensor, labels: Tensor, use_cache: bool) -> dict[str, Tensor]:
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        return {"loss": summed_loss(logits_of(input_ids), targets) / (targets >= 0).sum()}

    model.forward = forward
    return model


def _rotated_in_real_numbers(
    queries: Tensor, keys: Tensor, freqs_cis: Tensor, positions: None
) -> tuple[Tensor, ...]:
    """torchtitan multiplies complex numbers, which the compiler cannot fuse with anything."""
    cos, sin = freqs_cis[: queries.shape[1], None].unbind(-1)

    def rotated(heads: Tensor) -> Tensor:
        even, odd = heads.float().unflatten(-1, (-1, 2)).unbind(-1)
        pairs = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
        return pairs.flatten(-2).type_as(heads)

    return rotated(queries), rotated(keys)
