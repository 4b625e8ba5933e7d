"""Compilation, recomputation, packing and our kernels change a step's speed, and nothing else."""

import functools
import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef

from megaplug import ChunkLossPlanConfig, GateSkipConfig, LossArguments, attach
from megaplug.base.callback import Callback
from megaplug.config import OptimConfig, ThrottleConfig
from megaplug.data.batches import micro_batches, packed_micro_batches
from megaplug.data.packing import Packs
from megaplug.energy.monitor import PowerMonitor
from megaplug.training import offloading
from megaplug.training.acceleration import training_kernels
from megaplug.training.blocks import prepare_blocks
from megaplug.training.callbacks.speed import Speed
from megaplug.training.loop import train
from megaplug.training.sharding import shard
from tests import k2, tiny
from tests.data.sequences import in_memory

SEQ_LEN = 32
SAMPLED = {"mask_in_training": True, "mask_gradient": "sampled", "distill_weight": 0.5}
MODELS = {
    "llama": (tiny.model, {}),
    "distilled": (tiny.model, {"gates": SAMPLED}),
    "qwen3_moe": (functools.partial(tiny.model, "qwen3_moe"), {"router_aux_loss_coef": 0.1}),
    "mova": (
        lambda: tiny.model("k2_horizon", **k2.MOVA, mlp_only_layers=[0]),
        {
            "router_aux_loss_coef": 0.1,
            "router_aux_loss_type": "per_router",
            "router_bias_update_rate": 0.001,
        },
    ),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    backend = "nccl" if request.param == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def traced_without_code_generation(monkeypatch, request):
    """Graph breaks and guards are settled before code is generated, which is slow on a CPU."""
    if not request.node.get_closest_marker("gpu"):
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend="aot_eager"))
    counters.clear()


def documents(step):
    """A different number of them each step, which always fill two rows."""
    lengths = [[20, 9, 30], [5, 7, 11, 13, 17], [32, 3, 3, 20]][step % 3]
    return [np.random.default_rng([step, n]).integers(1, tiny.VOCAB, n, np.int32) for n in lengths]


def run(
    model, device, dtype, *, loss=None, fast, packed, recompute=False, steps=4, more=(), kinds=None
):
    torch.manual_seed(0)
    loss = dict(loss or {})
    recipe = loss.pop("gates", {"mask_in_training": dtype == torch.float32})
    gates = GateSkipConfig(budget_warmup_steps=3, noise_steps=2, **recipe)
    loss = LossArguments("per_token_loss", **loss)
    handle = attach(model, gateskip=gates, chunk_loss=ChunkLossPlanConfig(), loss=loss)
    for technique in handle.techniques:
        technique.prepare(device, dtype, fast)
    prepare_blocks(handle, compile=fast, recompute=recompute)
    shard(model.train(), handle.techniques, device, dtype)
    batches = (
        packed_micro_batches(Packs(in_memory(rows), SEQ_LEN), 2, SEQ_LEN, device)
        if packed
        else micro_batches(rows, 8, device)
        for rows in map(documents, kinds or itertools.count())
    )
    logged = []
    with training_kernels(handle, packed) if fast or packed else nullcontext():
        train(handle, batches, steps, OptimConfig(lr=1e-3), callbacks=more, report=logged.append)
    return logged


def series(logged):
    keys = ("train/loss", "train/grad_norm", "train/tokens", "gateskip/kept", "router/aux_loss")
    return [step.get(key, 0) for step in logged for key in keys]


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("kind", MODELS)
def test_compiled_packed_steps_are_the_plain_ones_from_one_graph_a_kind_of_block(
    device, kind, recompute
):
    build, loss = MODELS[kind]
    exact = kind in ("llama", "distilled") and device.type == "cpu"  # experts compile in bf16 only
    dtype = torch.float32 if exact else torch.bfloat16
    plain = run(build(), device, dtype, loss=loss, fast=False, packed=False)
    fast = run(build(), device, dtype, loss=loss, fast=True, packed=True, recompute=recompute)

    assert series(fast) == pytest.approx(series(plain), rel=1e-4 if exact else 5e-2)
    assert not counters["graph_break"]
    kinds_of_block = 2 if kind in ("mova", "distilled") else 1  # the teacher's are a kind
    assert counters["stats"]["unique_graphs"] == kinds_of_block + 1  # and the last norm


def test_compiled_blocks_keep_their_own_attributes(one_rank):
    def build():
        model = tiny.model()
        model.model.layers[1].self_attn.scaling = 2.0
        return model

    plain, fast = (
        run(build(), torch.device("cpu"), torch.float32, fast=fast, packed=True, steps=1)
        for fast in (False, True)
    )
    assert series(fast) == pytest.approx(series(plain), rel=1e-4)


