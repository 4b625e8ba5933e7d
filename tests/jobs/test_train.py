"""The main job, end to end, on a tiny model."""

import gzip
import importlib.util
import json
import math
import re

import gguf
import pytest
import torch
import transformers

from megaplug import load
from megaplug.config import DataConfig
from megaplug.data.corpus import build_corpus
from megaplug.data.general import general_sequences
from megaplug.data.sequences import evenly_spaced
from megaplug.errors import ConfigError
from megaplug.gateskip.gates import remove_gates
from megaplug.jobs.prepare import prepare_training
from megaplug.reporting.run_folder import RunFolder
from tests import tiny
from tests.commands import compose, run, wandb_history
from tests.export.folding import fold_gates

UNREPORTED = ("wandb.mode=disabled", "report.enabled=false")
BRIEF = ("gateskip.calibration_rows=8", *UNREPORTED)
TRAINING_ONLY = ("eval.enabled=false", "export.enabled=false", *BRIEF)


@pytest.fixture(scope="module")
def corpus(text, tokenizer):
    return build_corpus(DataConfig(str(text), seq_len=64), tokenizer)


@torch.no_grad()
def perplexity(model, corpus):
    """By transformers' own loss, a row at a time."""
    rows = [torch.tensor(row).long()[None] for row in evenly_spaced(corpus.held_out, 31)]
    total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
    return math.exp(total / sum(row.numel() - 1 for row in rows))


@pytest.fixture(scope="module")
def job(model_path, text):
    return (
        "+experiment=gateskip",
        f"model.model_name_or_path={model_path}",
        f"data.train={text}",
        "data.seq_len=64",
        "train.steps=30",
        "train.batch_size=8",
        "train.micro_batch_size=4",
        "optim.lr=3e-3",
        "gateskip.calibration_rows=63",
        "eval.max_rows=31",
        *("export.dtype=f32", "export.gates=fold"),
    )


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    return run("train", tmp_path_factory.mktemp("main") / "run", *job, fresh=True).succeeded()


def test_the_model_learns_and_keeps_its_budget(trained):
    summary = trained.summary
    assert summary["eval/perplexity"] < 0.6 * summary["eval/perplexity_before"]
    assert summary["gateskip/kept"] == pytest.approx(0.8, abs=0.02)
    assert trained.series("step") == list(range(1, 31))
    assert trained.series("gateskip/budget") == pytest.approx(
        [1 - 0.2 * min(1, step / 4) for step in range(1, 31)]
    )
    for step in trained.metrics:
        assert step["train/loss"] == pytest.approx((step["train/ce"] + step["train/kl"]) / 2)


def test_the_stages_times_add_up_and_are_shown(trained):
    stages = {key[5:-2]: s for key, s in trained.summary.items() if key.startswith("time/")}
    assert list(stages)[:3] == ["importing", "preparing", "loading"]
    assert {"priming", "first_step", "training", "saving", "sampling", "exporting"} < stages.keys()
    assert re.search(rf"Time\n +in all +{sum(stages.values()):.0f} s\n", trained.output)


def test_packing_recomputation_and_a_trace_on_two_ranks(job, tmp_path):
    notes = tmp_path / "notes.jsonl"
    lines = [tiny.address(0)[start : start + 20 + start % 70] for start in range(0, 6000, 30)]
    notes.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    switches = ("data.packing=true", "train.recompute=true", "train.profile_steps=2")
    size = (f"data.train={notes}", "train.steps=6", "parallel.nproc=2")

    keys = (*job, *TRAINING_ONLY, *switches, *size)
    done = run("train", tmp_path / "run", *keys).succeeded()

    assert min(done.series("train/tokens")) > 0.85 * 8 * 64  # padded, rows are half empty
    assert {"train/tflops", "train/peak_memory_gib"} <= done.metrics[0].keys()
    events = json.loads(gzip.decompress((done.folder / "trace.json.gz").read_bytes()))
    assert sum("AdamW.step" in event["name"] for event in events["traceEvents"]) == 2
    assert "packed" not in (done.folder / "model/config.json").read_text()


def test_the_export_is_the_model_without_its_gates_checked_and_scored(trained, corpus):
    summary = trained.summary
    installed = importlib.util.find_spec("llama_cpp")
    assert summary["export/status"] == ("passed" if installed else "unchecked")

    remove_gates(folded := load(trained.folder / "model"))
    tensors = {t.name: t.data for t in gguf.GGUFReader(trained.folder / "model.gguf").tensors}
    stored = torch.tensor(tensors["blk.2.ffn_down.weight"])
    torch.testing.assert_close(stored, folded.model.layers[2].mlp.down_proj.weight.data)
    assert summary["export/perplexity"] == pytest.approx(perplexity(folded, corpus), rel=1e-4)


