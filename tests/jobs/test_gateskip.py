"""Distillation, the controls, the budget curve and the ways to a GGUF, through the commands."""

import importlib.util
import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks import gateskip_quality
from megaplug import load
from megaplug.attachment.model_folder import SETTLED
from megaplug.errors import ConfigError, ModelError
from megaplug.jobs import saved_model, train
from megaplug.jobs.context import make_context
from megaplug.jobs.synthetic_data import generate_sequences
from megaplug.reporting.run_folder import RunFolder
from tests import tiny
from tests.commands import compose, start, timing_once

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="runs in this process, on the CPU")
CHECKED = "passed" if importlib.util.find_spec("llama_cpp") else "unchecked"


@pytest.fixture(scope="module")
def job(model_path, text):
    return (
        *(f"model.model_name_or_path={model_path}", f"data.train={text}", "data.seq_len=64"),
        *("train.steps=12", "train.batch_size=8", "train.micro_batch_size=4", "optim.lr=1e-3"),
        *("eval.max_rows=16", "generate.max_new_tokens=8", "wandb.mode=disabled"),
        *("gateskip.generated_rows=40", "report.enabled=false"),
    )


@pytest.fixture(scope="module")
def pruned(job, tmp_path_factory):
    extras = ("eval.budgets=[0.7,1,0.9]", "export.gates=prune", "export.heal_steps=20")
    extras += ("gateskip.settle_steps=10", "export.prune_layers=1")
    folder = tmp_path_factory.mktemp("distilled") / "run"
    keys = ("+experiment=gateskip_distill", *job, *extras, "parallel.nproc=2")
    return start("train", folder, *keys, "report.enabled=true", before=timing_once).wait()


def in_process(command, folder, *overrides, experiment="gateskip_distill"):
    folder.mkdir()
    job = compose(*overrides, experiment=experiment)
    train.run(job, folder) if command == "train" else saved_model.run(command, job, folder)
    path = folder / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}


def test_distillation_trains_on_the_divergence_alone_and_on_generated_rows(pruned):
    assert pruned.succeeded().series("train/loss") == pytest.approx(pruned.series("train/kl"))
    assert "Generating 40 sequences of 64 tokens" in pruned.output


def test_the_curve_has_each_budgets_quality_flops_and_speed(pruned):
    summary = pruned.summary
    skippable, others = 3 * (2 * 64 * 64 + 3 * 64 * 96), 3 * 64 * 64 + 64 * 512 + 3 * 64 * 64
    for budget in (0.7, 0.9, 1):
        kept = summary[f"curve/{budget}/kept"]
        assert kept == pytest.approx(budget, abs=0.04)
        flops = (kept * skippable + others + 6 * 2 * 64) / (skippable + others)
        assert summary[f"curve/{budget}/flops"] == pytest.approx(flops, abs=0.001)
        assert {f"curve/{budget}/{work}_tokens_per_s" for work in ("prefill", "decode")} <= set(
            summary
        )
    assert len({summary[f"curve/{budget}/perplexity"] for budget in (0.7, 0.9, 1)}) == 3
    assert pruned.output.count("x as fast") == pruned.output.count("transformers' generate") == 3
    assert load(pruned.folder / "model").gateskip.budget == 0.8


def test_the_pruned_gguf_lacks_a_layer(pruned):
    assert len(pruned.summary["export/pruned_layers"]) == 1
    assert pruned.summary["export/status"] == CHECKED
    fields = gguf.GGUFReader(pruned.folder / "model.gguf").fields
    assert next(field.contents() for key, field in fields.items() if "block_count" in key) == 2
    plain = transformers.AutoModelForCausalLM.from_pretrained(pruned.folder / "model-pruned")
    assert len(plain.model.layers) == 2


@on_cpu
def test_healing_brings_the_pruned_model_nearer_to_the_gated_one(pruned, job, tmp_path):
    saved = f"model.model_name_or_path={pruned.folder / 'model'}"
    unhealed = ("export.gates=prune", "export.heal_steps=0", "export.format=hf")
    in_process("export", tmp_path / "run", *job, saved, *unhealed)
    gated, healed, cut = (
        load(folder)(tiny.tokens(16, 64)).logits.log_softmax(-1)
        for folder in (
            pruned.folder / "model",
            pruned.folder / "model-pruned",
            tmp_path / "run/model-pruned",
        )
    )
    assert (gated.exp() * (gated - healed)).sum() < 0.9 * (gated.exp() * (gated - cut)).sum()


@on_cpu
def test_later_exports_fold_the_constants_that_the_run_settled(pruned, job, tmp_path):
    saved = (*job, f"model.model_name_or_path={pruned.folder / 'model'}", "export.check=false")
    saved += ("export.dtype=f32", "export.gates=fold")
    as_gguf, as_folder = (
        in_process("export", tmp_path / form, *saved, f"export.format={form}")["export/perplexity"]
        for form in ("gguf", "hf")
    )
    assert as_folder == pytest.approx(as_gguf, rel=1e-4)
    settled = load_file(pruned.folder / "model" / SETTLED)
    constant, gated = settled["output.2.mlp"], load(pruned.folder / "model")
    assert abs(constant - 1) > 1e-3
    folded, block = load(tmp_path / "hf/model-folded").model.layers[2], gated.model.layers[2]
    torch.testing.assert_close(folded.mlp.down_proj.weight, constant * block.mlp.down_proj.weight)
    factors = settled["input.2.attention"]
    assert factors.std() > 1e-3
    torch.testing.assert_close(
        folded.input_layernorm.weight, factors * block.input_layernorm.weight
    )

    shutil.copytree(pruned.folder / "model", tmp_path / "copy")
    save_file(settled | {"input.2.attention": factors + 1}, tmp_path / "copy" / SETTLED)
    with pytest.raises(ModelError, match=f"{SETTLED} is damaged"):
        in_process("export", tmp_path / "run", *job, f"model.model_name_or_path={tmp_path}/copy")


