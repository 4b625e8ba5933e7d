"""Several ranks through NCCL, against one. With too few GPUs, they share one.

NCCL refuses two ranks on one GPU only if they are on one host, so each claims a host of its own.
"""

import os
import signal
import subprocess
import sys

import pytest
import torch

from megaplug import Callback
from megaplug.base import distributed
from tests import tiny
from tests.commands import SCRIPTS, Run, command_line, environment_at, rank_variables

pytestmark = pytest.mark.gpu

STEPS = 8
_OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class Killed(Callback):
    def on_step_end(self, step):
        if step.number == 6 and distributed.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return {}


def job_for(family, folder, tokenizer, text):
    tiny.model(family, hidden_size=128, intermediate_size=256).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return (
        *("+experiment=gateskip", f"model.model_name_or_path={folder / 'model'}"),
        *(f"data.train={text}", "data.seq_len=64", f"train.steps={STEPS}", "train.batch_size=16"),
        *("train.micro_batch_size=4", "gateskip.calibration_rows=16", "gateskip.priming_tokens=0"),
        *("eval.enabled=false", "export.enabled=false", "wandb.mode=disabled"),
        *("report.enabled=false", "parallel.nproc=1", "parallel.timeout_minutes=4"),
    )


def started(folder, ranks, *keys):
    folder.parent.mkdir(exist_ok=True)
    shared = environment_at(folder.parent / "home") | _OVER_LOOPBACK
    shared["PYTHONPATH"] = os.pathsep.join([str(SCRIPTS.parent), *sys.path])
    del shared["CUDA_VISIBLE_DEVICES"]
    processes = []
    for rank, place in enumerate(rank_variables(nodes=ranks, ranks_per_node=1)):
        gpu = {"LOCAL_RANK": str(rank % torch.cuda.device_count()), "NCCL_HOSTID": f"host-{rank}"}
        with folder.with_suffix(".log").open("a") as log:
            command = [sys.executable, *command_line("train", folder, keys)]
            variables = shared | (place | gpu if ranks > 1 else {})
            processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
    return processes


def finished(folder, processes):
    try:
        statuses = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return Run(folder, max(map(abs, statuses)), folder.with_suffix(".log").read_text())


def on_one_and_on(ranks, folder, keys, more=()):
    running = {1: started(folder / "1", 1, *keys, "train.cuda_graph=false")}
    running[ranks] = started(folder / str(ranks), ranks, *keys, *more)
    return [finished(folder / str(count), one).succeeded() for count, one in running.items()]


def assert_agree(ours, theirs, within=2e-3):
    """In bf16. Rounding may also move a token across the gates' threshold."""
    assert ours.series("train/tokens") == theirs.series("train/tokens")
    assert ours.series("train/loss") == pytest.approx(theirs.series("train/loss"), rel=within)
    norms = [done.series("train/grad_norm") for done in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=25 * within)


def test_the_main_job_compiled_and_captured_to_its_file(tmp_path, tokenizer, text):
    keys = (*job_for("llama", tmp_path, tokenizer, text), "train.compile=true")
    keys += ("eval.enabled=true", "eval.max_rows=8", "export.enabled=true", "export.check=false")
    keys += ("export.recover_steps=20", "export.recover_rows=32", "gateskip.settle_steps=4")
    one, two = on_one_and_on(2, tmp_path, keys, ["train.cuda_graph=true"])
    assert "The step runs as a CUDA graph" in two.output
    # Compiled kernels round by how they were tuned, and then the gates' masks part the two runs.
    assert two.series("train/loss")[:3] == pytest.approx(one.series("train/loss")[:3], rel=1e-3)
    assert_agree(two, one, within=1e-2)
    for key in ("eval/perplexity", "export/perplexity"):
        assert two.summary[key] == pytest.approx(one.summary[key], rel=0.05)


@pytest.mark.parametrize(
    ("family", "keys", "within"),
    [
        ("llama", ["train.precision=fp8"], 1e-2),
        ("qwen3_moe", ["model.loss_cfg.router_bias_update_rate=0.01"], 2e-3),
        ("llama", ["lora.enabled=true", "data.packing=true"], 2e-3),
    ],
    ids=["fp8", "experts", "lora"],
)
def test_two_ranks_train_as_one_does(tmp_path, tokenizer, text, family, keys, within):
    keys = (*job_for(family, tmp_path, tokenizer, text), *keys)
    one, two = on_one_and_on(2, tmp_path, keys)
    assert_agree(two, one, within)


def test_hybrid_sharding_on_four(tmp_path, tokenizer, text):
    keys = job_for("llama", tmp_path, tokenizer, text)
    one, four = on_one_and_on(
        4, tmp_path, keys, ["parallel.replicas=2", "train.micro_batch_size=2"]
    )
    assert_agree(four, one)


def test_a_killed_rank_ends_the_run_and_one_rank_resumes_it(tmp_path, tokenizer, text):
    keys = (*job_for("llama", tmp_path, tokenizer, text), "checkpoint.every=2")
    alone, folder = started(tmp_path / "whole", 1, *keys), tmp_path / "parts"
    ranks = started(folder, 2, *keys, f"+callbacks.fault={{_target_:{__name__}.Killed}}")
    finished(folder, ranks)
    assert ranks[1].returncode == -signal.SIGKILL
    assert ranks[0].returncode != 0
    resumed = finished(folder, started(folder, 1, *keys)).succeeded()
    assert "Resuming after step" in resumed.output
    assert_agree(resumed, finished(tmp_path / "whole", alone).succeeded())
