"""Two real processes under FSDP2, against one plain model."""

import pytest
import torch
import torch.distributed as dist

from megaplug import ChunkLossPlanConfig, GateSkipConfig, LossArguments, attach
from megaplug.training.sharding import shard
from tests import tiny

# name: (model, loss_type, router coefficient, row lengths). The rows are dealt out in order.
CASES = {
    "uneven rows": ("llama", "per_token_loss", 0, [2, 10, 40, 33]),
    "one rank all padding": ("llama", "per_token_loss", 0, [30, 9, 0, 0]),
    "token_loss": ("llama", "token_loss", 0, [2, 10]),
    "identical rows with a router": ("qwen3_moe", "per_token_loss", 0.1, [12] * 4),
}


def one_step(name, rank=None):
    kind, loss_type, coefficient, lengths = CASES[name]
    batch = tiny.batch(lengths)
    if coefficient:  # the balance loss is not linear in the batch
        batch = {key: value[:1].expand_as(value) for key, value in batch.items()}
    torch.manual_seed(0)
    model = tiny.model(kind).train()
    # token_loss is exact across ranks for the cross-entropy alone
    gateskip = GateSkipConfig(
        enabled=loss_type != "token_loss", mask_in_training=True, budget_warmup_steps=0
    )
    loss = LossArguments(loss_type, coefficient)
    handle = attach(
        model, gateskip=gateskip, chunk_loss=ChunkLossPlanConfig(chunk_size=7), loss=loss
    )
    if handle.gates:
        handle.gates.threshold.fill_(2.95)
    parts = [batch]
    if rank is not None:
        shard(model, torch.device("cpu"), torch.float32)
        mine = torch.arange(len(lengths)).chunk(2)[rank].tolist()
        parts = [{key: value[[row]] for key, value in batch.items()} for row in mine]
    handle.begin_step(parts)
    for part in parts:
        model(**part, use_cache=False).loss.backward()
    metrics = handle.end_step()
    if handle.gates:
        metrics |= {
            "threshold": handle.gates.threshold.item(),
            "kept": handle.gates.last_step.kept(),
        }
    gradients = tiny.gradients(model)
    return metrics, {key: g if rank is None else g.full_tensor() for key, g in gradients.items()}


def rank_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2
    )
    torch.save({name: one_step(name, rank) for name in CASES}, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.start_processes(rank_main, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_one_processs_loss_gradients_and_masks(by_rank, name):
    metrics, gradients = one_step(name)
    for results in by_rank:
        assert results[name][0] == pytest.approx(metrics, rel=1e-5)
        torch.testing.assert_close(results[name][1], gradients)