def test_the_perplexities_are_those_of_the_given_and_the_saved_model(trained, corpus):
    before, after = (
        perplexity(tiny.model(), corpus),
        perplexity(load(trained.folder / "model"), corpus),
    )
    assert trained.summary["eval/perplexity_before"] == pytest.approx(before, rel=1e-4)
    assert trained.summary["eval/perplexity"] == pytest.approx(after, rel=1e-3)


def test_general_text_is_scored_before_after_and_for_the_file(trained, tokenizer):
    tokens = trained.summary["eval/tokens"] // 2
    rows = general_sequences("reported", tokenizer, 64, max(tokens, 1024), tiny.VOCAB)
    rows = [torch.tensor(row).long()[None] for row in rows]
    fold_gates(folded := load(trained.folder / "model"))
    for key, model in {
        "eval/general_perplexity_before": tiny.model(),
        "eval/general_perplexity": load(trained.folder / "model"),
        "export/general_perplexity": folded,
    }.items():
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
        expected = math.exp(total / sum(row.numel() - 1 for row in rows))
        assert trained.summary[key] == pytest.approx(expected, rel=1e-3)
        assert f"{trained.summary[key]:.2f}" in trained.output.partition("general text")[2]


def test_the_saved_threshold_and_means_are_calibrated(trained, corpus):
    model = load(trained.folder / "model")
    with torch.no_grad(), model.gateskip.measuring() as stats:
        for row in evenly_spaced(corpus.train, 63):
            model(torch.tensor(row).long()[None])
    assert stats.kept() == pytest.approx(0.8, abs=0.003)
    torch.testing.assert_close(
        model.gateskip.means, stats.scale_by_branch().float(), atol=1e-3, rtol=0
    )


def test_the_dense_control_trains_all_but_what_is_frozen(job, tmp_path):
    dense = ("gateskip.enabled=false", "model.freeze=['model.layers.{0-1}']", "train.steps=3")
    done = run("train", tmp_path / "run", *job, *dense, *UNREPORTED).succeeded()
    assert done.series("train/loss") == done.series("train/ce")
    assert done.summary["export/perplexity"] == pytest.approx(done.summary["eval/perplexity"])
    before, after = tiny.model().state_dict(), load(done.folder / "model").state_dict()
    assert after.keys() == before.keys()
    for name, weight in after.items():
        frozen = name.startswith(("model.layers.0", "model.layers.1"))
        assert torch.equal(weight, before[name]) == frozen, name


def test_the_run_says_what_it_is_and_where_its_files_are(trained):
    assert "Size: 30 steps of 8 sequences" in trained.output
    assert "demonstration" in trained.output
    assert trained.output.count("there is no GPU") == 1
    assert not [key for step in trained.metrics for key in step if key.startswith("energy/")]
    table = trained.output.partition(f"Files in {trained.folder}")[2]
    for name in ("model/", "model.gguf", "metrics.jsonl", "summary.json", "samples.jsonl"):
        assert name in table
        assert (trained.folder / name).exists()


def test_wandb_has_the_same_metrics_offline(trained):
    history = wandb_history(trained.folder)
    assert [step["_step"] for step in history] == trained.series("step")
    for key in ("train/loss", "gateskip/sparsity/1.mlp"):
        assert [step[key] for step in history] == pytest.approx(trained.series(key))


def test_two_ranks_give_one_ranks_run(trained, job, tmp_path):
    two = run("train", tmp_path / "run", *job, "parallel.nproc=2", spawned=True).succeeded()
    assert "2 ranks" in two.output
    assert two.output.count("there is no GPU") == 1
    for key in ("train/loss", "gateskip/kept"):
        assert two.series(key)[:10] == pytest.approx(trained.series(key)[:10], abs=1e-4)
    for key in ("eval/perplexity_before", "eval/perplexity", "eval/tokens"):
        assert two.summary[key] == pytest.approx(trained.summary[key], rel=1e-2)


@pytest.mark.parametrize("packing", ["false", "true"])
def test_ranks_that_do_not_divide_the_batch_give_one_ranks_run(job, tmp_path, packing):
    keys = (*job, *TRAINING_ONLY, "train.steps=3", "train.batch_size=4", f"data.packing={packing}")
    keys += ("train.micro_batch_size=2",)
    one, three = (  # of three, the last has no rows
        run("train", tmp_path / str(n), *keys, f"parallel.nproc={n}") for n in (1, 3)
    )
    for key in ("train/loss", "train/grad_norm", "train/tokens", "gateskip/kept"):
        assert three.succeeded().series(key) == pytest.approx(one.series(key), rel=1e-3)


