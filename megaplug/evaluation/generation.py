"""Generates text with a KV cache, drawing each token through the fused sampler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaplug.config import GenerateConfig
from megaplug.data.rows import encode_opening
from megaplug.errors import ConfigError, UnsupportedModelError
from megaplug.kernels import sampler
from megaplug.models.head import find_head, run_to_head
from megaplug.models.modes import evaluating
from megaplug.models.structure import cache_argument, cache_in

# Takes the model's inputs and (batch,) uniforms; returns the model's output and (batch,) tokens.
Stepper = Callable[[dict[str, Any], Tensor], tuple[Any, Tensor]]


def encode_prompts(config: GenerateConfig, tokenizer: Any, context: int | None) -> list[list[int]]:
    """The prompts' tokens, checked to leave room for the new ones in the model's context."""
    prompts = [encode_opening(tokenizer, prompt) for prompt in config.prompts]
    longest = max(map(len, prompts), default=0)
    if prompts and context is not None and longest + config.max_new_tokens > context:
        raise ConfigError(
            f"generate.max_new_tokens cannot be {config.max_new_tokens}: the longest prompt has "
            f"{longest} tokens, and the model's context is {context}."
        )
    return prompts


def generate(model: Any, tokenizer: Any, config: GenerateConfig, seed: int) -> list[str]:
    """A continuation of each prompt, up to the end-of-text token."""
    prompts = encode_prompts(config, tokenizer, None)
    if not prompts:
        return []
    longest = max(map(len, prompts))
    tokens = torch.tensor([[0] * (longest - len(p)) + p for p in prompts], device=model.device)
    mask = tokens.new_tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts])
    uniforms = torch.rand(
        (config.max_new_tokens, len(prompts)), generator=torch.Generator().manual_seed(seed)
    )
    cache_name, cache = cache_argument(model), None
    written: list[list[int]] = [[] for _ in prompts]
    running = set(range(len(prompts)))

    with evaluating(model):
        step = _stepper(model, config, len(tokenizer))
        for u in uniforms.to(model.device):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
            output, drawn = step({**inputs, cache_name: cache, "use_cache": True}, u)
            for row, token in enumerate(drawn.tolist()):
                if token == tokenizer.eos_token_id:
                    running.discard(row)
                elif row in running:
                    written[row].append(token)
            if not running:
                break
            tokens, cache = drawn[:, None], cache_in(output)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return [tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in written]


def _stepper(model: Any, config: GenerateConfig, known_tokens: int) -> Stepper:
    """The fused sampler where the head is a plain matrix, else the same draw from stored logits."""
    temperature, min_p = config.temperature, config.min_p

    def fused(inputs: dict[str, Any], u: Tensor) -> tuple[Any, Tensor]:
        output, normed = run_to_head(model, head, inputs)
        weight = head.weight[:known_tokens]
        return output, sampler.sample(
            normed[:, -1], u, weight, None, eps=0.0, temperature=temperature, min_p=min_p
        )[0]

    def stored(inputs: dict[str, Any], u: Tensor) -> tuple[Any, Tensor]:
        output = model(**inputs)
        logits = output.logits[:, -1, :known_tokens]
        return output, sampler.draw(logits, *sampler.settings(u, temperature, min_p))[0]

    try:
        head = find_head(model)
        run_to_head(model, head, {"input_ids": torch.zeros((1, 1), device=model.device).long()})
    except UnsupportedModelError:
        return stored
    return fused
