"""The decode loop, written so that one CUDA graph is a whole step.

For one token, launching the kernels takes longer than running them. So the loop keeps its state on
the device, in tensors of fixed shapes. The first steps run eagerly, and the rest replay a graph. A
model that cannot use a static cache, or makes the host wait, runs every step eagerly.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from megaplug.base import cuda_graphs
from megaplug.base.causal_lm import CausalLM
from megaplug.errors import UnsupportedModelError
from megaplug.gateskip.gates import gates_of
from megaplug.models.fast import backends, linears
from megaplug.models.fast.compiling import compile_forward
from megaplug.models.modes import overriding
from megaplug.models.structure import cache_argument, cache_in, find_blocks

log = logging.getLogger(__name__)

# Takes the model's inputs and (batch,) uniforms; returns the model's output and (batch,) tokens.
Stepper = Callable[[dict[str, Any], Tensor], tuple[Any, Tensor]]

CACHE_STEP = 64
STOP_CHECK_STEPS = 16  # graphed steps between two checks of whether all sequences have ended
EAGER_STEPS = 2  # one that compiles, and one that is checked for host syncs


def decode(
    model: CausalLM,
    stepper: Stepper,
    prompts: list[list[int]],
    uniforms: Tensor,
    stops: Sequence[int],
    compile: bool,
    on_step: Callable[[int], None] | None = None,
    warm_up: bool = False,
    on_tokens: Callable[[list[int]], None] | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, before any of `stops`. `uniforms` is (most new tokens, batch).

    Between steps, `on_step` is told how many are done or queued. With `warm_up` it takes only the
    first few steps, which compile all that the same call will need. `on_tokens` gets each step's
    tokens, for which the host then waits. What it raises ends the decoding cleanly.
    """
    attention = model.config._attn_implementation
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    like_sdpa = attention == "sdpa" or (attention.startswith("flash") and not capped)
    static = backends.mixes_by_attention_alone(model) and (like_sdpa or attention == "eager")
    kernel = backends.DECODING if static and like_sdpa else None
    on_gpu = model.device.type == "cuda"
    with ExitStack() as stack:
        stack.enter_context(backends.using(model, kernel))
        if on_gpu:
            stack.enter_context(cuda_graphs.side_stream(model.device))
        state = _State(model, stepper, prompts, uniforms, stops, static)
        state.step()
        if static and len(state.cache.layers) != state.layers:
            raise UnsupportedModelError(
                "This model adds layers to its cache, so it cannot generate."
            )
        for context in _decode_contexts(model, len(prompts), static, compile):
            stack.enter_context(context)
        if compile and static:
            stack.enter_context(_compiled_blocks(model, state.cache))

        step, check_every, is_capturable = state.step, 1, False
        for done in range(1, len(uniforms))[: EAGER_STEPS + 1 if warm_up else None]:
            if on_step is not None:
                on_step(done)
            if on_tokens is not None:
                on_tokens(state.generated[done - 1].tolist())
            if stops and done % check_every == 0 and state.ended.all():
                break
            if on_gpu and done == EAGER_STEPS:
                _, is_capturable = cuda_graphs.rehearse(step)
                continue
            if on_gpu and done == EAGER_STEPS + 1:
                if static and is_capturable:
                    step, check_every = cuda_graphs.capture(step)[1].replay, STOP_CHECK_STEPS
                else:
                    log.info("Generating without a CUDA graph: this model's step cannot be one.")
            step()
        else:
            if on_tokens is not None:
                on_tokens(state.generated[int(state.count) - 1].tolist())
        sequences: list[list[int]] = state.generated[: int(state.count)].T.tolist()
    return [[*itertools.takewhile(lambda token: token not in stops, ids)] for ids in sequences]


def _decode_contexts(
    model: CausalLM, batch_size: int, static: bool, compile: bool
) -> Iterator[AbstractContextManager[None]]:
    """Yields the contexts that speed up the steps after the prompt's."""
    if (gates := gates_of(model)) is not None:
        yield gates.continuing(batch_size)
        if compile and model.device.type == "cpu":  # there the host skips, and compiled code cannot
            yield gates.masking()
    elif static and batch_size == 1 and linears.kernels_supported(model.device, model.dtype):
        yield linears.using_one_token_kernels(model)


class _State:
    """Prompts are padded on the left, so that all sequences write the same slot of the cache."""

    def __init__(
        self,
        model: CausalLM,
        stepper: Stepper,
        prompts: list[list[int]],
        uniforms: Tensor,
        stops: Sequence[int],
        static: bool,
    ) -> None:
        self._stepper, self._cache_name = stepper, cache_argument(model)
        self._length = longest = max(map(len, prompts))
        capacity = -(-(longest + len(uniforms)) // CACHE_STEP) * CACHE_STEP
        padded = [[0] * (longest - len(prompt)) + prompt for prompt in prompts]
        self._tokens = torch.tensor(padded, device=model.device)
        starts = self._tokens.new_tensor([longest - len(prompt) for prompt in prompts])[:, None]
        slots = torch.arange(capacity, device=model.device) - starts
        # Slots not yet written count as real. The causal mask hides them.
        self._mask, self._positions = (slots >= 0).long(), slots[:, :longest].clamp(min=0)
        self._uniforms, self._static = uniforms.to(model.device), static
        self.layers = layers = model.config.get_text_config().num_hidden_layers if static else 0
        self.cache: Any = (
            Cache(layers=[StaticLayer(capacity) for _ in range(layers)]) if static else None
        )
        self.generated = torch.zeros_like(self._uniforms, dtype=torch.int64)
        self.count = self._tokens.new_zeros(1)
        self.ended = self._tokens.new_zeros(len(prompts), dtype=torch.bool)
        self._stops, self._prompted = self._tokens.new_tensor(stops), False

    def step(self) -> None:
        """Draws a token for each sequence. After the prompts, tensors change only in place."""
        whole_mask = self._static and self._prompted
        inputs = {
            "input_ids": self._tokens,
            "attention_mask": self._mask if whole_mask else self._mask[:, : self._length],
            "position_ids": self._positions,
            "use_cache": True,
            self._cache_name: self.cache,
        }
        output, drawn = self._stepper(inputs, self._uniforms.index_select(0, self.count)[0])
        if not self._static:
            self.cache, self._length = cache_in(output), self._length + 1
        if not self._prompted:
            last = (part[:, -1:].clone() for part in (self._tokens, self._positions))
            (self._tokens, self._positions), self._prompted = last, True
        self.generated.index_copy_(0, self.count, drawn[None])
        self._tokens.copy_(drawn[:, None])
        self._positions += 1
        self.count += 1
        self.ended |= (drawn[:, None] == self._stops).any(dim=1)


@contextmanager
def _compiled_blocks(model: CausalLM, cache: Any) -> Iterator[None]:
    """Compiles the blocks, and hands each its own layer of the cache. Looking the layer up by
    number would make every block's code a different one."""

    def run(forward: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(
            *(layer if value is cache else value for value in args),
            **{name: layer if value is cache else value for name, value in kwargs.items()},
        )

    with ExitStack() as stack:
        for block, layer in zip(find_blocks(model)[1], cache.layers, strict=True):
            forward = functools.partial(run, compile_forward(block.forward, inference=True), layer)
            stack.enter_context(overriding(block, "forward", forward))
        yield
