"""The `model` block. Its keys mirror MindSpeed-MM's, so that such a block loads as it is."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from megaplug.config.checking import Section, option

LOSS_TYPES = ("raw", "default", "token_loss", "per_token_loss", "per_sample_loss")
ATTENTION_KERNELS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "native-sparse")


@dataclass
class LossArguments(Section):
    loss_type: str | None = option("raw", choices=LOSS_TYPES)
    router_aux_loss_coef: float = option(0.0, at_least=0)
    _: KW_ONLY
    router_aux_loss_type: str = option("model", choices=("model", "per_router"))
    router_bias_update_rate: float = option(0.0, at_least=0, at_most=1)
    z_loss_coef: float = option(0.0, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.loss_type = self.loss_type or "raw"


@dataclass
class ChunkLossPlanConfig(Section):
    apply_module: str = "lm_head"
    chunk_size: int = option(1024, at_least=1)


@dataclass
class ModelArguments(Section):
    model_name_or_path: str | None = None
    _: KW_ONLY
    model_id: str | None = None
    trust_remote_code: bool = False
    attn_implementation: str = option("flash_attention_2", choices=ATTENTION_KERNELS)
    freeze: list[str] = field(default_factory=list)
    loss_cfg: LossArguments = field(default_factory=LossArguments)
    enable_chunk_loss: bool = False
    chunkloss_plan: ChunkLossPlanConfig = field(default_factory=ChunkLossPlanConfig)
    scratch_config: dict[str, Any] = field(default_factory=dict)
    tokenizer_name_or_path: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_name_or_path:
            self.model_name_or_path = os.path.expanduser(self.model_name_or_path)
            self.model_id = self.model_id or os.path.basename(
                os.path.abspath(self.model_name_or_path)
            )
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
        return "num_hidden_layers" in self.extra

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Keys of any other name go to `extra`, which overrides the model's own config."""
        known = {item.name for item in dataclasses.fields(cls)}
        arguments = cls(**{key: value for key, value in values.items() if key in known})
        others = {str(key): value for key, value in values.items() if key not in known}
        arguments.extra = {**arguments.extra, **others}
        return arguments
