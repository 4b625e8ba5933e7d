"""Opens a command's run folder and its log."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import transformers

from megaplug.app.launch import is_first_process
from megaplug.config import JobConfig
from megaplug.reporting.console import logging_to
from megaplug.reporting.run_folder import RunFolder


@contextmanager
def claimed_folder(command: str, job: JobConfig, path: Path) -> Iterator[RunFolder]:
    """The run folder, which the first process keeps other runs out of until the command ends."""
    folder, first = RunFolder(path), is_first_process()
    folder.refuse_if_used()
    with folder.locked() if first else nullcontext():
        if first:
            folder.write_config(command, dataclasses.asdict(job))
        yield folder


@contextmanager
def logging_if(first: bool, folder: RunFolder) -> Iterator[None]:
    """Only the first process logs. The others would say the same."""
    transformers.logging.disable_progress_bar()
    if not first:
        transformers.logging.set_verbosity_error()
    with logging_to(folder.log if first else None):
        yield
