"""Has the teacher write the text that it is distilled on, so that recovery needs no data.

A document starts from one word. A chat starts from the opening of a user's turn: a chat model then
writes a question of the kind that it was trained on, and afterwards its own answer.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.config import GenerateConfig
from megaplug.data.sequences import TokenSequence, encode_opening, ids_of
from megaplug.data.stops import stop_ids
from megaplug.data.templates import Template
from megaplug.evaluation.generation import continue_tokens
from megaplug.jobs.context import JobContext
from megaplug.jobs.synthetic_data import WORTH_COMPILING_SEQUENCES, generating_batch_size
from megaplug.training.acceleration import should_compile

log = logging.getLogger(__name__)

TEMPERATURE = 1.0  # the teacher's own distribution, rare words included
QUESTION_SHARE = 0.25  # of a sequence, at most
PADDING = -1
_MARKER = "QUESTION"


def write_text(
    context: JobContext, model: CausalLM, count: int, words_from: Sequence[TokenSequence]
) -> np.ndarray:
    """(count, seq_len) tokens, with PADDING after each sequence. Every rank must call it."""
    job, tokenizer, seq_len = context.job, context.tokenizer, context.job.data.seq_len
    chats = count // 2 if tokenizer.chat_template else 0
    what = f"{count - chats:,} documents" + f" and {chats:,} chats" * bool(chats)
    log.info("The teacher writes %s to recover on.", what)
    random = np.random.default_rng([job.train.seed, distributed.rank()])
    words = np.concatenate([ids_of(sequence)[1:] for sequence in words_from])
    opening = [
        token for token in encode_opening(tokenizer, "a")[:1] if token == tokenizer.bos_token_id
    ]
    mine = np.arange(count)[distributed.rank() :: distributed.world_size()]
    write = _Writer(context, model, count, random)

    words = random.choice(words, (mine >= chats).sum())
    if job.export.gates == "prune":  # which removes whatever its text leaves idle, such as sums
        words[1::2] = random.integers(len(tokenizer), size=len(words) // 2)
    starts = [[*opening, int(word)] for word in words]
    sequences = write.chats(len(mine) - len(starts)) + write.to_full_length(starts)
    tokens = np.zeros((count, seq_len), np.int32)
    for at, sequence in zip(mine, sequences, strict=True):
        tokens[at] = [*sequence, *[PADDING] * seq_len][:seq_len]
    return distributed.all_reduce_sum(torch.from_numpy(tokens)).numpy()


class _Writer:
    def __init__(self, context: JobContext, model: CausalLM, count: int, random: Any) -> None:
        self._model, self._tokenizer, self._random = model, context.tokenizer, random
        self._seq_len = context.job.data.seq_len
        self._batch_size = generating_batch_size(model, self._seq_len)
        may_compile = should_compile(context.job.train, model.device, context.dtype)
        self._compile = may_compile and count >= WORTH_COMPILING_SEQUENCES

    def chats(self, count: int) -> list[list[int]]:
        if not count:
            return []
        stops = stop_ids(self._tokenizer, self._model.generation_config.eos_token_id)
        opening = self._encode(self._prompt(_MARKER).partition(_MARKER)[0].rstrip(" "))
        room = max(1, int(QUESTION_SHARE * (self._seq_len - len(opening))))
        questions = self._continue([opening[-self._seq_len // 2 :]] * count, room, stops)
        texts = self._tokenizer.batch_decode(questions, skip_special_tokens=True)
        prompts = [
            self._encode(self._prompt(text.strip()))[-3 * self._seq_len // 4 :] for text in texts
        ]
        return self.to_full_length(prompts, stops)

    def to_full_length(
        self, prompts: list[list[int]], stops: Sequence[int] = ()
    ) -> list[list[int]]:
        """Without `stops`, a sequence goes on past the end of one document into the next."""
        room = max(1, self._seq_len - max(map(len, prompts), default=0))
        written = self._continue(prompts, room, stops)
        return [
            [*prompt, *rest, *stops[: len(rest) < room]]
            for prompt, rest in zip(prompts, written, strict=True)
        ]

    def _continue(
        self, prompts: list[list[int]], most: int, stops: Sequence[int]
    ) -> list[list[int]]:
        config = GenerateConfig([], most, TEMPERATURE, min_p=0, compile=self._compile)
        written = []
        for start in range(0, len(prompts), self._batch_size):
            batch, seed = (
                prompts[start : start + self._batch_size],
                int(self._random.integers(2**62)),
            )
            written += continue_tokens(
                self._model, batch, config, seed, len(self._tokenizer), stops
            )
        return written

    def _prompt(self, question: str) -> str:
        turn = {"role": "user", "content": question}
        return Template(self._tokenizer).render([turn], None, {}, prompt=True)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return ids
