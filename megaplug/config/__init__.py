"""The typed configuration. Nothing here imports torch or Hydra; docs/configuration.md lists it."""

from megaplug.config.gateskip import GateSkipConfig
from megaplug.config.job import (
    CheckpointConfig,
    DataConfig,
    EvalConfig,
    ExportConfig,
    GenerateConfig,
    JobConfig,
    OptimConfig,
    ParallelConfig,
    TrainConfig,
    WandbConfig,
)
from megaplug.config.model import ChunkLossPlanConfig, LossArguments, ModelArguments
from megaplug.config.throttle import ThrottleConfig

__all__ = [
    "CheckpointConfig",
    "ChunkLossPlanConfig",
    "DataConfig",
    "EvalConfig",
    "ExportConfig",
    "GateSkipConfig",
    "GenerateConfig",
    "JobConfig",
    "LossArguments",
    "ModelArguments",
    "OptimConfig",
    "ParallelConfig",
    "ThrottleConfig",
    "TrainConfig",
    "WandbConfig",
]
