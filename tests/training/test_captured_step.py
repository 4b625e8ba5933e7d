"""A CUDA graph changes a step's speed, and nothing else."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megaplug import ChunkLossPlanConfig, GateSkipConfig, LossArguments, attach
from megaplug.attachment.attach import attach_techniques
from megaplug.base import cuda_graphs
from megaplug.base.callback import Callback
from megaplug.config import CheckpointConfig, LoraConfig, OptimConfig, ParallelConfig
from megaplug.data.batches import bucketed, micro_batches, packed_micro_batches
from megaplug.data.packing import Packs
from megaplug.errors import TrainingError
from megaplug.export.branch_scales import BranchScales
from megaplug.kernels import packed_attention
from megaplug.models.lora import add_adapters
from megaplug.models.structure import find_branches
from megaplug.quantization.grids import GRIDS
from megaplug.quantization.technique import Rounding, Target
from megaplug.training.acceleration import should_capture, training_kernels
from megaplug.training.blocks import prepare_blocks
from megaplug.training.captured_step import MOST_WAITING, CapturedStep
from megaplug.training.checkpoints.checkpointer import Checkpointer
from megaplug.training.checkpoints.folders import Checkpoint
from megaplug.training.fp8 import convert_to_fp8
from megaplug.training.loop import train
from megaplug.training.one_rank import OneRankWeights
from megaplug.training.sharding import shard
from tests import tiny
from tests.data.sequences import in_memory
from tests.training.test_fp8 import wide_model
from tests.training.test_speed import MODELS, SAMPLED

STEPS, SEQ_LEN = 14, 128
STAND_INS = {"stand_in_share": 0.2, "steadiness": 50}
DESCRIBED = {"rows_done": 0, "config": {}, "data": {}, "figures": {}}


@pytest.fixture
def replays(monkeypatch):
    """Counts them, in a process group on the GPU."""
    count, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: count.append(1) or replay(g))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield count
    dist.destroy_process_group()


def batches(step, packed, device):
    """Micro-batches in two shapes by turns, with other lengths in every step."""
    rng = np.random.default_rng(step)
    lengths = rng.integers(60, 63, 4 if step % 2 else 8) * (2 if step % 2 else 1)
    rows = [rng.integers(1, tiny.VOCAB, length, np.int32) for length in lengths]
    if packed:
        packs = Packs(in_memory(rows), SEQ_LEN)
        return packed_micro_batches(packs, 4 if step % 2 else 2, SEQ_LEN, device)
    rows[0] = rows[-1] = np.resize(rows[0], 128 if step % 2 else 64)
    return micro_batches(rows, len(rows) // 2, device)


class Scoring(Callback):
    """Runs the model between steps, and leaves its weights gathered."""

    def __init__(self, model):
        self.model = model

    def uses_model_after(self, step):
        return step % 4 == 0

    def on_step_end(self, step):
        if not self.uses_model_after(step.number):
            return {}
        with torch.no_grad():
            return {"score": float(self.model(**batches(0, False, self.model.device)[0]).loss)}


def run(
    build,
    loss,
    cuda_graph,
    packed=False,
    lora=False,
    folder=None,
    start=None,
    edit=None,
    **blocks,
):
    torch.manual_seed(0)
    model, device = build(), torch.device("cuda", 0)
    gates = GateSkipConfig(budget_warmup_steps=7, noise_steps=5, **SAMPLED, **STAND_INS)
    loss = LossArguments("per_token_loss", **loss)
    handle = attach(model, gateskip=gates, chunk_loss=ChunkLossPlanConfig(chunk_size=96), loss=loss)
    if lora:
        add_adapters(model, LoraConfig(dropout=0.1))
        handle.gates.requires_grad_(True)
    if edit is not None:
        edit(handle)
    blocks = {"compile": False, "recompute": False} | blocks
    for technique in handle.techniques:
        technique.prepare(device, torch.bfloat16, blocks["compile"])
    prepare_blocks(handle, **blocks)
    shard(model.train(), handle.techniques, device, torch.bfloat16)
    config, logged = CheckpointConfig(every=5, keep=None), []
    saver = folder and Checkpointer(
        folder, config, lambda _: (dict(DESCRIBED), {}), lambda: 0, start, ParallelConfig()
    )
    numbers = itertools.count(start.step if start else 0)
    with training_kernels(handle, packed):
        train(
            *(handle, ([*map(bucketed, batches(n, packed, device))] for n in numbers), STEPS),
            OptimConfig(lr=1e-3, weight_decay=0.1, warmup_steps=6, schedule="linear"),
            callbacks=[] if packed else [Scoring(model)],
            report=logged.append,
            checkpointer=saver,
            max_bad_steps=2,
            cuda_graph=cuda_graph,
        )
    keys = ("train/loss", "train/kl", "train/grad_norm", "train/tokens", "router/imbalance")
    keys += ("gateskip/budget", "gateskip/kept", "gateskip/threshold", "score")
    return np.array([[step.get(key, 0) for key in keys] for step in logged])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {}),
        ("llama", {"compile": True}),
        ("llama", {"packed": True}),
        ("llama", {"lora": True}),
        ("llama", {"lora": True, "recompute": True}),
        ("llama", {"compile": True, "recompute": True, "offload": True}),
        ("qwen3_moe", {}),
        ("mova", {"compile": True, "packed": True}),
    ],
    ids=str,
)
def test_captured_steps_are_the_plain_ones_while_every_schedule_moves(replays, kind, keys):
    plain, captured = (run(*MODELS[kind], cuda_graph, **keys) for cuda_graph in (False, True))
    assert len(replays) == STEPS - 4  # each of the two shapes has a plain step and a rehearsal
    assert captured == pytest.approx(plain, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_steps_that_really_skip_leave_the_graph(replays, compile):
    def skipping(handle):
        handle.gates.config.skip_in_training = True

    masked = run(tiny.model, {}, False, compile=compile)
    skipped = run(tiny.model, {}, True, edit=skipping, compile=compile)
    assert len(replays) == STEPS - 4 - 2  # the noise has faded in the last two
    assert skipped[:, 0] == pytest.approx(masked[:, 0], rel=2e-3)


@pytest.mark.gpu
def test_captured_steps_on_our_attention_kernels_follow_pytorchs(replays):
    build = functools.partial(tiny.model, head_dim=64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_attention, "TUNED_SIZES", ())
        theirs = run(build, {}, False, packed=True)
    ours = run(build, {}, True, packed=True, compile=True)
    assert len(replays) == STEPS - 4
    assert ours[:, 0] == pytest.approx(theirs[:, 0], rel=0.02)


@pytest.mark.gpu
def test_captured_fp8_steps_are_the_plain_ones(replays):
    plain, captured = (run(wide_model, {}, on, edit=convert_to_fp8) for on in (False, True))
    assert len(replays) == STEPS - 4
    assert captured == pytest.approx(plain, rel=1e-4)


@pytest.mark.gpu
def test_a_replay_skips_a_step_that_is_not_finite(replays):
    def spoil_the_tenth(handle):
        def spoiled(_, args, output):
            return output * torch.where(handle.gates.scalar("salt") == 9, torch.nan, 1.0)

        handle.model.model.norm.register_forward_hook(spoiled)

    plain, captured = (run(tiny.model, {}, on, edit=spoil_the_tenth) for on in (False, True))
    assert len(replays) == STEPS - 4
    assert np.isnan(captured[:, 0]).nonzero()[0].tolist() == [9]
    assert captured == pytest.approx(plain, rel=1e-4, nan_ok=True)


def recovery_losses(kind, device, cuda_graph):
    model, logged = wide_model(), []
    if kind == "settling":
        means = {branch.name: 0.5 for branch in find_branches(model)}
        technique = BranchScales(model.requires_grad_(False), means)
    else:
        matrices = [name for name, _ in model.named_parameters() if "proj" in name]
        model.requires_grad_(False).model.layers.requires_grad_(True)
        technique = Rounding(dict.fromkeys(matrices, Target(GRIDS["IQ4_NL"])), True, 1, 2**20, 10)
    loss = LossArguments("per_token_loss")
    handle = attach_techniques(model, [technique], loss, ChunkLossPlanConfig())
    shard(model, handle.techniques, device, torch.bfloat16)
    if kind == "rounding":
        technique.start(model)
    step = [*map(bucketed, batches(0, False, device))]
    with training_kernels(handle, packing=False):
        arguments = handle, itertools.repeat(step), STEPS, OptimConfig(schedule="linear")
        train(*arguments, report=logged.append, cuda_graph=cuda_graph)
    return [step["train/loss"] for step in logged]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["settling", "rounding"])
def test_captured_steps_of_a_recovery_are_the_plain_ones(replays, kind):
    plain, captured = (recovery_losses(kind, torch.device("cuda", 0), on) for on in (False, True))
    assert len(replays) == STEPS - 2
    assert plain[-1] < 0.995 * plain[2]
    assert captured == pytest.approx(plain, rel=2e-4)


@pytest.mark.gpu
def test_a_captured_run_resumes(replays, tmp_path):
    whole = run(*MODELS["llama"], True, lora=True, folder=tmp_path / "a")
    start = Checkpoint.at(tmp_path / "a/step-5")
    resumed = run(*MODELS["llama"], True, lora=True, folder=tmp_path / "b", start=start)
    assert len(replays) == (STEPS - 4) + (STEPS - 5 - 4)
    assert resumed == pytest.approx(whole[5:], rel=1e-4)


@pytest.mark.gpu
def test_a_step_in_which_the_host_waits_stays_plain(replays, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    build = functools.partial(tiny.model, rope_parameters=rope)
    assert run(build, {}, True) == pytest.approx(run(build, {}, False), rel=1e-4)
    assert not replays
    assert caplog.text.count("not run as a CUDA graph: the host takes part") == 1


@pytest.mark.gpu
def test_a_step_that_fills_the_gpu_stays_plain(replays, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 2**40)
    assert np.isfinite(run(*MODELS["llama"], True)).all()
    assert not replays
    assert caplog.text.count("the GPU has too little left") == 1


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1), None])
def test_a_step_that_draws_on_the_host_cannot_be_captured(monkeypatch, draw):
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    handle = attach(tiny.model().train(), gateskip=GateSkipConfig(**SAMPLED))

    def step():
        handle.model(**batches(0, False, torch.device("cpu"))[0]).loss.backward()
        return draw and draw()

    assert cuda_graphs.rehearse(step)[1] == (draw is None)


def test_a_failed_capture_leaves_the_run_at_its_last_step(monkeypatch):
    def fail(step, pool):
        step()
        raise RuntimeError("unjoined work")

    for name in ("graph_pool_handle", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(cuda_graphs, "capture", fail)
    handle = attach(tiny.model(), gateskip=GateSkipConfig(budget_warmup_steps=7))
    before = handle.state_dict()
    with pytest.raises(TrainingError, match=r"train\.cuda_graph=false.*unjoined work"):
        CapturedStep(handle, OneRankWeights(handle))._capture(handle.count_step, handle)
    assert handle.state_dict() == before


def test_old_shapes_are_forgotten_unless_they_have_a_graph(monkeypatch):
    def meet(width):
        return step._shape_to_capture(
            handle, [{"input_ids": torch.ones(1, width), "counted_labels": 1}]
        )

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    step = CapturedStep(handle := attach(tiny.model()), OneRankWeights(handle))
    assert meet(1) is None
    meet(1).graph = "captured"
    assert not any(meet(width) for width in range(2, MOST_WAITING + 3))
    assert meet(1).graph == "captured"
    assert meet(3) is not None
    assert meet(2) is None


def test_a_cpu_has_no_graph_and_says_so_only_if_asked_for_one(caplog):
    handle = attach(tiny.model())
    assert not should_capture(None, 1000, ParallelConfig(), handle)
    assert "CUDA graph" not in caplog.text
    assert not should_capture(True, 1000, ParallelConfig(), handle)
    assert "does not run as a CUDA graph: it needs an NVIDIA GPU" in caplog.text


@pytest.mark.parametrize(("longest", "width"), [(3, 64), (70, 128), (129, 150), (160, 160)])
def test_off_the_cpu_a_batch_has_one_of_a_few_widths(longest, width):
    rows = [np.ones(2, np.int32), np.ones(longest, np.int32)]
    batches = (micro_batches(rows, 2, torch.device(name), 150)[0] for name in ("meta", "cpu"))
    assert [batch["input_ids"].shape[1] for batch in batches] == [width, longest]


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_a_bucketed_batch_has_the_same_loss_and_gradients(packed):
    def outcome(change):
        handle = attach(tiny.model(), chunk_loss=ChunkLossPlanConfig(chunk_size=96))
        with training_kernels(handle, packed):
            loss = handle.model(**change(batch), use_cache=False).loss
        loss.backward()
        return loss, tiny.gradients(handle.model)

    batch = batches(0, packed, torch.device("cpu"))[0]
    assert bucketed(batch)["counted_labels"] == 256 > batch["counted_labels"]
    assert not packed or len(bucketed(batch)["cu_seq_lens_q"]) == 8 > len(batch["cu_seq_lens_q"])
    torch.testing.assert_close(outcome(bucketed), outcome(dict))