@on_cpu
def test_generation_runs_at_the_budget_asked_for(pruned, job, tmp_path, tokenizer):
    saved = (*job, f"model.model_name_or_path={pruned.folder / 'model'}", "generate.prompts=[We]")
    texts = []
    for budget in (0.6, 1):
        keys = f"generate.budget={budget}", "generate.temperature=0"
        in_process("generate", tmp_path / str(budget), *saved, *keys)
        texts.append(json.loads((tmp_path / str(budget) / "samples.jsonl").read_text())["text"])
        ids = torch.tensor([tokenizer("We")["input_ids"]])
        written = load(pruned.folder / "model", budget=budget).generate(
            ids, max_new_tokens=8, suppress_tokens=list(range(len(tokenizer), tiny.VOCAB))
        )
        assert texts[-1] == tokenizer.decode(written[0, ids.shape[1] :])
    assert texts[0] != texts[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generated_rows_open_with_the_texts_tokens_and_follow_the_model(job, tmp_path, device):
    context, _ = make_context(compose(*job), RunFolder(tmp_path))
    rows, _ = generate_sequences(context, [np.int32([7, 8]), np.int32([9])], torch.device(device))
    ids = torch.tensor(np.stack(rows)).long()
    assert (ids.shape, set(ids[::2, 0].tolist())) == ((40, 64), {7, 8, 9})
    assert len(set(ids[1::2, 0].tolist())) > 15
    assert len({row.tobytes() for row in rows}) == 40
    logits = tiny.model()(ids).logits[:, :-1, : len(context.tokenizer)]
    drawn = torch.distributions.Categorical(logits=logits)
    assert -drawn.log_prob(ids[:, 1:]).mean().item() == pytest.approx(
        drawn.entropy().mean().item(), abs=0.08
    )


@pytest.mark.parametrize(
    ("experiment", "kind"),
    [("gateskip_random", "random"), ("gateskip_branches", "branch"), ("gateskip_paper", "vector")],
)
def test_each_control_trains_and_exports(job, tmp_path, experiment, kind):
    summary = in_process("train", tmp_path / "run", *job, experiment=experiment)
    assert summary["gateskip/kept"] == pytest.approx(0.8, abs=0.12 if kind == "branch" else 0.03)
    assert summary["export/status"] == CHECKED
    assert load(tmp_path / "run/model").gateskip.config.kind == kind


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["eval.budgets=[0.9,0.5]"], r"eval.budgets cannot have 0.5. Allowed: from 0.6 to 1"),
        (["eval.budgets=[0.9,high]"], r"eval.budgets cannot be .* each item a number, above 0"),
        (["generate.budget=0.9", "gateskip.enabled=false"], "generate.budget needs gates"),
        (["export.gates=prune", "export.prune_layers=1", "export.prune_share=0.2"], "both be set"),
        (["export.gates=prune", "gateskip.budget_end=1"], "needs export.prune_share"),
        (["export.gates=prune", "export.prune_share=0.75"], "Allowed: at most 0.73"),
        (["export.gates=prune", "export.prune_layers=3"], "3 of 3 layers"),
        (["export.gates=prune", "export.format=hf", "gateskip.budget_end=0.95"], "0 of 3 layers"),
    ],
)
def test_what_would_fail_after_training_is_refused_before(job, tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        in_process("train", tmp_path / "run", *job, *keys)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@on_cpu
def test_the_quality_table_scores_texts_and_choices(
    pruned, model_path, text, tmp_path, capsys, tokenizer
):
    def loss(choice):
        asked, rest = (
            tokenizer(part)["input_ids"] for part in ("Question: Who?\nAnswer:", f" {choice}")
        )
        labels = torch.tensor([[-100] * len(asked) + rest])
        return (
            tiny.model()(torch.tensor([asked + rest]), labels=labels).loss * len(rest) / len(choice)
        )

    pairs = [
        ["the people", "we"],
        ["Congress", "of the United States"],
        ["a", "that law"],
        ["I", "it"],
    ]
    best = [int(loss(second) < loss(first)) for first, second in pairs]
    golds = [*best[:3], 1 - best[3]]
    lines = ({"query": "Who?", "choices": c, "gold": g} for c, g in zip(pairs, golds, strict=True))
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = [
        "--texts",
        str(text),
        "--choices",
        str(tmp_path / "q.jsonl"),
        "--dense",
        str(model_path),
    ]
    gateskip_quality.main([str(pruned.folder / "model"), *files, "--most=8", "--seq-len=64"])
    dense, gated = capsys.readouterr().out.splitlines()[-2:]
    assert dense.endswith("1.000 x | 75.0% |")
    assert "at 0.8" in gated
