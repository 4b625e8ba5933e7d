"""Generates text, drawing each token through the fused sampler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaplug.config import GenerateConfig
from megaplug.data.rows import encode_opening
from megaplug.errors import ConfigError, UnsupportedModelError
from megaplug.evaluation.decoding import Stepper, decode
from megaplug.kernels import sampler
from megaplug.kernels.head_loss import LogitRule
from megaplug.models.head import find_head, find_rule, run_to_head
from megaplug.models.modes import evaluating


def encode_prompts(config: GenerateConfig, tokenizer: Any, context: int | None) -> list[list[int]]:
    """The prompts' tokens, checked to leave room for the new ones in the model's context."""
    encode = _encode_turn if config.chat else encode_opening
    prompts = [encode(tokenizer, prompt) for prompt in config.prompts]
    longest = max(map(len, prompts), default=0)
    if prompts and context is not None and longest + config.max_new_tokens > context:
        raise ConfigError(
            f"generate.max_new_tokens cannot be {config.max_new_tokens}: the longest prompt has "
            f"{longest} tokens, and the model's context is {context}."
        )
    return prompts


def _encode_turn(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        raise ConfigError(
            "generate.chat cannot be true: the tokenizer has no chat template. Use an instruct "
            "model, or its tokenizer through model.tokenizer_name_or_path."
        )
    turn = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer(text, add_special_tokens=False)["input_ids"]
    return ids


def generate(model: Any, tokenizer: Any, config: GenerateConfig, seed: int) -> list[str]:
    """A continuation of each prompt, up to the end-of-text token."""
    return texts_of(generate_tokens(model, tokenizer, config, seed), tokenizer)


def generate_tokens(
    model: Any, tokenizer: Any, config: GenerateConfig, seed: int
) -> list[list[int]]:
    prompts = encode_prompts(config, tokenizer, None)
    return continue_tokens(model, prompts, config, seed, len(tokenizer), tokenizer.eos_token_id)


def texts_of(written: list[list[int]], tokenizer: Any) -> list[str]:
    return [tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in written]


def continue_tokens(
    model: Any,
    prompts: list[list[int]],
    config: GenerateConfig,
    seed: int,
    known_tokens: int,
    end: int | None,
    watch: Callable[[int], None] | None = None,
) -> list[list[int]]:
    """The tokens that follow each prompt, before `end`. Ids from `known_tokens` on are padding."""
    if not prompts:
        return []
    uniforms = torch.rand(
        (config.max_new_tokens, len(prompts)), generator=torch.Generator().manual_seed(seed)
    )
    with evaluating(model):
        stepper = _stepper(model, config, known_tokens)
        return decode(model, stepper, prompts, uniforms, end, config.compile, watch)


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
        plain = head.bias is None and find_rule(model, head) == LogitRule()
    except UnsupportedModelError:
        plain = False
    return fused if plain else stored
