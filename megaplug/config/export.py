"""The `export` block."""

from dataclasses import dataclass, field

from megaplug.config.checking import Constraint, Section, option

K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
LOSSY_TYPES = ("q4_0", "iq4_nl", *K_QUANTS)  # those whose rounding is worth any effort
GGUF_TYPES = ("f32", "f16", "bf16", "q8_0", *LOSSY_TYPES)


@dataclass
class ExportConfig(Section):
    enabled: bool = True
    """Exports the model after training."""
    format: str = option("gguf", choices=("gguf", "hf"))
    """`gguf` writes `model.gguf`. `hf` writes `model-folded/`, a plain Hugging Face folder."""
    architecture: str = option("native", choices=("native", "k2-horizon", "both"))
    """The GGUF's architecture. `native` is the model's own, which packaged llama.cpp and Ollama
    run. `both` also writes `model.k2-horizon.gguf`, if K2-Horizon can express the model."""
    dtype: str | list[str] = field(default="f16", metadata={"rule": Constraint(GGUF_TYPES)})
    """The GGUF's type or [quantization](quantization.md). Of a list, the first is `model.gguf`, and
    each other is `model.TYPE.gguf`."""
    gates: str = option("auto", choices=("auto", "fold", "drop", "prune"))
    """What becomes of the gates. `fold` makes each a constant, `drop` leaves them out, and `auto`
    takes the better of the two. `prune` also [removes parts of the model](export.md#pruning), and
    needs no gates."""
    check: bool = True
    """Reads the GGUF back, and compares llama.cpp's logits with the model's."""
    prune_layers: int | None = option(None, at_least=1)
    """If set, `prune` removes so many whole layers, and nothing smaller."""
    prune_share: float | None = option(None, above=0, at_most=0.75)
    """The share of the blocks' weights that `prune` removes. If null, it is the share of its
    compute that the model skips, or 0.2 without gates."""
    recover_steps: int | None = option(None, at_least=0)
    """Quantization-aware training: the steps for which the model is [trained as it will
    run](quantization.md#recovery). Each type gets as many, or a quarter after a healing of as many.
    0 turns off settling too. If null, only a pruned model is trained, for 200."""
    heal_steps: int | None = option(None, at_least=0)
    """If set, a pruned model gets these steps in place of `export.recover_steps`."""
    recover_trains: str = option("auto", choices=("auto", "weights", "scales"))
    """What the recovery trains. `scales` trains only the blocks' scales and the norms, in far less
    memory. `auto` is `weights`, or `scales` in a run with LoRA."""
    recover_teacher: str = option("exported", choices=("exported", "training"))
    """What the recovery is distilled from. `exported` is the model that you made. `training` keeps
    the teacher that the run was trained with, if it had one, so the file forgets less."""
    recover_rows: int | None = option(None, at_least=0)
    """The sequences that the teacher writes for the recovery. If null, it writes enough for half
    of the steps, or for all without data, up to 64 on a CPU and 16,384 on a GPU."""
    recover_distill_weight: float = option(1.0, above=0, at_most=1)
    """The weight of distillation in the recovery's loss. The rest is the cross-entropy on its
    text."""
    recover_lr_factor: float = option(1.0, above=0)
    """Multiplies the recovery's learning rates. That of weights on a grid never rises."""

    @property
    def dtypes(self) -> list[str]:
        return [self.dtype] if isinstance(self.dtype, str) else list(dict.fromkeys(self.dtype))

    @property
    def lossy_dtypes(self) -> list[str]:
        return [dtype for dtype in self.dtypes if dtype in LOSSY_TYPES and self.format == "gguf"]

    @property
    def steps(self) -> int:
        """For which the recovery trains the weights."""
        if self.gates != "prune":
            return self.recover_steps or 0
        return next(n for n in (self.heal_steps, self.recover_steps, 200) if n is not None)

    @property
    def trains(self) -> bool:
        """Whether the recovery makes new weights. A pruned model has them even with no steps."""
        return self.steps > 0 or self.gates == "prune"

    @property
    def keeps_teacher(self) -> bool:
        """Whether a recovery will use the training's teacher, if there was one."""
        return self.recover_teacher == "training" and self.steps > 0

    def trains_weights(self, with_lora: bool) -> bool:
        """A pruned model has too much to learn for its scales alone."""
        small = with_lora and self.gates != "prune"
        return not small if self.recover_trains == "auto" else self.recover_trains == "weights"
