"""What is scored was not trained on."""

import json
import shutil
from pathlib import Path

import pytest

import megaplug
from megaplug.data import splits
from megaplug.errors import ConfigError, DataError
from megaplug.jobs import saved_model
from megaplug.reporting.run_folder import RunFolder
from tests import tiny
from tests.commands import FIRST_RECIPE, compose, run

FORMATS = Path(__file__).parents[1] / "formats"
QUICK = ("data.seq_len=64", "train.steps=2", "gateskip.enabled=false", "wandb.mode=disabled")
UNREPORTED = "report.enabled=false"


def evaluated(folder, model, *overrides):
    keys = (f"model.model_name_or_path={model}", "eval.max_rows=null", UNREPORTED)
    folder.mkdir()
    saved_model.run("eval", compose(*QUICK, *keys, *overrides), folder)
    return RunFolder(folder).read_summary()


def train(folder, model_path, *overrides):
    keys = (f"model.model_name_or_path={model_path}", "eval.max_rows=null", "generate.prompts=[]")
    return run("train", folder / "run", "+experiment=gateskip", *QUICK, *keys, *overrides)


def test_a_later_command_scores_only_what_the_run_held_out(model_path, text, tmp_path):
    done = train(
        tmp_path, model_path, f"data.train={text}", "export.format=hf", UNREPORTED
    ).succeeded()
    megaplug.save(megaplug.load(done.folder / "model"), moved := tmp_path / "moved")
    asked = [
        (done.folder / "model", "data.held_out_share=0.5"),
        (done.folder / "model-folded", f"data.eval={text}"),
        (moved, "data.held_out_share=0.5"),
    ]
    for number, (model, key) in enumerate(asked):
        summary = evaluated(tmp_path / str(number), model, f"data.train={text}", key)
        assert summary["eval/tokens"] == done.summary["eval/tokens"]
        assert summary["eval/perplexity"] == pytest.approx(done.summary["eval/perplexity"])

    (sample := tmp_path / "sample.jsonl").write_text("\n".join(text.read_text().splitlines()[::9]))
    with pytest.raises(DataError, match="sure not to have seen"):
        evaluated(tmp_path / "sample", done.folder / "model", f"data.eval={sample}")

    (done.folder / "model" / splits.FILE).unlink()  # as in a folder of the first release
    for number, (_, key) in enumerate(asked[:2]):
        with pytest.raises(ConfigError, match=r"less a held-out share of 0\.05"):
            evaluated(tmp_path / f"old{number}", done.folder / "model", f"data.train={text}", key)


def test_the_released_record_of_training_data_opens(tmp_path):
    model = shutil.copytree(FORMATS / "run-1/given", tmp_path / "model")
    (model / "megaplug.json").write_text('{"format_version": 1, "gateskip": null}')
    shutil.copy(FORMATS / "training-data-1.json", model / splits.FILE)
    text = FORMATS / "run-1/text.jsonl"
    with pytest.raises(DataError, match="sure not to have seen"):
        evaluated(tmp_path / "eval", model, f"data.eval={text}")


def test_overlap_is_reported_and_a_large_one_stops_the_run(model_path, tmp_path):
    (tmp_path / "train.txt").write_text(tiny.address(0))
    texts = [tiny.address(0)[2000:4000], tiny.address(1)[1000:3000]]
    (tmp_path / "eval.json").write_text(json.dumps(texts))
    keys = ("data.train=train.txt", "data.eval=eval.json", "export.enabled=false")
    refused = train(tmp_path, model_path, *keys)
    assert refused.status == 1
    assert "of data.eval, eval.json, is in the training text too" in refused.output
    assert not (refused.folder / "metrics.jsonl").exists()

    done = train(tmp_path, model_path, *keys, "data.max_overlap_share=0.6").succeeded()
    assert (share := done.summary["eval/overlap"]) == pytest.approx(0.5, abs=0.06)
    assert f"{share:.1%} of the scored tokens" in (done.folder / "report.html").read_text()


def test_a_resumed_run_is_not_scored_on_what_it_had_before(model_path, text, tmp_path):
    keys = ("export.enabled=false", UNREPORTED)
    first = train(tmp_path, model_path, f"data.train={text}", *keys).succeeded()
    (later := tmp_path / "later").mkdir()
    (later / "new.txt").write_text(tiny.address(30))
    keys += (f"checkpoint.resume={first.folder}", "checkpoint.may_change=[data.train]")
    second = train(later, model_path, "data.train=new.txt", f"data.eval={text}", *keys).succeeded()
    assert second.summary["eval/tokens"] == first.summary["eval/tokens"]


@pytest.mark.parametrize("scored", ["null", "folder/eval.jsonl"])
def test_a_run_of_the_first_release_goes_on_unscored_if_its_rows_have_changed(tmp_path, scored):
    stored = shutil.copytree(FORMATS / "run-1", tmp_path / "stored")
    (folder := stored / "folder").mkdir()
    shutil.copy(stored / "text.jsonl", folder)
    (folder / "eval.jsonl").write_text('{"text": "That release trained on this file too."}')
    keys = json.loads((stored / "expected.json").read_text())["keys"]
    keys += ["data.train=folder", f"data.eval={scored}", "checkpoint.may_change=[data.train]"]
    keys += [*FIRST_RECIPE, "eval.enabled=true", "generate.prompts=[]", UNREPORTED]
    resumed = run("train", stored / "run", *keys).succeeded()
    assert "This run is not scored" in resumed.output
    assert "eval/perplexity" not in resumed.summary
