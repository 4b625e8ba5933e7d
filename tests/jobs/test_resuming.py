"""Checkpoints and faults, each with real processes, against a run that nothing interrupts."""

import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from megaplug import load
from megaplug.errors import CheckpointError
from megaplug.jobs.resume import find_resume_state
from megaplug.reporting.console import last_ending
from megaplug.reporting.run_folder import RunFolder
from tests import faults, tiny
from tests.commands import (
    FIRST_RECIPE,
    Run,
    compose,
    environment_at,
    run,
    start,
    wandb_history,
)
from tests.training.test_checkpoints import overwrite

STEPS = 24
TIMED = re.compile("tokens_per_s|tflops|memory|time_s|^time/")
DROPOUT = "model.attention_dropout=0.1"


def job_in(folder, tokenizer, layers):
    """A tied model with gates, a teacher and biased routers, on documents of unequal length."""
    model = tiny.model("qwen3_moe", tie_word_embeddings=True, num_hidden_layers=layers)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    texts = [f"{n}. {tiny.address()[90 * n :][: 30 + 3 * n]}" for n in range(20)]
    (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return (
        *("+experiment=gateskip", f"model.model_name_or_path={folder / 'model'}"),
        *(f"data.train={folder / 'text.jsonl'}", "data.seq_len=32", "gateskip.generated_rows=3"),
        *(f"train.steps={STEPS}", "train.batch_size=4", "train.micro_batch_size=2"),
        *("model.loss_cfg.router_bias_update_rate=0.01", "gateskip.calibration_rows=4"),
        *("generate.prompts=[]", "export.enabled=false", "wandb.mode=disabled"),
        *("checkpoint.every=4", "report.enabled=false"),
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory, tokenizer):
    return job_in(tmp_path_factory.mktemp("given"), tokenizer, layers=2)


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    return run("train", folder, *job, "checkpoint.keep=null").succeeded()


@pytest.fixture(scope="module")
def whole_with_dropout(job, tmp_path_factory):
    keys = DROPOUT, "checkpoint.enabled=false"
    return run("train", tmp_path_factory.mktemp("dropout") / "run", *job, *keys).succeeded()


@pytest.fixture
def halfway(whole, tmp_path):
    """The folder as a kill after step 12 would have left it."""
    later = ("model", "summary.json", "step-16", "step-20", "step-24")
    folder = shutil.copytree(whole.folder, tmp_path / "run", ignore=lambda *_: later)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"finished": False}))
    return folder


def untimed(metrics):
    return {key: value for key, value in metrics.items() if not TIMED.search(key)}


def assert_same(ours, theirs):
    assert list(map(untimed, ours.metrics)) == list(map(untimed, theirs.metrics))
    assert untimed(ours.summary) == untimed(theirs.summary)
    for name in ("model/model.safetensors", "model/gateskip.safetensors"):
        weights = (load_file(done.folder / name) for done in (ours, theirs))
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def steps_logged(folder):
    with suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_text().count("\n")
    return 0


def faulty(folder, job, step, action, rank=0, ranks=1):
    before = partial(faults.at_step, step, action, rank)
    return start("train", folder, *job, f"parallel.nproc={ranks}", before=before)


def processes_of(running):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == running.process.pid and process.status() != "zombie":
                found.append(process)
    return found


def none_is_left(running):
    deadline = time.monotonic() + 20
    while processes_of(running) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not processes_of(running)


def stop_after_step_6(folder, keys, number):
    stopped = faulty(folder, keys, 6, partial(faults.signalling, number)).wait()
    assert (stopped.status, saved_steps(folder)) == (128 + number, [4, 6]), stopped.output
    assert "Traceback" not in stopped.output
    assert stopped.output.count(f"hydra.run.dir={folder}") == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_another_signal_saves_the_step_too(job, whole, tmp_path, number):
    stop_after_step_6(tmp_path / "run", job, number)
    logged = Run(tmp_path / "run", 0, "").series("train/loss")
    assert logged == whole.series("train/loss")[:6]


