"""The job context: what every command works out about its job before any weights load."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from megaplug.attachment import model_folder
from megaplug.attachment.attach import attach
from megaplug.attachment.handle import Handle
from megaplug.base.causal_lm import CausalLM
from megaplug.base.stopwatch import Stopwatch
from megaplug.config import (
    ChunkLossPlanConfig,
    DistillConfig,
    GenerateConfig,
    JobConfig,
    LossArguments,
    ModelArguments,
)
from megaplug.data.batches import Batch, micro_batches
from megaplug.data.corpus import training_texts
from megaplug.data.sequences import TokenSequence
from megaplug.data.tokenizer import fit_tokenizer, pattern_for
from megaplug.errors import ConfigError, DataError
from megaplug.evaluation.generation import encode_prompts
from megaplug.launch.launcher import local_device
from megaplug.models.fast import native_sparse
from megaplug.models.fast.attention import usable_attention
from megaplug.models.io import loading
from megaplug.models.io.context_length import CONTEXT, ROPE, advice_for
from megaplug.models.placing import place
from megaplug.reporting.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobContext:
    """A job, checked against its model and this machine."""

    job: JobConfig
    folder: RunFolder
    tokenizer: Any
    dtype: torch.dtype
    attention: str
    micro_batch_size: int
    is_sparse: bool = False  # whether it has our native-sparse, beside a dense `attention`
    # Only a training job has these.
    distill: DistillConfig = field(default_factory=lambda: DistillConfig(weight=0))
    special_tokens: Sequence[int] = ()  # those that the training text has
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def batches(self, sequences: Sequence[TokenSequence], device: torch.device) -> list[Batch]:
        return micro_batches(sequences, self.micro_batch_size, device, self.job.data.seq_len)

    @property
    def synthetic_sequences(self) -> int:
        """How many the model writes for itself to train on. A new model has nothing to write."""
        writes = self.job.gateskip.enabled and not self.job.model.from_scratch
        return self.job.gateskip.generated_rows if writes else 0

    @property
    def chunk_loss(self) -> ChunkLossPlanConfig | None:
        return self.job.model.chunkloss_plan if self.job.model.enable_chunk_loss else None

    @property
    def scoring_loss(self) -> LossArguments:
        """Perplexity has no use for the model's own loss, so that is not asked for."""
        return dataclasses.replace(self.job.model.loss_cfg, loss_type="default")

    def attach_to_score(self, model: CausalLM) -> Handle:
        return attach(model, chunk_loss=self.chunk_loss, loss=self.scoring_loss)

    def load_model(self, dtype: torch.dtype, attention: str | None = None) -> CausalLM:
        """The job's model on the CPU, with the gates that it was saved with, if any."""
        return load_model(self.job.model, self.tokenizer, dtype, attention or self.attention)

    def model_on(self, device: torch.device) -> CausalLM:
        """The same for inference on a device, which it need not fit on."""
        return place(self.load_model(self.dtype), device)

    def save_derived(self, model: CausalLM, folder: Path, casts: bool = True) -> None:
        """Saves a model that was made from the job's, and so has seen the same text."""
        save_dtype = self.job.train.save_dtype if casts else None
        model_folder.save_derived(model, folder, self.tokenizer, self.job.model, save_dtype)

    def with_job(self, **blocks: Any) -> "JobContext":
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **blocks))

    def with_model_at(self, path: Path) -> "JobContext":
        keys: dict[str, Any] = {"tokenizer_name_or_path": None, "extra": {}}
        model = dataclasses.replace(self.job.model, model_name_or_path=str(path), **keys)
        return self.with_job(model=model)


def make_context(
    job: JobConfig, folder: RunFolder, world_size: int = 1
) -> tuple[JobContext, CausalLM]:
    """Returns the context, and the model on the meta device for further checks."""
    config = loading.load_config(job.model)
    meta_model = loading.build_meta_model(job.model, config)
    tokenizer = _tokenizer(job, config)
    if job.model.from_scratch:
        loading.fit_to_tokenizer(config, tokenizer)
        meta_model = loading.build_meta_model(job.model, config)
    device = local_device()
    dtype = _compute_dtype(job.train.precision, device)
    attention = usable_attention(job.model.attn_implementation, meta_model, device, dtype)
    per_rank = -(-job.train.batch_size // world_size)
    micro_batch_size = min(job.train.micro_batch_size or per_rank, per_rank)
    is_sparse = native_sparse.is_ours(job.model.attn_implementation)
    context = JobContext(job, folder, tokenizer, dtype, attention, micro_batch_size, is_sparse)
    return context, meta_model


def load_model(
    arguments: ModelArguments, tokenizer: Any, dtype: torch.dtype, attention: str
) -> CausalLM:
    config = loading.load_config(arguments)
    if arguments.from_scratch:
        loading.fit_to_tokenizer(config, tokenizer)
        return loading.build_new(arguments, config, dtype, attention)
    model = loading.load_weights(arguments, config, dtype, attention)
    model_folder.restore_gates(model, arguments)
    return model


def max_positions(model: CausalLM) -> int | None:
    return getattr(model.config, "max_position_embeddings", None)


def check_seq_len(seq_len: int, meta_model: CausalLM, whose: str = "model") -> None:
    if (limit := max_positions(meta_model)) is not None and seq_len > limit:
        raise ConfigError(
            f"data.seq_len cannot be {seq_len}. Allowed: at most the {whose}'s context, {limit}."
            + advice_for(seq_len, meta_model.config) * (whose == "model")
        )


def check_extension(seq_len: int, arguments: ModelArguments) -> None:
    """A larger number in the config does not teach a trained model's RoPE any new positions."""
    changes_rope = any("rope" in key for key in arguments.extra)
    if CONTEXT not in arguments.extra or changes_rope or arguments.from_scratch:
        return
    saved = loading.load_config(dataclasses.replace(arguments, extra={}))
    if getattr(saved, ROPE, None) and seq_len > (limit := getattr(saved, CONTEXT)):
        raise ConfigError(
            f"data.seq_len cannot be {seq_len}: model.{CONTEXT} alone does not extend the model's "
            f"context of {limit}.{advice_for(seq_len, saved)}"
        )


def check_token_ids(highest: int, meta_model: CausalLM) -> None:
    if highest >= (known := meta_model.get_input_embeddings().num_embeddings):
        raise DataError(
            f"The tokenizer gives token {highest}, but the model's embedding has {known} rows. "
            "Use the model's own tokenizer."
        )


def check_prompts(config: GenerateConfig, tokenizer: Any, meta_model: CausalLM) -> None:
    limit = max_positions(meta_model)
    for prompt in encode_prompts(config, tokenizer):
        check_token_ids(max(prompt, default=0), meta_model)
        if limit is not None and len(prompt) + config.max_new_tokens > limit:
            raise ConfigError(
                f"generate.max_new_tokens cannot be {config.max_new_tokens}: a prompt has "
                f"{len(prompt)} tokens, and the model's context is {limit}."
            )


def _tokenizer(job: JobConfig, config: Any) -> Any:
    arguments = job.model
    if arguments.from_scratch and not arguments.tokenizer_name_or_path:
        log.info("Fitting a tokenizer of up to %d tokens to the training text.", config.vocab_size)
        as_k2 = job.export.architecture == "k2-horizon"
        pattern = pattern_for("k2_horizon" if as_k2 else config.model_type)
        return fit_tokenizer(training_texts(job.data), config.vocab_size, pattern)
    return loading.load_tokenizer(arguments, config)


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        precision = "bf16" if native else "fp32"
    return torch.float32 if precision == "fp32" else torch.bfloat16
