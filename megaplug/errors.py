"""The errors that a user can mend. The commands print them as one message, without a traceback."""

import importlib
import traceback
from typing import Any

# In characters: a full pipe would block the rank that writes its report there.
_LONGEST_CAUSE, _LONGEST_TRACE = 500, 6000


class MegaplugError(Exception):
    """Base of every error whose message is meant for the user."""


class ConfigError(MegaplugError, ValueError):
    """A key is unknown, or its value is not allowed."""


class DataError(MegaplugError, ValueError):
    """Text cannot be found, read or used."""


class ModelError(MegaplugError):
    """A model, its tokenizer or its gates cannot be loaded."""


class UnsupportedModelError(ModelError):
    """A model is built in a way that a technique would get wrong."""


class TrainingError(MegaplugError):
    """Training cannot go on."""


class NotFiniteError(TrainingError):
    """Too many steps in a row had a loss or a gradient that was not finite."""


class StepTooLargeError(TrainingError):
    """Memory has run out where a smaller micro-batch takes less, and gives the same result."""


class DivergedError(TrainingError):
    """Training has made the model useless."""


class CheckpointError(TrainingError):
    """A checkpoint cannot be written, or read."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not all as they were written."""


class ExportError(MegaplugError):
    """A model has no exact GGUF form, or llama.cpp disagrees with the file."""


class TelemetryError(MegaplugError):
    """The GPU's sensors cannot be read."""


class ControlError(MegaplugError):
    """The GPU's power limit or clocks cannot be read, set or put back."""


class Stopped(KeyboardInterrupt):
    """A signal has ended the command. It is no Exception, so that nothing takes it for a fault."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def described_failure(rank: int, error: Exception) -> str:
    """For another process to show. The traceback follows an empty line."""
    cause = f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE]
    trace = "".join(traceback.format_exception(error))[-_LONGEST_TRACE:]
    return f"Rank {rank} has failed with {cause}\n\n{trace}"


def import_extra(module: str, extra: str, user: str) -> Any:
    """A module that only one of megaplug's extras installs, for the key or command `user`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{user} needs {error.name}, which is not installed. Install megaplug with its "
            f"{extra} extra: in a checkout, pip install '.[{extra}]'."
        ) from None


def refuse_newer_format(where: object, found: int, known: int, error: type[MegaplugError]) -> None:
    if found > known:
        raise error(
            f"{where} has format version {found}, and this release reads up to {known}. "
            "Upgrade megaplug."
        )
