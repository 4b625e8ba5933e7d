"""What a run leaves when a callback, validation or a save fails, or training ruins the model."""

import json
import os
import re
import signal
import sys
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import hydra
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megaplug import Callback, load
from megaplug.base import distributed
from megaplug.cli import hydra_app
from megaplug.config import CheckpointConfig, JobConfig
from megaplug.errors import ConfigError, Stopped, TrainingError
from megaplug.jobs import fit, run_setup
from megaplug.jobs.resume import ResumeState, find_resume_state
from megaplug.launch import signals
from megaplug.reporting.run_folder import RunFolder
from megaplug.training import failures
from megaplug.training.checkpoints import folders
from tests import faults
from tests.commands import SCRIPTS, compose, run, start
from tests.jobs.test_resuming import saved_steps, steps_logged


@pytest.fixture(scope="module")
def job(model_path, text):
    return (
        *("+experiment=gateskip", f"model.model_name_or_path={model_path}", f"data.train={text}"),
        *("data.seq_len=32", "train.steps=4", "eval.max_rows=4", "gateskip.calibration_rows=4"),
        *("generate.prompts=[]", "export.enabled=false", "wandb.mode=disabled"),
        "report.enabled=false",
    )


class Faulty(Callback):
    """Goes wrong in one way, on one rank."""

    def __init__(self, way, step=4, rank=0):
        self.way, self.step = way if distributed.rank() == rank else None, step
        self.sums = way == "before a collective"

    def on_step_end(self, step):
        if step.number != self.step:
            return {}
        if self.way in ("step", "before a collective"):
            raise LookupError("my own bug")
        if self.way == "exit":
            sys.exit(0)
        if self.sums:
            dist.all_reduce(torch.zeros(1))
        if self.way == "warning":
            os.kill(os.getpid(), signal.SIGUSR2)
        return {"note": "best"} if self.way == "text" else {}

    def on_train_end(self):
        if self.way == "end":
            raise LookupError("my own bug")

    def state(self):
        return {"seen": {1, 2}} if self.way == "state" else {}

    def close(self):
        if self.way == "close":
            raise LookupError("my own bug")


def faulty(way, step=4, rank=0):
    return f"+callbacks.mine={{_target_:{__name__}.Faulty,way:'{way}',step:{step},rank:{rank}}}"


def assert_saved_then_failed(done, step, message):
    assert (done.status, saved_steps(done.folder)) == (1, [step]), done.output
    assert re.search(message, done.output), done.output
    assert folders.newest(done.folder / "checkpoints")[0].step == steps_logged(done.folder) == step
    if step == 4:
        assert load(done.folder / "model").gateskip.budget == 0.8
    else:
        assert not (done.folder / "model").exists()


@pytest.mark.parametrize(
    ("way", "step", "message"),
    [
        ("exit", 2, "has called sys.exit"),
        ("step", 4, "LookupError: my own bug"),
        ("text", 2, "callbacks.mine returned {'note': 'best'}"),
        ("end", 4, "LookupError: my own bug"),
        ("close", 4, "LookupError: my own bug"),
    ],
)
def test_a_failing_callback_ends_the_run_once_it_is_saved(job, tmp_path, way, step, message):
    done = run("train", tmp_path / "run", *job, faulty(way, step))
    assert_saved_then_failed(done, step, message)


@pytest.mark.parametrize(("way", "step"), [("step", 2), ("step", 4), ("end", 4)])
def test_all_ranks_save_when_one_ranks_callback_fails(job, tmp_path, way, step):
    keys = (*job, faulty(way, step, rank=1), "parallel.nproc=2")
    done = run("train", tmp_path / "run", *keys)
    assert_saved_then_failed(done, step, "Rank 1 has failed with LookupError: my own bug")


def _impatient_ranks():
    failures.PATIENCE = timedelta(seconds=1)


def test_a_rank_that_leaves_the_others_in_a_collective_ends_the_run(job, tmp_path):
    keys = (*job, faulty("before a collective", 2, rank=1), "parallel.nproc=2")
    done = start("train", tmp_path / "run", *keys, before=_impatient_ranks).wait()
    assert (done.status, "LookupError: my own bug" in done.output) == (1, True), done.output


def _failing_inside_validation():
    validate = fit._validate

    def failing(prepared, handle, attention):
        fault = partial(faults.raising, MemoryError())
        with handle.model.model.layers[1].mlp.register_forward_hook(fault):
            return validate(prepared, handle, attention)

    fit._validate = failing


@pytest.mark.parametrize("step", [2, 4])
def test_a_failing_validation_ends_the_run_once_it_is_saved(job, tmp_path, step):
    keys = (*job, f"eval.every={step}")
    done = start("train", tmp_path / "run", *keys, before=_failing_inside_validation).wait()
    assert_saved_then_failed(done, step, "out of memory")


