"""Works out what a job's export will be, and tells the user, before any weights load."""

import logging

from megaplug.base.causal_lm import CausalLM
from megaplug.config import ExportConfig
from megaplug.errors import ConfigError, ExportError
from megaplug.export import narrowing, pruning
from megaplug.export.gguf import architectures
from megaplug.export.gguf.vocabulary import Vocabulary
from megaplug.jobs.context import JobContext
from megaplug.models.experts.routers import (
    ADDED_BIAS,
    find_routers,
    has_added_biases,
)
from megaplug.models.io.weight_files import WeightFiles
from megaplug.models.structure import find_branches

log = logging.getLogger(__name__)


def export_unsupported_reason(context: JobContext, meta_model: CausalLM) -> str | None:
    """Why the job's model has no GGUF, or None if it has. What the user can mend is an error."""
    options, config = context.job.export, meta_model.config
    added_biases = _gets_added_biases(context, meta_model)
    if options.format == "hf":
        if added_biases:
            raise ConfigError(
                f"export.format cannot be 'hf': this {config.model_type} model routes "
                "by selection biases, which transformers would ignore. Allowed: "
                "export.format=gguf, export.enabled=false, or training without "
                "model.loss_cfg.router_bias_update_rate."
            )
        return None
    try:
        choice = architectures.choose(config, "native", added_biases)
        vocabulary = Vocabulary.of(context.tokenizer, config.vocab_size)
    except ExportError as refusal:
        advice = "" if added_biases else ". export.format=hf writes a plain folder instead"
        return f"{refusal}{advice}"
    try:
        choice = architectures.choose(config, options.architecture, added_biases)
    except ExportError as refusal:
        raise ConfigError(
            f"export.architecture cannot be 'k2-horizon': {refusal}. Allowed: native, both."
        ) from None
    if options.gates == "prune" and choice.main.numbers_layers:
        raise ConfigError(
            f"export.gates cannot be 'prune': llama.cpp's {choice.main.name} tells a layer's kind "
            "from its number. Allowed: fold, or prune with export.format=hf."
        )
    _announce(choice, vocabulary)
    return None


def check_pruning(options: ExportConfig, model: CausalLM, budget: float | None) -> None:
    """`budget` is that of the model to be exported, or None if it has no gates."""
    if options.gates != "prune":
        if options.prune_share:
            raise ConfigError("export.prune_share needs export.gates=prune, with or without gates.")
        return
    config = model.config
    find_branches(model)
    if options.prune_layers and options.prune_share:
        raise ConfigError("export.prune_layers and export.prune_share cannot both be set.")
    if reason := pruning.unsupported_reason(config):
        raise ConfigError(f"export.gates cannot be 'prune': {reason}. Allowed: auto, fold, drop.")
    if not options.prune_layers and not pruning.share_to_remove(options, budget):
        raise ConfigError("export.gates=prune needs export.prune_share: this model skips nothing.")
    if narrowing.applies(options, config):
        narrowing.check_share(model, pruning.share_to_remove(options, budget))
        return
    layers = config.num_hidden_layers
    if not 0 < (count := pruning.layers_to_remove(options, config, budget)) < layers:
        raise ConfigError(
            f"export.gates=prune would remove {count} of {layers} layers. "
            f"Set export.prune_layers, from 1 to {layers - 1}."
        )


def _announce(choice: architectures.Choice, vocabulary: Vocabulary) -> None:
    if choice.why_not_native:
        log.warning(
            "The GGUF will be in the k2-horizon architecture, which only a recent llama.cpp runs: "
            "%s.",
            choice.why_not_native,
        )
    if choice.why_not_beside:
        log.info("There will be no K2-Horizon file: %s.", choice.why_not_beside)
    for note in (*choice.main.notes(), *vocabulary.gaps_in(choice.main.name)):
        log.warning("%s", note)


def _gets_added_biases(context: JobContext, meta_model: CausalLM) -> bool:
    """Whether the exported model will route by biases that its own class has no place for."""
    arguments = context.job.model
    if has_added_biases(meta_model):  # a training job's meta model is attached as the model will be
        return True
    if not find_routers(meta_model) or arguments.from_scratch:
        return False
    names = WeightFiles.at(str(arguments.model_name_or_path), meta_model.config).names
    return any(name.endswith(ADDED_BIAS) for name in names)
