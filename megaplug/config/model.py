"""The `model` block. Its keys mirror MindSpeed-MM's, so that such a block loads as it is."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from megaplug.config.checking import Section, option
from megaplug.config.model_name import model_name
from megaplug.config.native_sparse import NativeSparseConfig
from megaplug.errors import ConfigError

LOSS_TYPES = ("raw", "default", "token_loss", "per_token_loss", "per_sample_loss")
ATTENTION_KERNELS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "native-sparse")
UNNAMED = "unnamed"
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")  # by architecture


@dataclass
class LossArguments(Section):
    loss_type: str | None = option("raw", choices=LOSS_TYPES)
    """How the cross-entropy is [normalized](configuration.md#loss-types) over tokens, micro-batches
    and ranks."""
    router_aux_loss_coef: float = option(0.0, at_least=0)
    """The weight of a MoE model's auxiliary [load balancing](routers.md) loss."""
    _: KW_ONLY
    router_aux_loss_type: str = option("model", choices=("model", "per_router"))
    """Which load balancing loss to use: the model's own formula, or one computed for each
    router."""
    router_bias_update_rate: float = option(0.0, at_least=0, at_most=1)
    """Load balancing without a loss: how far each step moves the experts' selection biases."""
    z_loss_coef: float = option(0.0, at_least=0)
    """The weight of the z-loss, which is the squared log-sum-exp of each target's logits."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.loss_type = self.loss_type or "raw"


@dataclass
class ChunkLossPlanConfig(Section):
    apply_module: str = "lm_head"
    """The module path of the LM head. The default also finds a head of another name."""
    chunk_size: int | None = option(None, at_least=1)
    """The tokens in one chunk of the loss. It changes memory and speed, and the result only by
    rounding. If null, it is from 1,024 to 8,192, as the GPU's memory allows."""


@dataclass
class ModelArguments(Section):
    model_name_or_path: str | None = None
    """The model's folder or hub id. A run's `model/` brings its gates with it."""
    _: KW_ONLY
    model_id: str | None = None
    """The model's name in the GGUF, W&B and the other outputs. If null, it is
    [found](model-folder.md#name-and-base) from the model's path, or is a new model's type."""
    trust_remote_code: bool = False
    """Lets the model's own Python code run. You are never prompted for this."""
    attn_implementation: str = option("flash_attention_2", choices=ATTENTION_KERNELS)
    """The attention kernel. A flash kernel that cannot run falls back to `sdpa`, and that to
    `eager`. `native-sparse` is for [long rows](long-context.md)."""
    native_sparse: NativeSparseConfig = field(default_factory=NativeSparseConfig)
    freeze: list[str] = field(default_factory=list)
    """The modules to freeze, as patterns over whole module names: `*` is any text, `?` one
    character, `{*}` an integer, and `{2-5}` an inclusive range. `embedding` is the input embedding
    of any model. A pattern that matches nothing is an error. A tied weight freezes in both its
    places, and gates never freeze."""
    loss_cfg: LossArguments = field(default_factory=LossArguments)
    enable_chunk_loss: bool = False
    """Chunked cross-entropy: saves memory by never storing the whole logits, and skips tokens
    without a target. It supports a head's bias, scale and soft cap, and refuses a model that does
    more to its logits."""
    chunkloss_plan: ChunkLossPlanConfig = field(default_factory=ChunkLossPlanConfig)
    scratch_config: dict[str, Any] = field(default_factory=dict)
    """The keys of a `config.json`, from which a model is built to [train from
    scratch](k2-horizon.md#from-scratch) when there is no path."""
    tokenizer_name_or_path: str | None = None
    """A tokenizer to use in place of the model's own."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Overrides of the model's own config. Any other key of this block lands here, as in
    `model.attention_dropout=0.1`. A key that the model's config lacks is an error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (given := self.native_sparse.given()) and self.attn_implementation != "native-sparse":
            raise ConfigError(
                f"native_sparse.{next(iter(given))} needs model.attn_implementation=native-sparse."
            )
        if self.model_name_or_path:
            self.model_name_or_path = os.path.expanduser(self.model_name_or_path)
            self.model_id = self.model_id or model_name(self.model_name_or_path) or UNNAMED
        elif self.from_scratch:
            self.model_id = self.model_id or str(self.scratch_config.get("model_type"))
        if self.tokenizer_name_or_path:
            self.tokenizer_name_or_path = os.path.expanduser(self.tokenizer_name_or_path)

    @property
    def from_scratch(self) -> bool:
        return bool(self.scratch_config) and not self.model_name_or_path

    @property
    def cut_short(self) -> bool:
        """Whether a checkpoint's last layers may be meant to go unused."""
        return not self.extra.keys().isdisjoint(_LAYER_COUNTS)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Keys of any other name go to `extra`, which overrides the model's own config."""
        known = {item.name for item in dataclasses.fields(cls)}
        arguments = cls(**{key: value for key, value in values.items() if key in known})
        others = {str(key): value for key, value in values.items() if key not in known}
        arguments.extra = {**arguments.extra, **others}
        return arguments
