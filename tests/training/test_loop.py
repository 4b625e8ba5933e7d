import itertools

import pytest
import torch

from megaplug import ChunkLossPlanConfig, GateSkipConfig, LossArguments, attach
from megaplug.base.callback import Callback
from megaplug.config import OptimConfig
from megaplug.errors import TrainingError
from megaplug.models.structure import find_branches
from megaplug.training import loop
from megaplug.training.loop import train
from megaplug.training.optimizer import lr_multiplier
from megaplug.training.sharding import shard
from tests import tiny

pytestmark = pytest.mark.usefixtures("one_rank")


def sharded(gateskip=None, dtype=torch.float32, model=None):
    model = model or tiny.model()
    loss = LossArguments("per_token_loss")
    handle = attach(model, gateskip=gateskip, chunk_loss=ChunkLossPlanConfig(), loss=loss)
    shard(model.train(), handle.techniques, torch.device("cpu"), dtype)
    return handle


def run(handle, micro_batches, steps, config=None, callbacks=()):
    logged = []
    batches = itertools.repeat(micro_batches)
    train(
        handle, batches, steps, config or OptimConfig(), callbacks=callbacks, report=logged.append
    )
    return logged


def weights(model):
    return {name: p.full_tensor().detach().clone() for name, p in model.named_parameters()}


def test_the_loop_equals_a_plain_pytorch_one():
    batch = tiny.batch([12, 3, 7, 9])
    config = OptimConfig(lr=1e-2, weight_decay=0.1, max_grad_norm=0.5, schedule="linear")
    stock = tiny.model().train()
    groups = [
        {"params": [p for p in stock.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in stock.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer, expected = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for lr in (1e-2, 7e-3, 4e-3, 1e-3):
        for group in optimizer.param_groups:
            group["lr"] = lr
        (loss := stock(**batch).loss).backward()
        expected += [
            lr,
            loss.item(),
            torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5).item(),
        ]
        optimizer.step()
        optimizer.zero_grad()

    halves = tiny.split(batch, 2)
    logged = run(sharded(), halves, 4, config)

    ours = [m[key] for m in logged for key in ("train/lr", "train/loss", "train/grad_norm")]
    assert ours == pytest.approx(expected, rel=1e-3)


def test_on_a_gpu_a_step_is_read_only_once_the_next_is_queued(monkeypatch):
    monkeypatch.setattr(loop, "_steps_ahead", lambda *_: 1)
    order, noting = [], Callback()
    noting.on_step_queued = order.append
    noting.on_step_end = lambda step: order.append(-step.number) or {}
    run(sharded(), [tiny.batch([5])], 3, callbacks=[noting])
    assert order == [1, 2, -1, 3, -2, -3]


def test_cosine_schedule_warms_up_and_ends_at_its_floor():
    shares = [lr_multiplier(OptimConfig(warmup_steps=2), step, 6) for step in (1, 2, 4, 6)]
    assert shares == pytest.approx([0.5, 1, 0.55, 0.1])


def test_gates_have_their_own_rate_and_a_frozen_backbone_stays():
    handle = sharded(GateSkipConfig(), model=tiny.model().requires_grad_(False))
    model = handle.model
    before = weights(model)
    run(handle, [tiny.batch([9])], 1, OptimConfig(lr=0.5, gate_lr=0.01))
    moved = {name: float((p - before[name]).abs().max()) for name, p in weights(model).items()}
    assert {name: size for name, size in moved.items() if size} == pytest.approx(
        {"gateskip.weight": 0.01, "gateskip.bias": 0.01}, rel=1e-2
    )


def test_in_bf16_the_gates_stay_fp32_and_meet_the_budget():
    config = GateSkipConfig(mask_in_training=True, budget_warmup_steps=2, budget_end=0.7)
    handle = sharded(config, torch.bfloat16)
    model = handle.model
    dtypes = {}
    for name, module in {"gates": handle.gates, "mlp": model.model.layers[0].mlp}.items():
        module.register_forward_hook(lambda _, __, out, n=name: dtypes.update({n: out[0].dtype}))
    callbacks = []

    logged = run(handle, [tiny.batch([64] * 4)], 4, OptimConfig(gate_lr=1e-5), callbacks)

    assert dtypes == {"gates": torch.float32, "mlp": torch.bfloat16}
    assert [m["gateskip/budget"] for m in logged] == pytest.approx([0.85, 0.7, 0.7, 0.7])
    assert [m["gateskip/kept"] for m in logged] == pytest.approx([1, 0.85, 0.7, 0.7], abs=0.04)
    costs = {"attention": 2 * 64, "mlp": 3 * 96}
    skipped = sum(
        logged[-1][f"gateskip/sparsity/{layer}.{role}"] * cost
        for layer in range(3)
        for role, cost in costs.items()
    )
    assert skipped / (3 * sum(costs.values())) == pytest.approx(
        logged[-1]["gateskip/sparsity"], abs=1e-5
    )


def test_under_a_thousandth_of_the_masks_flip_between_batch_splits():
    batch, masks = tiny.batch([64, 30, 64, 51]), []
    for size in (4, 1):
        torch.manual_seed(0)
        handle = sharded(GateSkipConfig(mask_in_training=True, budget_warmup_steps=3))
        model = handle.model
        skipped = [[] for _ in find_branches(model)]
        for seen, branch in zip(skipped, find_branches(model), strict=True):
            branch.body.register_forward_hook(
                lambda _, __, out, seen=seen: seen.append(
                    (out[0] if isinstance(out, tuple) else out).eq(0).all(-1)
                )
            )
        parts = tiny.split(batch, size)
        run(handle, parts, 10)
        masks.append(torch.stack([torch.cat(seen) for seen in skipped]).float())
    assert masks[0].mean() > 0.1
    assert (masks[0] - masks[1]).abs().mean() < 1e-3


def test_gates_that_are_cast_with_no_shards_to_restore_them_are_refused():
    gates = attach(model := tiny.model(), gateskip=GateSkipConfig()).gates
    gates.weight.data = gates.weight.data.bfloat16()  # as FSDP1 shows them
    with pytest.raises(TrainingError, match="Keep them in fp32"):
        model(tiny.tokens())


def test_a_step_without_targets_is_reported_and_leaves_the_weights():
    handle = sharded(GateSkipConfig())
    model = handle.model
    before, batch = weights(model), tiny.batch([5])
    batch["labels"][:] = -100
    assert run(handle, [batch], 1, OptimConfig(weight_decay=0.1))[0]["train/tokens"] == 0
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_the_run_and_closes_callbacks():
    closed = []

    class Closing(Callback):
        def close(self):
            closed.append(True)

    model = tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(TrainingError, match="not been finite from step 1 to 1"):
        run(sharded(model=model), [tiny.batch([5])], 3, callbacks=[Closing()])
    assert closed == [True]