def test_only_a_loss_by_the_token_allows_ranks_with_fewer_rows(job, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    keys = ("parallel.nproc=3", "model.loss_cfg.loss_type=default")
    with pytest.raises(ConfigError, match="a multiple of the 3 ranks, or any with"):
        prepare_training(compose(*job[1:], *keys), RunFolder(tmp_path))


def test_the_other_commands_repeat_the_runs_results(trained, job, tmp_path):
    saved = (*job, f"model.model_name_or_path={trained.folder / 'model'}")
    scored = run("eval", tmp_path / "eval", *saved).succeeded()
    exported = run("export", tmp_path / "export", *saved, "export.dtype=f16").succeeded()
    written = run("generate", tmp_path / "generate", *saved).succeeded()

    assert scored.summary["eval/perplexity"] == pytest.approx(trained.summary["eval/perplexity"])
    assert exported.summary["export/perplexity"] == pytest.approx(
        trained.summary["export/perplexity"], rel=1e-2
    )
    again, first = (RunFolder(done.folder).read_samples() for done in (written, trained))
    before = run("generate", tmp_path / "given", *job).succeeded()
    texts = [sample["text"] for sample in RunFolder(before.folder).read_samples()]
    assert [sample.pop("before") for sample in first] == texts
    assert again == first


def test_training_goes_on_from_a_saved_model_with_its_gates(trained, job, tmp_path):
    saved = f"model.model_name_or_path={trained.folder / 'model'}"
    changes = ("train.steps=2", "model.freeze=['*']", "export.enabled=false", *UNREPORTED)
    again = run("train", tmp_path / "run", *job, saved, *changes)
    before = again.succeeded().summary["eval/perplexity_before"]
    assert before == pytest.approx(trained.summary["eval/perplexity"])
    assert again.series("gateskip/kept")[0] == pytest.approx(0.8, abs=0.05)


def test_an_earlier_runs_results_are_not_overwritten(trained, job):
    files = {path: path.read_bytes() for path in trained.folder.rglob("*") if path.is_file()}
    again = run("train", trained.folder, *job, "optim.lr=0.5")
    assert again.status == 1
    assert "holds an earlier run's model" in again.output
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_moe_model_trains_with_its_router_loss_and_skips_a_gguf_it_cannot_have(
    job, corpus, tokenizer, tmp_path
):
    tiny.model("qwen3_moe", attention_bias=True).save_pretrained(tmp_path / "moe")
    tokenizer.save_pretrained(tmp_path / "moe")
    moe = (
        f"model.model_name_or_path={tmp_path / 'moe'}",
        "model.loss_cfg.router_aux_loss_coef=0.5",
        "gateskip=model_wide",
        "gateskip.settle_steps=2",
    )
    done = run("train", tmp_path / "run", *job, *moe, "train.steps=3", *BRIEF)

    step = done.succeeded().metrics[0]
    assert step["train/loss"] == pytest.approx(
        step["train/ce"] + step["gateskip/sparsity_loss"] + 0.5 * step["router/aux_loss"]
    )
    assert step["router/aux_loss"] >= 1.9  # perfect balance scores top-k
    assert done.output.index("no GGUF") < done.output.index("Step 1/3")
    assert not (done.folder / "model.gguf").exists()
    assert "Settling" not in done.output

    saved = (*job, f"model.model_name_or_path={done.folder / 'model'}")
    assert "attention_bias" in run("export", tmp_path / "gguf", *saved).output
    plain = run("export", tmp_path / "hf", *saved, "export.format=hf").succeeded()
    folded = transformers.AutoModelForCausalLM.from_pretrained(plain.folder / "model-folded")
    assert plain.summary["export/perplexity"] == pytest.approx(perplexity(folded, corpus), rel=1e-4)


def test_a_failed_job_of_a_sweep_spares_the_next(job, tmp_path):
    sweep = ("-m", *job, *TRAINING_ONLY, "train.steps=5", "optim.lr=1e30,1e-3")
    done = run("train", tmp_path / "sweep", *sweep)
    assert done.status == 1
    assert "Try a lower optim.lr" in done.output
    assert "Try a lower optim.lr" in (done.folder / "0/run.log").read_text()
    assert [path.parent.name for path in done.folder.glob("*/model")] == ["1"]


@pytest.mark.gpu
def test_on_a_gpu_the_job_runs_the_kernels_and_reads_the_power(job, tmp_path):
    done = run("train", tmp_path / "run", *job, "parallel.nproc=1", gpu=True).succeeded()
    compiled = {path.stem for path in (tmp_path / "home").rglob("*.cubin")}
    assert compiled >= {"finish_kernel", "adamw_kernel", "draw_kernel"}  # loss, update, sampler
    assert "bf16" in done.output
    assert all(5 < power_w < 2000 for power_w in done.series("energy/power_w"))
    assert done.summary["energy/generation_joules_per_token"] > 0
    assert done.summary["gateskip/kept"] == pytest.approx(0.8, abs=0.02)
    assert done.summary["eval/perplexity"] < 0.6 * done.summary["eval/perplexity_before"]
    assert math.isfinite(done.summary["export/perplexity"])
