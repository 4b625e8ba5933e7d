"""A whole training step: our training command against its peers, under the same FSDP2."""

import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks import loss as losses
from benchmarks import titan
from benchmarks.shapes import Shapes, job_from, write_model
from benchmarks.timing import Results, WrongResultError, device, failure, isolated, now_s
from megaplug.config import JobConfig
from megaplug.data.batches import micro_batches, shuffled_steps
from megaplug.data.corpus import build_corpus
from megaplug.energy.sensors.telemetry import open_sensor
from megaplug.jobs import train
from megaplug.launch import launcher
from megaplug.reporting.reporter import Reporter
from megaplug.training import fp8

LARGEST_LOSS_GAP = 0.02


@dataclasses.dataclass(frozen=True)
class Peer:
    compiled: bool = False  # the blocks and the loss
    liger: bool = False  # all of its kernels, or in a compiled model only its experts


@dataclasses.dataclass(frozen=True)
class Titan:
    real_rope: bool = False
    fp8: bool = False


@dataclasses.dataclass(frozen=True)
class Ours:
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # config keys, with dots
    tokens: int = 1  # times the usual batch
    split: bool = True  # into micro-batches of the usual size
    convert_to_fp8: Callable[[Any], int] = fp8.convert_to_fp8


def _convert_by_torchao(handle: Any) -> int:
    """The same layers, and still our loss."""
    from torchao.float8 import convert_to_float8_training

    handle.objective.options = dataclasses.replace(handle.objective.options, fp8=True)
    convert_to_float8_training(
        handle.model.model.layers[:-1],
        module_filter_fn=lambda layer, name: fp8.supports_fp8(name, layer),
    )
    return 0


_FP8 = {"train.precision": "fp8"}
_GATES = {  # they skip so little that the losses can be checked, and masking costs the same
    "gateskip.enabled": True,
    "gateskip.mask_in_training": True,
    "gateskip.budget_end": 0.99,
    "gateskip.budget_warmup_steps": 20,
}
# The first with a given batch is the one whose losses the others must give.
CONTENDERS: dict[str, dict[str, Peer | Titan | Ours]] = {
    "dense": {
        "transformers": Peer(),
        "Liger": Peer(liger=True),
        "compiled": Peer(compiled=True),
        "torchtitan": Titan(),
        "torchtitan, fused RoPE": Titan(real_rope=True),
        "megaplug": Ours(),
        "torchtitan, FP8": Titan(fp8=True),
        "torchtitan, FP8, fused RoPE": Titan(real_rope=True, fp8=True),
        "megaplug, FP8": Ours(_FP8),
        "megaplug, FP8 by torchao": Ours(_FP8, convert_to_fp8=_convert_by_torchao),
        "megaplug, gates": Ours(_GATES),
        "megaplug, packing": Ours({"data.packing": True}),
        "megaplug, recomputation": Ours({"train.recompute": True}),
        "megaplug, 10 x the tokens, accumulated": Ours(tokens=10),
        "megaplug, 10 x the tokens, recomputed": Ours({"train.recompute": True}, 10, split=False),
    },
    "moe": {
        "transformers": Peer(),
        "Liger": Peer(liger=True),
        "compiled": Peer(compiled=True),
        "compiled, Liger's experts": Peer(compiled=True, liger=True),
        "megaplug": Ours(),
    },
    "mova": {
        "megaplug, not compiled": Ours({"train.compile": False}),
        "megaplug": Ours(),
    },
}


def measure(model: str, shapes: Shapes, folder: Path) -> Results:
    isolated(write_model, shapes, model, folder)
    rows: Results = {}
    expected: dict[int, list[float]] = {}
    for name, contender in CONTENDERS[model].items():
        tokens = contender.tokens if isinstance(contender, Ours) else 1
        try:
            rows[name] = isolated(run, contender, model, shapes, folder, expected.get(tokens, []))
            expected.setdefault(tokens, rows[name]["losses"])
        except Exception as error:
            rows[name] = failure(error)
        print(model, name, rows[name], flush=True)
    return rows


