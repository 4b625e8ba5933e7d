"""Turns `train.epochs` into steps, which takes the size of the training data."""

import dataclasses
import math

from megaplug.config import JobConfig
from megaplug.config.job import AUTO_EPOCHS, AUTO_LEAST_STEPS
from megaplug.data.corpus import build_corpus
from megaplug.jobs.context import check_seq_len, make_context
from megaplug.jobs.training_data import pools_of
from megaplug.reporting.console import show_progress
from megaplug.reporting.run_folder import RunFolder


def is_sized_by_data(job: JobConfig) -> bool:
    return job.train.epochs is not None or job.train.steps is None


def steps_for(job: JobConfig, folder: RunFolder) -> int:
    """It writes nothing but the token cache, which the run then reads."""
    context, meta_model = make_context(job, folder)
    check_seq_len(job.data.seq_len, meta_model)
    train = build_corpus(job.data, context.tokenizer, show_progress).train
    sequences = sum(map(len, pools_of(train, job.data))) + context.synthetic_sequences
    steps = math.ceil(
        round((job.train.epochs or AUTO_EPOCHS) * sequences / job.train.batch_size, 6)
    )
    return max(steps, 1 if job.train.epochs else AUTO_LEAST_STEPS)


def with_steps(job: JobConfig, steps: int) -> JobConfig:
    return dataclasses.replace(job, train=dataclasses.replace(job.train, steps=steps))
