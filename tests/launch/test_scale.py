"""Hybrid sharding, offload, several nodes and their launchers, against one rank."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
import yaml
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore

from megaplug import GateSkipConfig, ModelArguments, attach, load
from megaplug.config import ParallelConfig
from megaplug.models.io import loading, saving
from megaplug.models.io.meta_model import new_meta_model, saved_meta_model
from megaplug.training.sharding import shard
from tests import tiny
from tests.commands import (
    Run,
    command_line,
    compose,
    environment_at,
    free_port,
    rank_variables,
    run,
    start,
)


@pytest.fixture(scope="module")
def job(tmp_path_factory, tokenizer, text):
    path = tmp_path_factory.mktemp("moe")
    tiny.model("mixtral").save_pretrained(path)
    tokenizer.save_pretrained(path)
    return (
        *("+experiment=gateskip", f"model.model_name_or_path={path}", f"data.train={text}"),
        *("data.seq_len=32", "train.steps=3", "train.batch_size=8", "train.micro_batch_size=2"),
        *("model.loss_cfg.router_bias_update_rate=0.01", "gateskip.calibration_rows=8"),
        *("eval.enabled=false", "export.enabled=false", "wandb.mode=disabled"),
        "report.enabled=false",
    )


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    return run("train", tmp_path_factory.mktemp("alone") / "run", *job).succeeded()


def assert_agrees(ours, theirs):
    for key in ("train/loss", "train/grad_norm"):
        assert ours.series(key) == pytest.approx(theirs.series(key), abs=1e-4)
    assert (ours.folder / "checkpoints/step-3/__1_0.distcp").exists()
    weights = (load(done.folder / "model").state_dict() for done in (ours, theirs))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def saving_in_small_parts():
    saving.PART_BYTES = 2**19


def test_hybrid_sharding_with_offload_and_recomputation_saved_in_parts(job, alone, tmp_path):
    keys = ("parallel.nproc=4", "parallel.replicas=2", "parallel.cpu_offload=true")
    keys += ("train.recompute=true", "train.micro_batch_size=1")
    done = start("train", tmp_path / "run", *job, *keys, before=saving_in_small_parts).wait()
    assert_agrees(done.succeeded(), alone)
    assert "loads them whole" not in done.output
    assert len(list(done.folder.glob("model/model-*.safetensors"))) >= 3
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        done.folder / "model", output_loading_info=True
    )
    assert not plain[1]["missing_keys"]


def test_nodes_with_different_text_are_refused(job, tmp_path):
    (stale := tmp_path / "stale.txt").write_text(tiny.address(2))
    jobs = job, (*job, f"data.train={stale}")
    nodes = [
        start("train", tmp_path / f"stamp-{n}", *jobs[n], variables=variables)
        for n, variables in enumerate(rank_variables(nodes=2, ranks_per_node=1))
    ]
    first, second = (node.wait() for node in nodes)
    assert (first.status, second.status) == (1, 1), first.output + second.output
    assert "not the same on every rank" in first.output


def test_torchruns_two_nodes_agree_on_one_run_folder(job, alone, tmp_path):
    launcher = (
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
    )
    with (output := tmp_path / "output").open("a") as file:
        nodes = [
            subprocess.Popen(
                [*launcher, f"--node-rank={n}", *command_line("train", tmp_path / name, job)],
                env=environment_at(tmp_path / "home") | {"OMP_NUM_THREADS": "1"},
                stdout=file,
                stderr=file,
            )
            for n, name in enumerate(("stamp-0", "stamp-1"))
        ]
    assert [node.wait(600) for node in nodes] == [0, 0], output.read_text()
    assert_agrees(Run(tmp_path / "stamp-0", 0, ""), alone)
    assert not (tmp_path / "stamp-1").exists()


def test_accelerates_ranks_are_used_and_the_first_runs_the_later_stages(job, alone, tmp_path):
    """accelerate starts them through torchrun, so this is torchrun on one node too."""
    launcher = (
        *("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"),
        *("--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"),
    )
    stages = ("eval.enabled=true", "export.enabled=true", "report.enabled=true")
    done = run("train", tmp_path / "run", *job, *stages, launcher=launcher).succeeded()
    assert_agrees(done, alone)
    assert done.output.count("2 ranks") == 1
    assert {"eval/perplexity", "export/perplexity"} <= done.summary.keys()
    assert (done.folder / "report.html").exists()


ACCELERATE = {"compute_environment": "LOCAL_MACHINE", "debug": False, "downcast_bf16": "no"}
ACCELERATE |= {"gpu_ids": "all", "machine_rank": 0, "main_training_function": "main"}
ACCELERATE |= {"mixed_precision": "bf16", "num_machines": 1, "num_processes": 2}
ACCELERATE |= {"rdzv_backend": "static", "same_network": True, "use_cpu": False}
ACCELERATES_FSDP = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
ACCELERATES_FSDP |= {"fsdp_cpu_ram_efficient_loading": True, "fsdp_reshard_after_forward": True}


@pytest.mark.parametrize(
    "kind",
    [
        {"distributed_type": "MULTI_GPU"},
        {"distributed_type": "FSDP", "fsdp_config": ACCELERATES_FSDP},
    ],
    ids=["DDP", "FSDP"],
)
def test_accelerates_config_file_starts_the_ranks_and_changes_nothing_else(job, tmp_path, kind):
    """Under its FSDP settings, transformers would load the weights on the first rank alone."""
    address = {"main_process_ip": "127.0.0.1", "main_process_port": free_port()}
    (file := tmp_path / "accelerate.yaml").write_text(yaml.safe_dump(ACCELERATE | kind | address))
    launcher = ("-m", "accelerate.commands.launch", f"--config_file={file}")
    keys = *job, "gateskip.generated_rows=4", "export.enabled=true", "export.recover_steps=2"
    keys += (
        "export.dtype=q4_0",
        "export.recover_rows=4",
        "export.check=false",
        "export.architecture=native",
    )
    done = run("train", tmp_path / "run", *keys, launcher=launcher).succeeded()
    ours = run("train", tmp_path / "ours", *keys, "parallel.nproc=2").succeeded()
    assert_agrees(done, ours)
    assert done.summary["export/recover_loss"] == pytest.approx(
        ours.summary["export/recover_loss"], rel=1e-3
    )


def test_submitits_tasks_become_ranks_and_a_failure_is_reported(
    job, alone, text, tmp_path, monkeypatch
):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    launcher = ("-m", "hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
    done = run("train", tmp_path / "sweep", *launcher, *job, f"data.train={text},none.txt")
    assert_agrees(Run(done.folder / "0", 0, ""), alone)
    assert done.status == 1
    assert "Error: data.train: " in done.output
    assert "2 jobs" in (done.folder / "report.html").read_text()


def test_a_rank_holds_one_unit_whole_at_a_time(tmp_path):
    tiny.model(num_hidden_layers=6).save_pretrained(tmp_path)
    arguments = ModelArguments(model_name_or_path=str(tmp_path))
    meta = saved_meta_model(arguments, loading.load_config(arguments), "sdpa")
    fill, alive, held = meta.materializer(model := meta.model), {}, []

    def watched(unit):
        fill(unit)
        whole = [w for w in unit.parameters() if type(w) is torch.nn.Parameter]
        alive.update({StorageWeakRef(w.untyped_storage()): w.numel() for w in whole})
        held.append(sum(size for storage, size in alive.items() if not storage.expired()))

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=8)
    try:
        shard(model, [], torch.device("cpu"), torch.float32, materialize=watched)
    finally:
        dist.destroy_process_group()
    assert len(held) == 7
    assert 0 < max(held) < model.num_parameters() / 6


@pytest.mark.parametrize("replicas", [1, 8])
def test_the_36b_model_is_built_and_sharded_for_64_ranks(replicas):
    arguments = compose("model=k2_horizon_36b", "model.model_name_or_path=null").model
    model = new_meta_model(arguments, loading.load_config(arguments), "sdpa").model
    total = model.num_parameters()
    techniques = attach(model, gateskip=GateSkipConfig(), loss=arguments.loss_cfg).techniques
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=64)
    try:
        shard(
            model,
            techniques,
            torch.device("cpu"),
            torch.bfloat16,
            ParallelConfig(replicas=replicas),
        )
    finally:
        dist.destroy_process_group()
    held = sum(getattr(weight, "_local_tensor", weight).numel() for weight in model.parameters())
    assert total == pytest.approx(37.4e9, rel=0.01)
    # A hundred experts do not divide by 64, so the first 50 ranks hold two each.
    assert total / 64 * replicas <= held < 1.3 * total / 64 * replicas