def run(
    contender: Peer | Titan | Ours, model: str, shapes: Shapes, folder: Path, expected: list[float]
) -> Results:
    transformers.logging.disable_progress_bar()
    steps = shapes.warm_up_steps, shapes.timed_steps
    if isinstance(contender, Ours) and contender.tokens > 1:
        steps = 2, max(1, shapes.timed_steps // contender.tokens)
    meter = Meter(*steps, expected)
    if not isinstance(contender, Ours):
        job = job_of(Ours(), model, shapes, folder, meter.steps)
        launcher.launch(functools.partial(_run_peer, contender, job, meter), world_size=1)
        return meter.metrics

    job = job_of(contender, model, shapes, folder, meter.steps)
    with mock.patch("megaplug.training.acceleration.convert_to_fp8", contender.convert_to_fp8):
        run_trainer(
            job, folder, lambda step: meter.note(step["train/ce"], step["train/tokens"], step)
        )
    return meter.metrics


def job_of(contender: Ours, model: str, shapes: Shapes, folder: Path, steps: int) -> JobConfig:
    rows = shapes.rows * contender.tokens
    keys = {
        "model.model_name_or_path": str(folder / model),
        "model.tokenizer_name_or_path": str(folder / "tokenizer"),
        "model.attn_implementation": "sdpa",
        "data.train": str(folder / "text.txt"),
        "data.held_out_share": 0.0,
        "data.seq_len": shapes.seq_len,
        "train.steps": steps,
        "train.batch_size": rows,
        "train.micro_batch_size": shapes.rows if contender.split else rows,
        "train.precision": "bf16",
        "train.compile": device().type == "cuda",
        "optim.lr": 1e-5,  # at a higher one the first losses swing, and rounding parts them
        "optim.schedule": "constant",
    }
    return job_from(keys | contender.keys)


def run_trainer(job: JobConfig, folder: Path, on_step: Callable[[Any], None]) -> None:
    """The training command, watched at each step that it reports. It saves no model."""
    report = Reporter.step

    def watched(reporter: Reporter, metrics: Any) -> None:
        report(reporter, metrics)
        on_step(metrics)

    with (
        mock.patch.object(Reporter, "step", watched),
        mock.patch("megaplug.attachment.model_folder.save_with"),
        mock.patch("megaplug.jobs.divergence.detect", return_value={}),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        train.run(job, Path(tempfile.mkdtemp(prefix="run-", dir=folder)))


class Meter:
    """Checks the losses of the first steps, and times those after them."""

    def __init__(self, warm_up: int, timed: int, expected: list[float]) -> None:
        self.warm_up, self.steps, self._expected = warm_up, warm_up + timed, expected
        self.metrics: Results = {}
        self._losses: list[Any] = []
        self._tokens, self._logged_s = 0, 0.0
        self._sensor = open_sensor(device()) if device().type == "cuda" else None

    def note(self, loss: Any, tokens: int, logged: Any = None) -> None:
        """For each step. A peer's device must be idle at those numbered `warm_up` and `steps`.

        Ours reports a step when the next is partly done, which would flatter it. So its time is
        what it `logged`, from the end of one step on the device to the end of the next.
        """
        self._losses.append(loss)
        self._tokens += tokens
        self._logged_s += tokens / logged["train/tokens_per_s"] if logged else 0
        if len(self._losses) == self.warm_up:
            losses = self.metrics["losses"] = [float(loss) for loss in self._losses]
            pairs = zip(losses, self._expected, strict=False)
            if not all(abs(got / want - 1) < LARGEST_LOSS_GAP for got, want in pairs):
                raise WrongResultError(f"its losses are {losses}, not {self._expected}")
            self._tokens, self._logged_s, self._start = 0, 0.0, self._read()
        elif len(self._losses) == self.steps:
            wall_s, joules = (
                end - start for end, start in zip(self._read(), self._start, strict=True)
            )
            time_s = self._logged_s or wall_s
            self.metrics["tokens_per_s"] = self._tokens / time_s
            self.metrics["step_ms"] = 1000 * time_s / (self.steps - self.warm_up)
            if self._sensor is not None:
                self.metrics["bytes"] = torch.cuda.max_memory_allocated()
                self.metrics["joules_per_token"] = joules / wall_s * time_s / self._tokens
            if logged and "train/mfu" in logged:
                per_token = logged["train/mfu"] / logged["train/tokens_per_s"]
                self.metrics["mfu"] = per_token * self.metrics["tokens_per_s"]

    def _read(self) -> tuple[float, float]:
        return time.perf_counter(), (self._sensor and self._sensor.read().energy_j) or 0.0


def _run_peer(peer: Peer | Titan, job: JobConfig, meter: Meter, on: torch.device) -> None:
    """At its best: batches wait on the device, and nothing is logged."""
    model = _sharded_peer(peer, job, on)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        job.model.tokenizer_name_or_path
    )
    steps = shuffled_steps(build_corpus(job.data, tokenizer).train, job.train.batch_size, 0)
    batches = [
        micro_batches(rows, len(rows), on)[0] for rows in itertools.islice(steps, meter.steps)
    ]
    optimizer = torch.optim.AdamW(
        model.parameters(), job.optim.lr, (0.9, 0.95), weight_decay=0.0, fused=True
    )
    gc.freeze()  # as ours does
    for number, batch in enumerate(batches, 1):
        loss = model(input_ids=batch["input_ids"], labels=batch["labels"], use_cache=False)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if number in (meter.warm_up, meter.steps):
            now_s()
        meter.note(loss.detach(), batch["counted_labels"])


def _sharded_peer(peer: Peer | Titan, job: JobConfig, on: torch.device) -> Any:
    if isinstance(peer, Titan):
        source = _load(job).to(on)
        model = titan.llama_of(
            source, job.data.seq_len, peer.real_rope, peer.fp8, on.type == "cuda"
        )
        return _sharded(model, model.layers.values())
    if peer.liger:
        import liger_kernel.transformers as liger

        others = dict.fromkeys(
            ("rope", "rms_norm", "fused_linear_cross_entropy"), not peer.compiled
        )
        liger.apply_liger_kernel_to_llama(**others)
        liger.apply_liger_kernel_to_qwen3_moe(**others)
    model = _load(job).to(on).float().train()
    if peer.compiled:
        loss = torch.compile(losses.eager)

        def forward(input_ids: Any, labels: Any, use_cache: bool) -> Any:
            hidden = model.model(input_ids=input_ids, use_cache=use_cache).last_hidden_state
            targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
            value = loss(hidden.flatten(0, 1), model.lm_head.weight, targets.flatten())
            return transformers.modeling_outputs.CausalLMOutput(loss=value)

        model.forward = forward
        for block in model.model.layers:
            block.compile()
    return _sharded(model, model.model.layers)


def _load(job: JobConfig) -> Any:
    path = job.model.model_name_or_path
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="sdpa")


def _sharded(model: Any, blocks: Iterable[Any]) -> Any:
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for block in blocks:
        fully_shard(block, mp_policy=policy, reshard_after_forward=False)
    return fully_shard(model, mp_policy=policy, reshard_after_forward=False)
