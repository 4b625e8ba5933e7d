"""The text that an export is made with. None of it is the text that its scores are reported on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from megaplug.base.causal_lm import CausalLM
from megaplug.data.general import general_sequences
from megaplug.data.sequences import TokenSequence, TokenSequences
from megaplug.jobs.context import JobContext, max_positions

# Of each kind of text. Two forms of one model are scored on the same tokens, so few are enough.
CHOOSING_TOKENS = {"cpu": 1024, "cuda": 16384}
CALIBRATING_TOKENS = {"cpu": 2048, "cuda": 32768}
LONGEST = 4096  # tokens of a calibrating sequence, since its logits are held whole


@dataclass(frozen=True)
class ExportTexts:
    own: Sequence[TokenSequence]  # the user's training data, less what is kept to choose on
    choosing: list[list[TokenSequence]]  # a sample of the user's data if there is any, and general
    calibrating: list[TokenSequence]  # for the importance of each weight
    digest: str

    @classmethod
    def of(
        cls, context: JobContext, data: TokenSequences | None, model: CausalLM, device: torch.device
    ) -> "ExportTexts":
        few, more = CHOOSING_TOKENS[device.type], CALIBRATING_TOKENS[device.type]
        seq_len, vocab_size = context.job.data.seq_len, model.config.vocab_size
        shape = context.tokenizer, min(seq_len, max_positions(model) or seq_len)
        choosing = [general_sequences("choosing", *shape, few, vocab_size)]
        calibrating = general_sequences("calibrating", *shape, more, vocab_size)
        if data is None:
            return cls([], choosing, calibrating, "")
        lengths = data.table["length"]  # without any sequences that a model has written
        order = np.random.default_rng(0).permutation(len(lengths))
        count = min(int(lengths[order].cumsum().searchsorted(few)) + 1, -(-len(order) // 10))
        chosen, rest = order[:count], order[count:] if count < len(order) else order
        sample = rest[: lengths[rest].clip(max=LONGEST).cumsum().searchsorted(more) + 1]
        own = _Selection(data, np.concatenate([rest, np.arange(len(lengths), len(data))]))
        choosing.insert(0, [data[at] for at in chosen])
        calibrating += [data[at][:LONGEST] for at in sample]
        return cls(own, choosing, calibrating, data.digest())


class _Selection(Sequence[TokenSequence]):
    """Some of a corpus's sequences, which are read only when they are asked for."""

    def __init__(self, data: TokenSequences, places: np.ndarray) -> None:
        self._data, self._places = data, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> TokenSequence:  # type: ignore[override]
        return self._data[int(self._places[index])]
