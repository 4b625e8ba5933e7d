"""The model that a recovery is distilled from, and that writes its text."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from megaplug.attachment import model_folder
from megaplug.data.sequences import TokenSequence
from megaplug.export.saved import SavedModel
from megaplug.jobs.build import open_model
from megaplug.jobs.context import JobContext
from megaplug.jobs.recovery import choosing, training
from megaplug.jobs.recovery.writing import write_text
from megaplug.jobs.teacher import teacher_context
from megaplug.models.io.meta_model import MetaModel
from megaplug.models.placing import place

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Teacher:
    context: JobContext  # whose model it is
    gateless: SavedModel | None = None  # the student's own form, if it is no more than that

    @classmethod
    def chosen(
        cls,
        context: JobContext,
        run: JobContext | None,
        whole: SavedModel,
        texts: choosing.Texts,
        device: torch.device,
    ) -> "Teacher":
        """`run` has trained the model, and `whole` is its best form without gates."""
        if not (options := context.job.export).steps:
            return cls(context, whole)
        if options.keeps_teacher and run is not None and run.distill.weight:
            name = run.distill.teacher or "the model that the run began with"
            log.info("The recovery's teacher is %s.", name)
            return cls(teacher_context(run))
        why = ", since it was not trained with one here" * options.keeps_teacher
        log.info("The recovery's teacher is the model itself%s.", why)
        # A short run's gates can do more harm than good, and the student must not learn that.
        if model_folder.saved_gates(whole.arguments):
            gateless = choosing.losses_of(context, whole, texts, device)
            model = context.model_on(device)
            gated = [one.loss for one in choosing.scores_of(context, model, texts, device)]
            if sum(gated) < sum(gateless):
                return cls(context)
        return cls(context, whole)

    def open(self) -> MetaModel:
        context = self.context
        if self.gateless is not None:
            return training.open_gateless(context, self.gateless, context.dtype)
        return open_model(context.job.model, context.tokenizer, context.dtype, context.attention)

    def write(
        self, count: int, words_from: Sequence[TokenSequence], device: torch.device
    ) -> np.ndarray:
        model = self.context.load_model(self.context.dtype)
        if self.gateless is not None:
            self.gateless.apply_to(model)
        tokens = write_text(self.context, place(model, device), count, words_from)
        del model
        gc.collect()
        torch.cuda.empty_cache()  # the caches are of a size that training has no use for
        return tokens