def test_sigterm_saves_the_step_and_the_run_goes_on_exactly(job, whole, tmp_path):
    folder, keys = tmp_path / "run", (*job, "wandb.mode=offline")
    stop_after_step_6(folder, keys, signal.SIGTERM)
    resumed = run("train", folder, *keys).succeeded()
    assert "Resuming after step 6" in resumed.output
    assert_same(resumed, whole)
    assert saved_steps(folder) == [20, 24]
    history = wandb_history(folder)
    assert [step["_step"] for step in history] == list(range(1, STEPS + 1))
    assert [step["train/loss"] for step in history] == whole.series("train/loss")
    model = load(folder / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_printed_command_resumes_a_folder_with_an_odd_name(job, whole, tmp_path):
    odd = tmp_path / "Ann's run (1), é"
    quoted = str(odd).replace("'", "\\'")
    before = partial(faults.at_step, 21, partial(faults.signalling, signal.SIGTERM))
    stopped = start("train", tmp_path / "x", *job, before=partial(_elsewhere, quoted, before))
    command = shlex.split(stopped.wait().output.splitlines()[-2])
    subprocess.run(command, cwd=tmp_path, env=environment_at(tmp_path / "home"), check=True)
    assert_same(Run(odd, 0, ""), whole)


def _elsewhere(folder, then):
    sys.argv[-1] = f"hydra.run.dir='{folder}'"
    then()


def test_twenty_kills_at_random_times_end_in_the_same_weights(job, whole_with_dropout, tmp_path):
    folder, draws = tmp_path / "run", random.Random(0)
    keys, during_a_save = (*job, DROPOUT, "checkpoint.every=1"), 0

    def drafts():
        with suppress(FileNotFoundError):  # one has just been published
            return {path.stat().st_ctime_ns for path in folder.glob("checkpoints/.step-*.partial")}
        return set()

    for kill in range(20):
        earlier, running = drafts(), start("train", folder, *keys)
        if kill % 5 == 0:  # while it starts
            time.sleep(draws.uniform(0, 0.3))
        else:
            running.until(lambda earlier=earlier: drafts() - earlier or (folder / "model").exists())
            time.sleep(draws.uniform(0, 0.2) * (kill % 2))
        os.kill(running.process.pid, signal.SIGKILL)
        running.wait()
        during_a_save += bool(drafts() - earlier)
        assert steps_logged(folder) - max(saved_steps(folder), default=0) <= 2
    assert during_a_save >= 5
    assert_same(run("train", folder, *keys).succeeded(), whole_with_dropout)


def test_two_ranks_stop_together_and_go_on_exactly_or_on_one(tokenizer, tmp_path):
    job = job_in(tmp_path / "given", tokenizer, layers=3)
    keys = (*job, "train.steps=16", "checkpoint.keep=null", "train.micro_batch_size=1")
    two = (*keys, "parallel.nproc=2")
    running = start("train", tmp_path / "run", *two)
    running.until(lambda: steps_logged(tmp_path / "run") >= 3)
    os.killpg(running.process.pid, signal.SIGINT)  # as Ctrl-C does
    stopped = running.wait()
    assert (stopped.status, "Traceback" in stopped.output) == (130, False), stopped.output
    assert saved_steps(stopped.folder)[-1] == steps_logged(stopped.folder) < 16
    assert none_is_left(running)

    resumed = run("train", stopped.folder, *two).succeeded()
    assert_same(resumed, run("train", tmp_path / "whole", *two).succeeded())
    given = f"checkpoint.resume={tmp_path / 'whole/checkpoints/step-4'}"
    alone = run("train", tmp_path / "alone", *keys, given).succeeded()
    assert "Resuming after step 4" in alone.output
    assert alone.series("train/tokens") == resumed.series("train/tokens")
    # Rounding may tip one of a step's 500 masks over the threshold, which moves that step's loss.
    pairs = list(zip(alone.metrics, resumed.metrics, strict=True))[4:14]
    same_masks = [(a, b) for a, b in pairs if a["gateskip/kept"] == b["gateskip/kept"]]
    assert len(same_masks) >= 9
    assert max(abs(a["train/loss"] - b["train/loss"]) for a, b in same_masks) < 1e-4


def test_without_masks_ten_steps_on_more_ranks_agree(job, tmp_path):
    keys = (*job, "train.steps=14", "checkpoint.keep=null", "gateskip.enabled=false")
    alone = run("train", tmp_path / "alone", *keys).succeeded()
    given = f"checkpoint.resume={alone.folder / 'checkpoints/step-4'}"
    keys += (given, "parallel.nproc=2")
    two = run("train", tmp_path / "two", *keys).succeeded()
    assert "Resuming after step 4" in two.output
    assert "can depend on them" not in two.output
    assert two.series("train/loss") == pytest.approx(alone.series("train/loss"), abs=1e-4, rel=0)


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["train.compile=true", "parallel.cpu_offload=true"])
def test_on_a_gpu_the_job_goes_on_in_bf16(job, tmp_path, change):
    keys = (*job, "parallel.nproc=1", "checkpoint.keep=null", "data.packing=true")
    first = run("train", tmp_path / "first", *keys, gpu=True).succeeded()
    given = f"checkpoint.resume={first.folder / 'checkpoints/step-12'}"
    resumed = run("train", tmp_path / "resumed", *keys, given, change, gpu=True).succeeded()
    assert "Resuming after step 12" in resumed.output
    assert resumed.series("train/tokens") == first.series("train/tokens")
    assert resumed.series("train/loss") == pytest.approx(first.series("train/loss"), abs=0.03)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (partial(faults.raising, ValueError("its own")), "Rank 1 has failed.*ValueError: its own"),
        (partial(faults.signalling, signal.SIGKILL), "Rank 1 was killed by SIGKILL.*micro_batch"),
    ],
    ids=["raises", "is killed"],
)
def test_a_dead_rank_ends_the_job_with_its_own_error(job, tmp_path, action, message):
    keys = (*job, "report.enabled=true")  # the command writes it, once its ranks are gone
    running = faulty(tmp_path / "run", keys, 2, action, rank=1, ranks=2)
    done = running.wait()
    assert done.status == 1
    assert re.search(f"Error: {message}", done.output, re.S), done.output
    assert none_is_left(running)
    assert re.search(message, last_ending(done.folder / "run.log"))


