"""Which part of a text is held out. A model's folder keeps this, so that no later command scores
the model on the rest."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from megaplug.data.cache import Cached
from megaplug.data.rows import Rows
from megaplug.errors import DataError, refuse_newer_format

FILE, FORMAT_VERSION = "training-data.json", 1
MOST_FILES = 1000


@dataclass(frozen=True)
class Split:
    """It names only whole files and texts, so it tells no one which records those hold."""

    identities: list[str]  # see `identities_of`
    last_document: int | None = None  # the documents with digests up to this are held out
    first_token: int | None = None  # or else the rows that start at this token or after it

    @classmethod
    def of(cls, text: Cached, identities: list[str], share: float) -> "Split":
        if len(chosen := held_out_documents(text.digests, share)):
            return cls(identities, last_document=int(chosen[-1]))
        if not share:
            return cls(identities)
        last_rows = text.rows.table[-max(1, round(share * len(text.rows))) :]
        return cls(identities, first_token=int(last_rows["start"][0]))

    def shares_text_with(self, identities: Sequence[str]) -> bool:
        return not set(self.identities).isdisjoint(identities)

    def holds_out(self, rows: Rows, identities: Sequence[str]) -> npt.NDArray[np.bool_]:
        """For each row of a text that it shares, whether that is sure not to be trained on."""
        held = np.zeros(len(rows), bool)
        if self.last_document is not None:
            held = rows.table["document"] <= self.last_document
        elif self.first_token is not None and identities[0] == self.identities[0]:
            held = rows.table["start"] >= self.first_token
        return held


def held_out_documents(digests: Any, share: float) -> Any:
    """Chosen by content, so seed and file order change nothing, and copies stay on one side."""
    distinct = np.unique(digests)
    return distinct[: int(share * len(distinct))]


def identities_of(text: Cached, files: Sequence[Sequence[str]]) -> list[str]:
    """Digests of a text's documents in their order, of their set, and of each (kind, digest)."""
    whole = [hashlib.sha256(one.tobytes()) for one in (text.digests, np.unique(text.digests))]
    digests = [one.hexdigest() for one in whole] + [digest for _, digest in files[:MOST_FILES]]
    return [digest[:16] for digest in digests]


def write_splits(splits: Sequence[Split]) -> bytes:
    content = {"format_version": FORMAT_VERSION, "splits": [*map(dataclasses.asdict, splits)]}
    return (json.dumps(content, indent=2) + "\n").encode()


def read_splits(record: bytes, file: str) -> list[Split]:
    try:
        content = json.loads(record)
        refuse_newer_format(file, content["format_version"], FORMAT_VERSION, DataError)
        return [Split(**split) for split in content["splits"]]
    except DataError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{file} is damaged: {error!r}") from None
