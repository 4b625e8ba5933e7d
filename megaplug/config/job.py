"""The blocks that only the commands use, and the whole configuration of a job."""

from dataclasses import dataclass, field
from datetime import timedelta

from megaplug.config.checking import Rule, Section, option
from megaplug.config.gateskip import GateSkipConfig
from megaplug.config.model import ModelArguments
from megaplug.config.throttle import ThrottleConfig
from megaplug.errors import ConfigError

K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
_BUDGET = Rule(above=0, at_most=1)


@dataclass
class DataConfig(Section):
    train: str = "sotu"
    eval: str | None = None
    held_out_share: float = option(0.05, at_least=0, at_most=0.5)
    seq_len: int = option(512, at_least=2)
    text_field: str = "text"
    packing: bool = False
    prompt_field: str | None = None
    completion_field: str | None = None
    max_record_chars: int = option(50_000_000, at_least=1)
    cache_dir: str | None = None


@dataclass
class TrainConfig(Section):
    steps: int = option(1000, at_least=1)
    batch_size: int = option(8, at_least=1)
    micro_batch_size: int | None = option(None, at_least=1)
    seed: int = option(0, at_least=0, below=2**32)
    precision: str = option("auto", choices=("auto", "bf16", "fp32", "fp8"))
    compile: bool | None = None
    recompute: bool = False
    profile_steps: int = option(0, at_least=0)
    max_bad_steps: int = option(3, at_least=1)


@dataclass
class OptimConfig(Section):
    lr: float = option(1e-4, at_least=0)
    gate_lr: float = option(3e-3, at_least=0)
    beta1: float = option(0.9, at_least=0, below=1)
    beta2: float = option(0.95, at_least=0, below=1)
    weight_decay: float = option(0.0, at_least=0)
    max_grad_norm: float | None = option(1.0, above=0)
    schedule: str = option("cosine", choices=("cosine", "linear", "constant"))
    warmup_steps: int = option(0, at_least=0)
    final_lr_share: float = option(0.1, at_least=0, at_most=1)
    gate_bias_lr_factor: float = option(1.0, at_least=0)


@dataclass
class ParallelConfig(Section):
    nproc: int | None = option(None, at_least=1)
    replicas: int = option(1, at_least=1)
    cpu_offload: bool = False
    timeout_minutes: float = option(30.0, above=0)

    @property
    def timeout(self) -> timedelta:
        return timedelta(minutes=self.timeout_minutes)


@dataclass
class CheckpointConfig(Section):
    enabled: bool = True
    every: int | None = option(None, at_least=0)
    minutes: float | None = option(15.0, at_least=0)
    keep: int | None = option(2, at_least=1)
    resume: str = "auto"
    may_change: list[str] = field(default_factory=list)


@dataclass
class EvalConfig(Section):
    enabled: bool = True
    max_rows: int | None = option(None, at_least=1)
    budgets: list[float] = field(default_factory=list, metadata={"rule": _BUDGET})


@dataclass
class GenerateConfig(Section):
    prompts: list[str] = field(default_factory=lambda: ["The"])
    max_new_tokens: int = option(64, at_least=1)
    temperature: float = option(0.8, at_least=0)
    min_p: float = option(0.05, at_least=0, at_most=1)
    compile: bool = False
    budget: float | None = field(default=None, metadata={"rule": _BUDGET})

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.prompts:
            raise ConfigError("prompts cannot hold an empty text. Allowed: texts, or [] for none.")


@dataclass
class ExportConfig(Section):
    enabled: bool = True
    format: str = option("gguf", choices=("gguf", "hf"))
    dtype: str = option("f16", choices=("f32", "f16", "bf16", "q8_0", "q4_0", *K_QUANTS))
    gates: str = option("fold", choices=("fold", "prune"))
    check: bool = True
    prune_layers: int | None = option(None, at_least=1)
    heal_steps: int = option(200, at_least=0)


@dataclass
class WandbConfig(Section):
    mode: str = option("auto", choices=("auto", "online", "offline", "disabled"))
    project: str = "megaplug"
    entity: str | None = None


@dataclass
class JobConfig(Section):
    model: ModelArguments = field(default_factory=ModelArguments)
    data: DataConfig = field(default_factory=DataConfig)
    gateskip: GateSkipConfig = field(default_factory=GateSkipConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    throttle: ThrottleConfig = field(default_factory=ThrottleConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    generate: GenerateConfig = field(default_factory=GenerateConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    def asked_budgets(self) -> dict[str, list[float]]:
        """By key, the budgets that a trained model is to be run at besides its own."""
        one = [] if self.generate.budget is None else [self.generate.budget]
        asked = {"eval.budgets": self.eval.budgets, "generate.budget": one}
        return {key: budgets for key, budgets in asked.items() if budgets}