def test_no_rank_outlives_a_killed_command(job, tmp_path):
    running = start("train", tmp_path / "run", *job, "parallel.nproc=2", "train.steps=9999")
    running.until(lambda: steps_logged(tmp_path / "run"))
    assert len(processes_of(running)) >= 3
    os.kill(running.process.pid, signal.SIGKILL)
    running.wait()
    assert none_is_left(running)


def test_a_full_disk_keeps_the_last_good_checkpoint(job, whole, halfway):
    full = faulty(halfway, job, 13, faults.filling_the_disk).wait()
    assert "step 16 has failed" in full.output
    assert "That of step 12 is kept" in full.output
    assert (full.status, "Traceback" in full.output) == (1, False), full.output
    assert sorted(os.listdir(halfway / "checkpoints")) == ["step-12", "step-4", "step-8"]
    assert_same(run("train", halfway, *job).succeeded(), whole)


def test_a_damaged_checkpoint_is_said_and_passed_over(job, whole, halfway, tmp_path):
    overwrite(next(halfway.glob("checkpoints/step-12/*.distcp")))
    resumed = run("train", halfway, *job).succeeded()
    assert re.search("Warning: .*step-12 is not a whole.*checksum.*back to step 8", resumed.output)
    assert_same(resumed, whole)


def test_damage_in_a_run_that_is_named_is_said(job, halfway, tmp_path):
    named, new = compose(*job[1:], f"checkpoint.resume={halfway}"), RunFolder(tmp_path / "new")
    os.truncate(next(halfway.glob("checkpoints/step-12/*.distcp")), 1000)
    (warning,) = find_resume_state(new, named).warnings
    assert re.search("step-12 is not a whole.*1000 bytes.*back to step 8", warning)
    for file in halfway.glob("checkpoints/step-[48]/*.distcp"):
        overwrite(file)
    with pytest.raises(CheckpointError, match=r"step-12 is not a whole.*no whole one"):
        find_resume_state(new, named)


