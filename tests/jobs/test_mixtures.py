"""Runs on several sources, and runs whose length is given in epochs."""

import json
import math
import re
import shutil

import pytest

from tests import tiny
from tests.commands import run
from tests.data.test_corpus import write_jsonl


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("sources"), tiny.address(3).split()
    prose = [" ".join(words[5 * at : 5 * at + 5]) for at in range(60)]
    sums = [f"{number} + {number} = {2 * number}" for number in range(20)]
    return write_jsonl(folder / "prose.jsonl", prose), write_jsonl(folder / "sums.jsonl", sums)


@pytest.fixture(scope="module")
def job(model_path):
    return (
        *("+experiment=gateskip", f"model.model_name_or_path={model_path}", "data.seq_len=64"),
        *("export.enabled=false", "report.enabled=false", "generate.prompts=[]"),
        *("wandb.mode=disabled", "train.batch_size=4"),
    )


def config_of(done):
    return json.loads((done.folder / "run.json").read_text())["config"]


@pytest.mark.parametrize("more", [(), ("data.packing=true", "gateskip.generated_rows=3")], ids=len)
def test_a_mixture_is_scored_by_source_and_resumes_on_other_ranks(job, files, tmp_path, more):
    keys = *job, *more, f"data.train=[{','.join(files)}]", "data.weights=[1,3]", "train.steps=6"
    keys += "eval.every=3", "checkpoint.every=3"
    whole = run("train", tmp_path / "whole", *keys).succeeded()
    assert "From sums.jsonl: 75%" in whole.output
    assert "of sums.jsonl" in whole.output
    assert "prose.jsonl and sums.jsonl" in (whole.folder / "model/README.md").read_text()

    model = f"model.model_name_or_path={whole.folder}/model"
    for file, name in zip(files, ("prose.jsonl", "sums.jsonl"), strict=True):
        alone = run("eval", tmp_path / name, *job, model, f"data.train={file}").succeeded()
        assert whole.summary[f"eval/perplexity/{name}"] == pytest.approx(
            alone.summary["eval/perplexity"], rel=1e-3
        )
        assert whole.summary[f"eval/perplexity_before/{name}"] > 1
        assert whole.metrics[2][f"validation/perplexity/{name}"] > 1

    start = f"checkpoint.resume={whole.folder}/checkpoints/step-3"
    resumed = run("train", tmp_path / "resumed", *keys, start, "parallel.nproc=2").succeeded()
    assert resumed.series("train/tokens")[-3:] == whole.series("train/tokens")[-3:]
    assert resumed.series("train/loss")[-3:] == pytest.approx(
        whole.series("train/loss")[-3:], rel=1e-4
    )
    other = run("train", tmp_path / "other", *keys, start, "data.weights=[1,1]")
    assert "another config: data.weights" in other.output


def test_an_epoch_learns_every_token_once_and_sizes_the_schedules(job, files, tmp_path):
    keys = *job, f"data.train=[{','.join(files)}]", "train.epochs=2"
    done = run("train", tmp_path / "run", *keys).succeeded()
    tokens, sequences = map(
        int,
        re.search(r"Text: (\d+) training tokens in (\d+)", done.output.replace(",", "")).groups(),
    )
    assert (sequences, done.output.count("Text: ")) == (76, 1)
    assert done.summary["train/total_tokens"] == 2 * tokens
    config = config_of(done)
    assert (config["train"]["steps"], config["optim"]["warmup_steps"]) == (38, 1)
    assert config["gateskip"]["budget_warmup_steps"] == math.floor(0.15 * 38)
    assert "finished already" in run("train", done.folder, *keys).succeeded().output
    more = (
        "train.epochs=3",
        f"checkpoint.resume={done.folder}",
        "checkpoint.may_change=[train.epochs,'*steps']",
    )
    longer = run("train", tmp_path / "longer", *keys, *more).succeeded()
    assert longer.summary["train/total_tokens"] == 3 * tokens


def test_one_source_that_was_trained_on_is_refused_among_many_that_were_not(job, files, tmp_path):
    sums, prose = files[1], write_jsonl(tmp_path / "new.jsonl", [tiny.address(5)[:30000]])
    keys = (
        f"data.train={shutil.copy(sums, tmp_path)}",
        f"data.eval=[{prose},{sums}]",
        "eval.max_rows=null",
    )
    done = run("train", tmp_path / "run", *job, *keys)
    assert (done.status, "100% of the held-out text of sums.jsonl" in done.output) == (1, True)


def test_without_a_length_a_small_text_gets_the_least_steps(job, files, tmp_path):
    keys = f"data.train={files[1]}", "train.steps=null", "gateskip.enabled=false"
    assert run("train", tmp_path / "run", *job, *keys).succeeded().summary["train/steps"] == 80


def test_steps_and_epochs_cannot_both_be_given(job, tmp_path):
    done = run("train", tmp_path / "run", *job, "train.steps=5", "train.epochs=1")
    assert (done.status, "train.steps cannot be set beside" in done.output) == (1, True)
