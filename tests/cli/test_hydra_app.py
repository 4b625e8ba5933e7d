import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from megaplug.cli import resolvers
from megaplug.cli.overrides import mend
from megaplug.errors import MegaplugError
from megaplug.export.llama_check import CheckResult
from megaplug.jobs import export_files, saved_model
from megaplug.jobs.prepare import prepare_training
from megaplug.reporting.run_folder import RunFolder
from tests import tiny
from tests.commands import SCRIPTS, compose, run


@pytest.mark.parametrize("size", ["cpu", "gpu"])
@pytest.mark.parametrize("overrides", [(), ("train.steps=1",), ("train.steps=5000",)])
def test_the_experiment_reaches_its_budget_at_any_size(monkeypatch, size, overrides):
    monkeypatch.setattr(resolvers, "machine_size", lambda: size)
    job = compose(*overrides)
    assert job.gateskip.budget_after(job.train.steps) == 0.8
    assert job.train.batch_size % 2 == 0
    assert (job.data.seq_len == 128) == (size == "cpu")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=many", "train.steps cannot be 'many'"),
        ("+optim.rate=1", "optim.rate is not a known key"),
        ("data.train=${nowhere}", "data.train: Interpolation key 'nowhere' not found"),
        ("model.model_name_or_path=null", "model.model_name_or_path is not set"),
        ("model.freeze=[model.vision]", "model.freeze holds 'model.vision'"),
        ("model.chunkloss_plan.apply_module=out", "apply_module cannot be 'out'"),
        ("model.native_sparse.blocks=3", "needs model.attn_implementation=native-sparse"),
        ("gateskip.n_embd=7", "gateskip.n_embd cannot be 7"),
        ("data.seq_len=300", "data.seq_len cannot be 300"),
        ("generate.max_new_tokens=300", "generate.max_new_tokens cannot be 300"),
        ("parallel.replicas=17", "parallel.replicas cannot be 17"),
        ("gateskip.budget_warmup_steps=9999", r"short of gateskip\.budget_end.* at most train"),
        ("data.train=absent.txt", "data.train: no file is found"),
        pytest.param(
            "train.precision=fp8",
            "needs an NVIDIA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU may have FP8"),
        ),
    ],
)
def test_a_wrong_job_stops_before_weights_are_needed(model_path, tmp_path, override, message):
    folder = shutil.copytree(model_path, tmp_path / "m", ignore=lambda *_: ["model.safetensors"])
    overrides = (f"model.model_name_or_path={folder}", "data.seq_len=64", override)
    with pytest.raises(MegaplugError, match=message):
        prepare_training(compose(*overrides), RunFolder(tmp_path))


@pytest.mark.parametrize(
    ("kind", "loss_type", "reason"),
    [
        ("lfm2", "raw", "keep the documents of a sequence apart"),
        ("nemotron", "raw", "not told where documents end"),
        ("llama", "per_sample_loss", "one sample"),
    ],
)
def test_packing_is_refused_where_it_would_be_wrong(tmp_path, tokenizer, kind, loss_type, reason):
    tiny.config(kind).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    keys = (f"model.model_name_or_path={tmp_path}", f"model.loss_cfg.loss_type={loss_type}")
    job = compose(*keys, "data.seq_len=64", "data.packing=true")
    with pytest.raises(MegaplugError, match=rf"data\.packing cannot be true.*{reason}"):
        prepare_training(job, RunFolder(tmp_path))


def test_a_wrong_value_is_one_line_without_a_traceback(tmp_path):
    done = run("train", tmp_path / "run", "+experiment=gateskip", "gateskip.budget_end=1.5")
    assert done.status == 1
    assert done.output == (
        "Error: gateskip.budget_end cannot be 1.5. Allowed: a number, at least 0 and at most 1.\n"
    )


def test_a_misspelt_key_names_the_nearest(tmp_path):
    done = run("train", tmp_path / "run", "+experiment=gateskip", "train.stepz=3")
    assert done.output.startswith("Error: train.stepz is not a known key. The nearest is steps;")


def test_a_models_own_key_needs_no_plus_sign():
    assert compose(mend("model.attention_dropout=0.1")).model.extra == {"attention_dropout": 0.1}


@pytest.mark.parametrize("name", ["données.jsonl", "my data (1).jsonl", "Ann's [v2].txt", "a/*.md"])
def test_a_file_name_needs_no_inner_quotes(name):
    assert compose(mend(f"data.train={name}")).data.train == name


@pytest.mark.parametrize(
    ("folder", "override", "message"),
    [
        ("run", "model.freeze=[model.layers.{0-3}]", "Quote each text inside a list"),
        ("run", "+experiment=absent", "gateskip"),
        ("file", "train.steps=1", "hydra.run.dir"),
    ],
)
def test_hydras_own_refusals_have_no_traceback(tmp_path, folder, override, message):
    (tmp_path / "file").touch()
    done = run("train", tmp_path / folder, override)
    assert (done.status, done.output[:6]) == (1, "Error:")
    assert message in done.output


def test_a_model_block_of_ones_own_loads_as_an_experiment(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nmodel:\n  model_name_or_path: ./absent\n  use_triton_gdn: true\n"
    )
    run("train", tmp_path / "run", f"--config-dir={tmp_path}", "+experiment=mine")
    model = json.loads((tmp_path / "run/run.json").read_text())["config"]["model"]
    assert (model["model_id"], model["extra"]) == ("absent", {"use_triton_gdn": True})


def test_a_sweep_under_torchrun_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Start it with parallel.nproc" in run("train", tmp_path / "sweep", "-m").output


def test_a_failed_check_fails_the_export_and_is_recorded(model_path, tmp_path, monkeypatch):
    calls, failed = [], CheckResult("failed", "wrong")
    monkeypatch.setattr(export_files, "check_in_llama_cpp", lambda *a: calls.append(a) or failed)
    job = compose(f"model.model_name_or_path={model_path}", "eval.enabled=false")
    with pytest.raises(MegaplugError, match=r"failed its check \(wrong\)"):
        saved_model.run("export", job, tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["export/status"] == "failed"
    assert calls[0][3][0] == calls[0][2].bos_token_id


def test_help_does_not_import_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", SCRIPTS / "train.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert "+experiment=gateskip" in done.stdout
    assert "hydra" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize("key", ["data.train", "data.eval"])
def test_a_missing_file_is_reported_before_transformers_is_imported(tmp_path, key):
    command = [sys.executable, "-X", "importtime", SCRIPTS / "train.py", "+experiment=gateskip"]
    done = subprocess.run([*command, f"{key}=no.txt"], cwd=tmp_path, capture_output=True, text=True)
    assert f"Error: {key}: no file is found at 'no.txt'" in done.stderr
    assert "| transformers" not in re.sub(" +", " ", done.stderr)