def test_one_ranks_bad_gradient_skips_the_step_on_all_and_three_stop_the_run(job, tmp_path):
    keys, bad = (*job, "checkpoint.every=1", "checkpoint.keep=null"), (2, 5, 6, 7)
    done = faulty(tmp_path / "run", keys, bad, faults.spoiling_a_gradient, 1, ranks=2).wait()
    assert [step["step"] for step in done.metrics if step.get("train/skipped")] == list(bad)
    assert None not in done.series("train/loss")
    assert "not been finite from step 5 to 7" in done.output
    assert (done.status, saved_steps(done.folder)) == (1, [1, 3, 4])


def test_running_out_of_memory_names_the_keys(job, tmp_path):
    done = faulty(tmp_path / "run", job, 1, faults.asking_for_a_petabyte).wait()
    assert re.search(
        r"Error: The machine is out of memory.*micro_batch_size.*recompute", done.output
    )


def test_no_failure_beside_the_training_costs_the_weights(job, whole, halfway):
    keys = (*job, "wandb.mode=offline", "export.enabled=true", "report.enabled=true")
    beside = ("wandb.sdk.wandb_run.Run.log", "megaplug.energy.monitor.Poller")
    for stage in ("megaplug.jobs.evaluate.score", "megaplug.jobs.recovery.choosing.score"):
        done = start(
            "train", halfway, *keys, before=partial(faults.breaking, *beside, stage)
        ).wait()
        assert done.status == 1
        assert "The trained model is safe" in done.output
    other_rows = shutil.copytree(halfway, halfway.with_name("other"), symlinks=True)
    finished = run("train", halfway, *keys).succeeded()
    assert "Resuming" not in finished.output
    assert finished.summary["eval/perplexity"] == whole.summary["eval/perplexity"]
    assert finished.summary["train/final_loss"] == whole.summary["train/final_loss"]
    assert "export/perplexity" in finished.summary
    assert len(wandb_history(halfway)) == STEPS

    run("train", other_rows, *job, "eval.enabled=false").succeeded()
    assert "eval/perplexity_before" in finished.summary
    assert "eval/perplexity_before" not in Run(other_rows, 0, "").summary


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["optim.lr=0.5", "train.seed=1"], r"optim.lr \(was 0.0001, is 0.5\), train.seed \(was 0"),
        (["data.held_out_share=0.3"], "no longer gives the tokens"),
        (["checkpoint.resume=RUN/checkpoints/step-4"], "holds an earlier run's"),
        (["checkpoint.resume=nowhere"], "holds no checkpoint"),
    ],
)
def test_a_changed_run_is_refused_and_nothing_is_lost(job, halfway, keys, message):
    files = {p: p.read_bytes() for p in halfway.rglob("*") if p.is_file() and p.name != "run.log"}
    done = run("train", halfway, *job, *(key.replace("RUN", str(halfway)) for key in keys))
    assert done.status == 1
    assert re.search(message, done.output), done.output
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_change_can_be_allowed_and_the_text_can_move(job, halfway, tmp_path):
    moved = shutil.copy(job[2].partition("=")[2], tmp_path / "moved.jsonl")
    keys = f"data.train={moved}", "optim.lr=0", "checkpoint.may_change=[optim.lr,model.loss_cfg.*]"
    split = "train.micro_batch_size=1", "model.loss_cfg.loss_type=default"
    done = run("train", halfway, *job, *keys, *split).succeeded()
    assert "the loss can depend on them" in done.output
    rates = done.series("train/lr")
    assert (min(rates[:12]) > 0, rates[12:]) == (True, [0] * 12)


