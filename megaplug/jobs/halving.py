"""Finds a micro-batch that fits, by trying the command's ranks again with half of it."""

import dataclasses
import gc
import logging
from collections.abc import Callable

import torch

from megaplug.errors import StepTooLargeError
from megaplug.jobs.context import JobContext
from megaplug.jobs.run_setup import logging_if
from megaplug.launch import launcher

log = logging.getLogger(__name__)


def until_it_fits(context: JobContext, launch: Callable[[JobContext], None]) -> None:
    """Leaves a size that the user has set, and ranks that another program has started."""
    is_fixed = context.job.train.micro_batch_size or launcher.launched_externally()
    while True:
        try:
            return launch(context)
        except StepTooLargeError:
            if is_fixed or context.micro_batch_size == 1:
                raise
        gc.collect()  # only now has the error let go of the model
        torch.cuda.empty_cache()
        context = dataclasses.replace(context, micro_batch_size=-(-context.micro_batch_size // 2))
        with logging_if(True, context.folder):
            log.warning("Out of memory. Trying micro-batches of %d.", context.micro_batch_size)