def test_a_block_falls_back_to_eager_when_the_compiler_fails(one_rank, monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda f, **_: torch._dynamo.optimize(broken)(f))
    model, batch = tiny.model(), tiny.batch([5])
    prepare_blocks(attach(model), compile=True, recompute=False, fallback_to_eager=True)
    torch.testing.assert_close(model(**batch).loss, tiny.model()(**batch).loss)


def test_recomputation_saves_one_tensor_a_block():
    def saved_tensors(layers):
        model, saved = tiny.model(num_hidden_layers=layers), []
        prepare_blocks(attach(model, gateskip=GateSkipConfig()), compile=False, recompute=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), print):
            model(**tiny.batch([5]), use_cache=False)
        return sum(size >= 5 * 64 for size in saved)

    assert saved_tensors(3) - saved_tensors(1) == 2


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("mistral", {"sliding_window": 4}), ("gpt2", {}), ("gpt_neox", {}), ("mixtral", {})],
)
def test_packing_keeps_documents_apart(one_rank, kind, keys):
    keys = keys | dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0)
    plain, packed = (
        run(tiny.model(kind, **keys), torch.device("cpu"), torch.float32, fast=False, packed=packed)
        for packed in (False, True)
    )
    assert series(packed) == pytest.approx(series(plain), rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("kind", MODELS)
def test_nothing_in_a_step_waits_for_the_gpu(device, kind, packed):
    order = []

    class Watching(Callback):
        def on_step_queued(self, number):
            order.append(number)
            torch.cuda.set_sync_debug_mode("error")

        def on_step_end(self, step):
            order.append(-step.number)
            return {}

        def close(self):
            torch.cuda.set_sync_debug_mode("default")

    build, loss = MODELS[kind]
    more = [Speed(1.0, device), PowerMonitor(ThrottleConfig(), device, None), Watching()]
    same = itertools.repeat(0)  # compiling for a new shape may wait
    run(build(), device, torch.bfloat16, loss=loss, fast=True, packed=packed, more=more, kinds=same)
    assert order == [1, 2, -1, 3, -2, 4, -3, -4]


def test_compiled_recomputation_saves_one_tensor_a_block_and_draws_the_same_dropout(device):
    def outcome(layers, **blocks):
        model = tiny.model(num_hidden_layers=layers, attention_dropout=0.3).to(device).train()
        prepare_blocks(attach(model), **blocks)
        batch, saved = {k: v.to(device) for k, v in tiny.batch([5]).items()}, set()
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t) or t, lambda t: t):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        inputs = sum(t.shape in ((1, 5, 64), (5, 64)) for t in saved)
        return inputs, [weight.grad for weight in model.parameters()]

    with torch._inductor.config.patch(fallback_random=True):
        one, three = (outcome(layers, compile=True, recompute=True) for layers in (1, 3))
    assert three[0] - one[0] == 2
    assert not counters["graph_break"]
    torch.testing.assert_close(three[1], outcome(3, compile=False, recompute=False)[1])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("gates", [None, GateSkipConfig()], ids=["plain", "gated"])
def test_offloading_frees_the_blocks_inputs_and_changes_no_gradient(device, gates, compile):
    def outcome(offload):
        torch.manual_seed(0)
        model, inputs = tiny.model(num_hidden_layers=4).to(device).train(), []
        prepare_blocks(
            attach(model, gateskip=gates), compile=compile, recompute=True, offload=offload
        )
        for block in model.model.layers[1:]:
            block.register_forward_pre_hook(
                lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage()))
            )
        for lengths in [5, 9], [30, 4], [7, 7]:
            inputs.clear()
            batch = {name: value.to(device) for name, value in tiny.batch(lengths).items()}
            loss = model(**batch, use_cache=False).loss
            held = [not one.expired() for one in inputs]
            if lengths == [30, 4]:  # a second pass must leave the first one's inputs alone
                loss = loss + model(batch["input_ids"].flip(1), use_cache=False).logits.mean()
            loss.backward()
        return held, tiny.gradients(model)

    (kept, expected), (held, gradients) = outcome(False), outcome(True)
    assert (kept, held) == ([True] * 3, [False, False, True])
    torch.testing.assert_close(gradients, expected)


def test_offloading_fetches_no_input_that_no_backward_pass_will_wait_for(monkeypatch):
    copies, model = [], tiny.model(num_hidden_layers=4).train()
    copy = offloading._Input._copy
    monkeypatch.setattr(offloading._Input, "_copy", lambda *given: copies.append(copy(*given)))
    for frozen in model.model.embed_tokens, model.model.layers[0]:
        frozen.requires_grad_(False)
    prepare_blocks(attach(model), compile=False, recompute=True, offload=True)
    loss = model(**tiny.batch([9]), use_cache=False).loss
    copies.clear()
    loss.backward()
    assert len(copies) == 2  # the last block's input never left
