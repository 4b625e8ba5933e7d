"""The typed configuration. Nothing here imports torch or Hydra.

The text under each field is its entry in docs/reference.md. `make docs` writes that page.
"""

from megaplug.config.distill import DistillConfig
from megaplug.config.export import ExportConfig
from megaplug.config.gateskip import GateSkipConfig
from megaplug.config.job import (
    CheckpointConfig,
    DataConfig,
    EvalConfig,
    GenerateConfig,
    JobConfig,
    LoraConfig,
    OptimConfig,
    ParallelConfig,
    TrainConfig,
    WandbConfig,
)
from megaplug.config.model import ChunkLossPlanConfig, LossArguments, ModelArguments
from megaplug.config.native_sparse import NativeSparseConfig
from megaplug.config.throttle import ThrottleConfig

__all__ = [
    "CheckpointConfig",
    "ChunkLossPlanConfig",
    "DataConfig",
    "DistillConfig",
    "EvalConfig",
    "ExportConfig",
    "GateSkipConfig",
    "GenerateConfig",
    "JobConfig",
    "LoraConfig",
    "LossArguments",
    "ModelArguments",
    "NativeSparseConfig",
    "OptimConfig",
    "ParallelConfig",
    "ThrottleConfig",
    "TrainConfig",
    "WandbConfig",
]