def test_a_failing_last_validation_loses_no_blocks_adapters(job, tmp_path):
    keys = (*job, "eval.every=4", "lora.enabled=true", "optim.lr=1e-2", "train.precision=bf16")
    keys += ("checkpoint.enabled=false",)
    whole = run("train", tmp_path / "whole", *keys).succeeded()
    failed = start("train", tmp_path / "run", *keys, before=_failing_inside_validation).wait()
    assert "out of memory" in failed.output
    saved = (load_file(done.folder / "model/model.safetensors") for done in (failed, whole))
    torch.testing.assert_close(*saved, atol=0, rtol=0)


def test_a_state_that_is_not_json_is_not_dropped_unnoticed(job, tmp_path):
    keys = (*job, faulty("state"), "checkpoint.every=2")
    done = run("train", tmp_path / "run", *keys)
    assert_saved_then_failed(done, 2, "state of callbacks.mine cannot be saved: a set is not JSON")
    with pytest.raises(ConfigError, match=r"add checkpoint.may_change=\[callbacks.mine\]"):
        find_resume_state(RunFolder(done.folder), compose(*keys[1:]))
    allowed = compose(*keys[1:], "checkpoint.may_change=[callbacks.mine]")
    assert find_resume_state(RunFolder(done.folder), allowed).step == 2


def test_a_last_checkpoint_that_fails_fails_the_run_after_the_model(job, tmp_path):
    before = partial(faults.breaking, "megaplug.training.checkpoints.folders.fsync")
    done = start("train", tmp_path / "run", *job, before=before).wait()
    assert (done.status, (done.folder / "model").exists()) == (1, True)
    assert "Error: The checkpoint of step 4 has failed" in done.output
    assert "eval/perplexity" in run("train", done.folder, *job).succeeded().summary


@pytest.mark.parametrize(
    "changes", [(), ("eval.enabled=false", "gateskip.enabled=false", "train.steps=1")]
)
def test_a_ruined_model_is_a_failure_each_time_and_is_not_exported(job, tmp_path, changes):
    for _ in range(2):
        done = run("train", tmp_path / "run", *job, "optim.lr=10", "export.enabled=true", *changes)
        assert done.status == 1
        assert re.search("Error: Training has diverged.*lower optim.lr", done.output), done.output
        assert (done.folder / "model").exists()
        assert not (done.folder / "model.gguf").exists()


def test_a_job_that_submitit_requeues_goes_on_from_the_warning(job, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS.parent))
    keys = ("-m", "hydra/launcher=submitit_local", *job, faulty("warning", 2))
    done = run("train", tmp_path / "sweep", *keys).succeeded()
    log = (done.folder / "0/run.log").read_text()
    assert re.search("Stopping after step 3, which is saved.*Resuming after step 3", log, re.S)
    assert json.loads((done.folder / "0/run.json").read_text())["finished"]


@pytest.mark.parametrize(
    ("answer", "ending", "message"),
    [
        (SystemExit(144), SystemExit, "144"),
        (None, SystemExit, "0"),
        (RuntimeError("Job not requeued."), TrainingError, "not requeued.*max_num_timeout"),
    ],
    ids=["the first task", "another task", "out of requeues"],
)
def test_a_preemptions_warning_reaches_submitit_after_the_save(
    monkeypatch, answer, ending, message
):
    monkeypatch.setitem(sys.modules, "submitit", mock.Mock())
    before = signal.signal(signal.SIGUSR2, handler := mock.Mock(side_effect=answer))

    def preempted():
        with (
            signals.requeue_on_warning(),
            signals.raise_on_signal(),
            signals.defer_signals() as received,
        ):
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGUSR2)
            handler.assert_not_called()
            raise Stopped(received())

    try:
        with pytest.raises(ending, match=message):
            preempted()
    finally:
        signal.signal(signal.SIGUSR2, before)
    handler.assert_called_once_with(signal.SIGUSR2, None)


def test_a_node_that_cannot_see_the_folder_stops_a_run_with_checkpoints(tmp_path, monkeypatch):
    def record(job):
        context = SimpleNamespace(job=job, folder=RunFolder(tmp_path))
        parts = {"data": SimpleNamespace(overlaps={}), "digests": {"eval": ""}}
        run_setup.record_run(SimpleNamespace(context=context, resume=ResumeState(), **parts))

    monkeypatch.setattr(RunFolder, "read_record", lambda _: {})
    record(JobConfig(checkpoint=CheckpointConfig(enabled=False)))
    with pytest.raises(ConfigError, match="not every node sees it"):
        record(JobConfig())


def test_commands_that_start_in_one_second_get_a_folder_each():
    hydra_app.register()
    with hydra.initialize_config_dir(str(hydra_app.CONF), version_base="1.3"):
        blocks = [hydra.compose("config", return_hydra_config=True).hydra for _ in range(3)]
    assert len({folder for block in blocks for folder in (block.run.dir, block.sweep.dir)}) == 6