def test_a_run_that_the_released_version_stopped_goes_on(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats/run-1", tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    refused = run("train", stored / "run", *expected["keys"])
    assert "optim.lr (was 0.00025, is 0.0001). Set them back" in refused.output
    resumed = run("train", stored / "run", *expected["keys"], *FIRST_RECIPE).succeeded()
    assert "Resuming after step 3" in resumed.output
    assert resumed.series("train/tokens") == expected["tokens"]
    assert resumed.series("train/loss") == pytest.approx(expected["losses"], abs=1e-3)


def test_a_released_run_whose_text_now_gives_other_tokens_is_told_how_to_go_on(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats/run-1", tmp_path / "stored")
    keys = (*json.loads((stored / "expected.json").read_text())["keys"], "report.enabled=false")
    keys += FIRST_RECIPE
    manifest = stored / "run/checkpoints/step-3/checkpoint.json"
    content = json.loads(manifest.read_text())
    content["data"]["train"] = "of other tokens"
    manifest.write_text(json.dumps(content))
    refused = run("train", stored / "run", *keys)
    assert (refused.status, "this release may tokenize that data" in refused.output) == (1, True)
    (remedy,) = re.findall(r"checkpoint.may_change=\[.*\]", refused.output)
    assert "Resuming after step 3" in run("train", stored / "run", *keys, remedy).succeeded().output


def test_a_run_without_gates_goes_on_whatever_their_recipe_has_become(job, tmp_path):
    keys = (*job, "gateskip.enabled=false", "train.steps=4", "eval.enabled=false")
    first = run("train", tmp_path / "a", *keys, *FIRST_RECIPE[1:]).succeeded()
    keys += (f"checkpoint.resume={first.folder}",)
    assert "Resuming after step 4" in run("train", tmp_path / "b", *keys).succeeded().output
    refused = run("train", tmp_path / "c", *keys, "gateskip.enabled=true")
    assert "gateskip.enabled (was False, is True)" in refused.output


def test_a_newer_run_folder_is_refused(job, halfway):
    (halfway / "run.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade megaplug" in run("train", halfway, *job).output


def test_a_finished_run_is_left_as_it_is(job, whole):
    files = {path: path.read_bytes() for path in whole.folder.rglob("*") if path.is_file()}
    assert "finished already" in run("train", whole.folder, *job).succeeded().output
    assert all(path.read_bytes() == content for path, content in files.items())


@pytest.mark.parametrize(("finished", "message"), [(True, "finished already"), (False, "is gone")])
def test_an_export_is_not_replaced_once_the_model_has_moved(job, halfway, finished, message):
    record = json.loads((halfway / "run.json").read_text())
    (halfway / "run.json").write_text(json.dumps(record | {"finished": finished}))
    (halfway / "model.gguf").write_text("an export")
    assert message in run("train", halfway, *job).output
    assert (saved_steps(halfway), steps_logged(halfway)) == ([4, 8, 12], STEPS)


def test_changed_files_are_noticed_before_and_after_the_end(job, tmp_path):
    given = shutil.copytree(Path(job[2].partition("=")[2]).parent, tmp_path / "given")
    text, config = given / "text.jsonl", given / "model/config.json"
    keys = (*job, f"data.train={text}", f"model.model_name_or_path={config.parent}")
    keys, folder = (*keys, "train.steps=2"), tmp_path / "run"
    faulty(folder, keys, 1, partial(faults.signalling, signal.SIGTERM)).wait()
    config.write_text(config.read_text().replace('"silu"', '"relu"'))
    assert "no longer those that this run began with" in run("train", folder, *keys).output
    run("train", folder, *keys, "checkpoint.may_change=[model.model_name_or_path]").succeeded()
    text.write_text(text.read_text().replace("1", "7"))
    done = run("train", folder, *keys)
    assert (done.status, "no longer gives the tokens" in done.output) == (1, True), done.output


@pytest.mark.parametrize(
    ("number", "pair"), [(signal.SIGINT, os.pipe), (signal.SIGHUP, os.openpty)], ids=["tee", "ssh"]
)
def test_the_step_is_saved_though_the_output_has_gone(job, tmp_path, number, pair):
    done = faulty(tmp_path / "run", job, 1, partial(faults.cutting_off, pair, number)).wait()
    assert (done.status, saved_steps(done.folder)) == (128 + number, [1])


def test_a_stopped_sweep_prints_the_command_for_all_its_jobs(job, tmp_path):
    keys = ("-m", *job, "train.steps=2", "train.seed=0,1")
    stopped = faulty(tmp_path / "sweep", keys, 1, partial(faults.signalling, signal.SIGTERM)).wait()
    words = shlex.split(stopped.output.splitlines()[-1])
    assert f"hydra.sweep.dir={stopped.folder}" in words
    rest = [word for word in words[2:] if "hydra.sweep.dir" not in word]
    assert "Resuming after step 1" in run("train", stopped.folder, *rest).succeeded().output
    assert len(list(stopped.folder.glob("*/model"))) == 2
