"""Token sequences that have no file behind them."""

import numpy as np

from megaplug.data.sequences import TABLE_ENTRY, TokenSequences


def in_memory(sequences):
    return TokenSequences([], np.zeros(0, TABLE_ENTRY), 0, sequences)
