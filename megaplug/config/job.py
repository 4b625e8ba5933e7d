"""The blocks that only the commands use, and the whole configuration of a job."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from megaplug.config.checking import (
    TARGET,
    Constraint,
    Section,
    Sources,
    is_target,
    option,
    sources_in,
)
from megaplug.config.distill import DistillConfig
from megaplug.config.export import ExportConfig
from megaplug.config.gateskip import GateSkipConfig
from megaplug.config.model import ModelArguments
from megaplug.config.throttle import ThrottleConfig
from megaplug.errors import ConfigError

STEPS, AUTO_EPOCHS, AUTO_LEAST_STEPS = 1000, 3, 80
_BUDGET = Constraint(above=0, at_most=1)


@dataclass
class DataConfig(Section):
    train: Sources = "sotu"
    """The training data: a file, folder, glob or hub dataset, or [your own
    function](plugins.md#datasets-and-callbacks). `sotu` is the built-in corpus. A list of them is a
    [mixture](data.md#mixtures)."""
    eval: Sources | None = None
    """The held-out (validation) data, or a list of sources. If null, a part of `data.train` is held
    out."""
    held_out_share: float = option(0.05, at_least=0, at_most=0.5)
    """The fraction of `data.train` that is held out when `data.eval` is null. 0 trains on
    everything."""
    seq_len: int = option(512, at_least=2)
    """The maximum sequence length, in tokens."""
    text_field: str | None = None
    """The field or column that holds a text or a chat. If null, it is found [by its
    name](data.md#records)."""
    packing: bool = False
    """Sequence packing: puts several short documents in one training sequence, where they do not
    attend to each other."""
    prompt_field: str | None = None
    """The field that holds the prompt, which is masked out of the loss. If null, it is `prompt`."""
    completion_field: str | None = None
    """The field that holds the completion, which is learned. If null, it is `completion`."""
    max_record_chars: int = option(50_000_000, at_least=1)
    """The most characters in one record. A longer record stops the run."""
    cache_dir: str | None = None
    """The folder of the token cache. If null, it is `~/.cache/megaplug/tokens`."""
    max_too_long_share: float = option(0.1, at_least=0, at_most=1)
    """Replies that do not fit in `data.seq_len` are left out. If more than this fraction are, the
    run stops."""
    max_overlap_share: float = option(0.1, at_least=0, at_most=1)
    """The run stops if more than this fraction of the held-out text is also in the training
    text."""
    chat: bool = False
    """Formats a prompt and its completion with the chat template, as a user's turn and the
    assistant's reply."""
    weights: list[float] = field(default_factory=list, metadata={"rule": Constraint(above=0)})
    """How often each source in `data.train` is drawn from, as in `[3,1]`. If empty, each counts by
    its size."""

    def __post_init__(self) -> None:
        if self.train is None:  # an experiment that has no text of its own
            raise ConfigError("train is not set. Allowed: a file, folder, glob or hub dataset.")
        super().__post_init__()
        if len(self.weights) not in (0, count := len(sources_in(self.train))):
            raise ConfigError(
                f"weights cannot be {self.weights}. Allowed: [], or a number for each of the "
                f"{count} in data.train."
            )
        for key, sources in ("train", sources_in(self.train)), ("eval", sources_in(self.eval)):
            named = [os.path.normpath(one) if isinstance(one, str) else one for one in sources]
            if any(named.count(source) > 1 for source in named):
                raise ConfigError(f"{key} cannot name a source twice. To repeat one, see weights.")


@dataclass
class TrainConfig(Section):
    steps: int | None = option(STEPS, at_least=1)
    """The number of optimizer steps. If null, it is as many as make three epochs, and at least
    80."""
    batch_size: int = option(8, at_least=1)
    """The global batch size: sequences per optimizer step, over all ranks. It must be a multiple of
    the number of ranks, unless the loss is `per_token_loss`."""
    micro_batch_size: int | None = option(None, at_least=1)
    """The most sequences in one forward pass. A rank with more uses gradient accumulation. If null,
    a rank's whole share of the batch is one pass, and is
    [halved](speed.md#the-micro-batch-and-the-chunks) if it does not fit."""
    seed: int = option(0, at_least=0, below=2**32)
    """The random seed for new weights, the order of the data, dropout and sampling."""
    precision: str = option("auto", choices=("auto", "bf16", "fp32", "fp8"))
    """Mixed precision: the type to compute in, while master weights stay fp32. `auto` is bf16 on a
    GPU that has it, and fp32 otherwise."""
    compile: bool | None = None
    """Runs each block through torch.compile. If null, it is on for a GPU run in FP8, or of at least
    100 steps in bf16."""
    cuda_graph: bool | None = None
    """Runs the whole step as a [CUDA graph](speed.md#cuda-graphs), where that is possible. If null,
    it is on for a GPU run of at least 20 steps."""
    recompute: bool = False
    """Activation checkpointing (gradient checkpointing): keeps only each block's input, and runs
    the block again in the backward pass."""
    offload_activations: bool = False
    """With `train.recompute`, keeps even the blocks' inputs [on the
    host](speed.md#offloading-activations) until the backward pass."""
    profile_steps: int = option(0, at_least=0)
    """Profiles this many steps into `trace.json.gz`, after the third step if the run is long
    enough."""
    max_bad_steps: int = option(3, at_least=1)
    """The run stops after this many consecutive steps whose loss or gradient is NaN or infinite."""
    save_dtype: str = option("auto", choices=("auto", "bf16", "fp32"))
    """The [dtype of the saved weights](model-folder.md#dtype). `auto` is the one that the run
    computes in, and for an exported folder that of the model which it is made from."""
    epochs: float | None = option(None, above=0)
    """The number of passes over the training data. If set, it takes the place of `train.steps`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offload_activations and not self.recompute:
            raise ConfigError("offload_activations needs train.recompute=true.")

    @property
    def length(self) -> int:
        """The steps. Until a run has counted its data, and in other commands, a usual number."""
        return self.steps or STEPS


@dataclass
class OptimConfig(Section):
    lr: float = option(1e-4, at_least=0)
    """AdamW's peak learning rate."""
    gate_lr: float = option(3e-3, at_least=0)
    """The gates' peak learning rate."""
    beta1: float = option(0.9, at_least=0, below=1)
    """AdamW's first beta."""
    beta2: float = option(0.95, at_least=0, below=1)
    """AdamW's second beta."""
    weight_decay: float = option(0.0, at_least=0)
    """Weight decay. It applies to matrices, and not to norms, biases or gates."""
    max_grad_norm: float | None = option(1.0, above=0)
    """Gradient clipping: the largest global norm. Null turns it off."""
    schedule: str = option("cosine", choices=("cosine", "linear", "constant"))
    """The learning rate schedule after the linear warm-up."""
    warmup_steps: int = option(0, at_least=0)
    """The steps over which the learning rate rises to its peak."""
    final_lr_share: float = option(0.1, at_least=0, at_most=1)
    """The last step's learning rate, as a fraction of the peak."""
    gate_bias_lr_factor: float = option(1.0, at_least=0)
    """The gates' biases learn at `gate_lr` times this factor."""
    stand_in_lr: float = option(3e-3, at_least=0)
    """The peak learning rate of the gates' [stand-ins](gateskip.md#stand-ins)."""


@dataclass
class LoraConfig(Section):
    enabled: bool = False
    """Trains LoRA adapters in place of the weights. It needs the `lora` extra."""
    rank: int = option(16, at_least=1)
    """The rank of each adapter."""
    alpha: int = option(32, at_least=1)
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: float = option(0.0, at_least=0, below=1)
    """The dropout on an adapter's input."""
    target_modules: list[str] = field(default_factory=list)
    """The layers to adapt, by the endings of their names, such as `q_proj`. If empty, every linear
    layer of the blocks is adapted, except routers."""
    base: str = option("auto", choices=("auto", "fp32", "bf16", "nf4"))
    """[How the frozen weights are held](fine-tuning.md#large-models-on-one-gpu). `auto` is bf16 in
    a run that computes and saves in bf16, and otherwise fp32. `nf4` needs the `nf4` extra."""


@dataclass
class ParallelConfig(Section):
    nproc: int | None = option(None, at_least=1)
    """The number of processes (ranks) to start. If null, there is one per visible GPU, or one on a
    CPU."""
    replicas: int = option(1, at_least=1)
    """HSDP: the number of copies of the model, each sharded over its share of the ranks. 1 is plain
    FSDP."""
    cpu_offload: bool = False
    """CPU offload: keeps the blocks' weights, gradients and optimizer state in host memory."""
    timeout_minutes: float = option(30.0, above=0)
    """How long a rank waits for the others in a collective."""

    @property
    def timeout(self) -> timedelta:
        return timedelta(minutes=self.timeout_minutes)


@dataclass
class CheckpointConfig(Section):
    enabled: bool = True
    """Saves checkpoints. If false, none is saved, even on Ctrl-C."""
    every: int | None = option(None, at_least=0)
    """Saves a checkpoint every this many steps. Null or 0 turns that off."""
    minutes: float | None = option(15.0, at_least=0)
    """Saves a checkpoint every this many minutes. Null or 0 turns that off."""
    keep: int | None = option(2, at_least=1)
    """How many checkpoints to keep. Null keeps all."""
    resume: str = "auto"
    """What to resume from: the path of a checkpoint or of another run folder. `auto` takes the
    newest complete checkpoint in this run's folder."""
    may_change: list[str] = field(default_factory=list)
    """Config keys, or patterns of them, that may differ from the checkpoint's on resuming."""


@dataclass
class EvalConfig(Section):
    enabled: bool = True
    """Measures perplexity on the held-out data, and generates samples."""
    max_rows: int | None = option(None, at_least=1)
    """Evaluates only this many sequences, evenly spaced. Null takes all."""
    budgets: list[float] = field(default_factory=list, metadata={"rule": _BUDGET})
    """Further budgets at which to evaluate and time a gated model."""
    every: int | None = option(None, at_least=0)
    """Runs validation every this many training steps. Null or 0 turns that off."""


@dataclass
class GenerateConfig(Section):
    prompts: list[str] = field(default_factory=lambda: ["The"])
    """The prompts to continue. `[]` generates nothing."""
    max_new_tokens: int = option(64, at_least=1)
    """The most tokens to generate for each prompt."""
    temperature: float = option(0.8, at_least=0)
    """The sampling temperature. 0 is greedy decoding."""
    min_p: float = option(0.05, at_least=0, at_most=1)
    """Min-p sampling: drops tokens whose probability is under this fraction of the likeliest
    token's."""
    compile: bool = False
    """Runs the blocks through torch.compile for decoding. It pays off over many thousands of
    decoding steps."""
    budget: float | None = field(default=None, metadata={"rule": _BUDGET})
    """The budget at which a gated model generates. If null, it is the saved one."""
    chat: bool = False
    """Formats each prompt as a user's turn with the chat template, and generates the assistant's
    reply."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.prompts:
            raise ConfigError("prompts cannot hold an empty text. Allowed: texts, or [] for none.")


@dataclass
class WandbConfig(Section):
    mode: str = option("auto", choices=("auto", "online", "offline", "disabled"))
    """Whether W&B logs online. `auto` follows `WANDB_MODE`. Without a login the run is offline."""
    project: str = "megaplug"
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user."""
    group: str | None = None
    """The W&B group. If null, a sweep's jobs are grouped by its folder."""
    name: str | None = None
    """The W&B run's name. If null, it is `model.model_id`, with the job's number in a sweep."""
    upload_gguf: bool = False
    """Logs `model.gguf` as an artifact."""


@dataclass
class ReportConfig(Section):
    enabled: bool = True
    """Draws the plots, for `report.html` and W&B."""


@dataclass
class SweepConfig(Section):
    objective: str = "eval/perplexity"
    """The metric of `summary.json` that a job returns to Hydra's sweeper."""


@dataclass
class JobConfig(Section):
    model: ModelArguments = field(default_factory=ModelArguments)
    """The model to train. [MindSpeed-MM's blocks](mindspeed.md) load as they are."""
    data: DataConfig = field(default_factory=DataConfig)
    """The training and held-out data. See [Data](data.md)."""
    gateskip: GateSkipConfig = field(default_factory=GateSkipConfig)
    """The gates that let tokens skip branches. See [GateSkip](gateskip.md)."""
    distill: DistillConfig = field(default_factory=DistillConfig)
    """[Knowledge distillation](fine-tuning.md#knowledge-distillation), with or without gates."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """The length, batch size and precision of training. See [Speed and memory](speed.md)."""
    optim: OptimConfig = field(default_factory=OptimConfig)
    """The AdamW optimizer, and its learning rate schedule."""
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    """FSDP and HSDP. See [Multi-GPU and multi-node training](scale.md)."""
    throttle: ThrottleConfig = field(default_factory=ThrottleConfig)
    """Power readings, power caps and saving energy. See [Energy](energy.md)."""
    eval: EvalConfig = field(default_factory=EvalConfig)
    """Evaluation on the held-out data."""
    generate: GenerateConfig = field(default_factory=GenerateConfig)
    """Text generation, after training or with `megaplug generate`."""
    export: ExportConfig = field(default_factory=ExportConfig)
    """The GGUF and its quantization. See [Export](export.md)."""
    wandb: WandbConfig = field(default_factory=WandbConfig)
    """Logging to Weights & Biases. See [Dashboards](dashboards.md#wb)."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    """Saving and resuming. See [Checkpoints](checkpoints.md)."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    """Low-rank adapters. See [Fine-tuning](fine-tuning.md#lora)."""
    report: ReportConfig = field(default_factory=ReportConfig)
    """The run's `report.html`. See [Dashboards](dashboards.md)."""
    sweep: SweepConfig = field(default_factory=SweepConfig)
    """Hyperparameter search. See [Sweeps](sweeps.md)."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """[Your own callbacks](plugins.md#datasets-and-callbacks), under names of your choice. Each is
    a mapping with a `_target_`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora.base != "auto" and not self.lora.enabled:
            raise ConfigError(f"lora.base cannot be {self.lora.base!r} without lora.enabled=true.")
        for name, callback in self.callbacks.items():
            if callback is not None and not is_target(callback):
                raise ConfigError(
                    f"callbacks.{name} cannot be {callback!r}. Allowed: {TARGET}, or null."
                )

    def asked_budgets(self) -> dict[str, list[float]]:
        """By key, the budgets that a trained model is to be run at besides its own."""
        one = [] if self.generate.budget is None else [self.generate.budget]
        asked = {"eval.budgets": self.eval.budgets, "generate.budget": one}
        return {key: budgets for key, budgets in asked.items() if budgets}
