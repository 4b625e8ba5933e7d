"""The benchmarks' checks and tables. Nothing here looks at a time."""

import argparse
import dataclasses
import json

import pytest
import torch

import megaplug
from benchmarks import (
    generation,
    gguf_quality,
    page,
    power_guard,
    power_saver,
    shapes,
    skipping,
    skipping_in_training,
    step,
)
from benchmarks.timing import WrongResultError
from megaplug.energy.control.gpu import open_gpu
from megaplug.energy.simulator.boards import BOARDS
from megaplug.energy.simulator.runs import Phase
from megaplug.errors import ExportError
from megaplug.gateskip import gathering
from megaplug.gateskip.inference import on_host
from tests import tiny
from tests.export.writing import write_gguf

SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
TINY = shapes.Shapes(
    {"dense": shapes.DENSE | SMALL | HEADS}, rows=2, seq_len=32, warm_up_steps=3, timed_steps=1,
    prompt_tokens=8, new_tokens=16,
)  # fmt: skip
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would compile")


def test_the_page_shows_the_recorded_figures():
    parts, text = json.loads(page.RESULTS.read_text())["parts"], page.PAGE.read_text()
    assert page.filled(text, parts) == text
    assert page.filled(text, {}) != text


@on_cpu
def test_our_trainer_and_the_peer_train_alike_and_other_losses_are_refused(tmp_path):
    shapes.write_text(TINY, tmp_path)
    shapes.write_model(TINY, "dense", tmp_path)
    peer = step.run(step.Peer(), "dense", TINY, tmp_path, [])
    ours = step.run(step.Ours(), "dense", TINY, tmp_path, peer["losses"])
    assert ours["losses"] == pytest.approx(peer["losses"], rel=2e-3)
    with pytest.raises(WrongResultError):
        step.run(step.Peer(), "dense", TINY, tmp_path, [1.1 * loss for loss in peer["losses"]])


@on_cpu
@pytest.mark.parametrize("name", ["gates", "packing", "recomputation"])
def test_our_other_lines_run_and_agree_with_the_plain_one(tmp_path, name):
    sizes = dataclasses.replace(TINY, timed_steps=17)
    shapes.write_text(sizes, tmp_path)
    shapes.write_model(sizes, "dense", tmp_path)
    plain = step.run(step.Peer(), "dense", TINY, tmp_path, [])["losses"]
    ours = step.run(step.CONTENDERS["dense"][f"megaplug, {name}"], "dense", sizes, tmp_path, [])
    assert ours["losses"] == pytest.approx(plain, rel=step.LARGEST_LOSS_GAP)


@on_cpu
@pytest.mark.parametrize("real_rope", [False, True])
def test_torchtitan_gets_the_same_weights(tmp_path, real_rope):
    pytest.importorskip("torchtitan")
    shapes.write_text(TINY, tmp_path)
    shapes.write_model(TINY, "dense", tmp_path)
    peer = step.run(step.Peer(), "dense", TINY, tmp_path, [])
    titan = step.run(step.Titan(real_rope), "dense", TINY, tmp_path, [])
    assert titan["losses"] == pytest.approx(peer["losses"], rel=2e-3)


@on_cpu
def test_the_power_benchmark_judges_each_trial_by_its_readings(nvml, monkeypatch, tmp_path):
    monkeypatch.setattr(power_guard, "open_sensor", open_gpu)
    monkeypatch.setattr(power_guard, "FEWEST_READINGS", 0)
    lengths = power_guard.Lengths(2, 2, 0, 0.3, 0, 0.3, bisections=2)
    metrics = power_guard.measure(TINY, 550, lengths, tmp_path, compile=False)
    assert list(metrics) == ["telemetry", "full speed", "guard", "pace 0.700", "pace 0.650"]
    assert (metrics["guard"]["under"], metrics["guard"]["highest_w"]) == (0, 650)


def test_in_simulation_a_reactive_peer_passes_the_budget_and_the_saver_does_not(monkeypatch):
    steady = BOARDS["a100"], [Phase(400, BOARDS["a100"].curve)]
    monkeypatch.setattr(power_saver, "scenario", lambda *_: steady)
    options = argparse.Namespace(hours=0.3, noise=0.003, energy_target=0.01, actuator="clocks")
    options.peers = True
    results = power_saver.measure([], options, 10, seed=1)
    assert results["reactive"].breaks > 0
    assert results["megaplug"].breaks == results["best fixed clock"].breaks == 0
    assert results["no control"].saved_pct == pytest.approx(0, abs=1e-3)
    assert "| megaplug |" in power_saver.table([results])


@on_cpu
def test_the_skipping_benchmark_keeps_its_budgets_and_refuses_a_wrong_scatter(
    monkeypatch, tmp_path, tokenizer, text, capsys
):
    monkeypatch.setattr(skipping, "ROUNDS", 1)
    handle = megaplug.attach(tiny.model(), gateskip={"budget_warmup_steps": 0})
    ids = torch.tensor(tokenizer(tiny.address(1))["input_ids"][:1024]).view(8, 128)
    handle.calibrate({"input_ids": ids})
    megaplug.save(handle.model, tmp_path / "m", tokenizer=tokenizer)
    arguments = [str(tmp_path / "m"), f"--text={text}", "--prefill", "4", "128", "--new-tokens=64"]
    skipping.main(arguments)
    lines = [line.split("|")[-3:-1] for line in capsys.readouterr().out.splitlines()[2:]]
    shares = [float(cell.split(",")[-1]) for cells in lines for cell in cells]
    assert (shares[:2], len(shares)) == (pytest.approx([0.8, 0.7], abs=0.05), 6)

    scatter = on_host._scattered
    monkeypatch.setattr(on_host, "_scattered", lambda v, *a: scatter(v.roll(1, 0), *a))
    with pytest.raises(WrongResultError):
        skipping.main(arguments)


@on_cpu
def test_the_training_benchmark_refuses_other_gradients_than_maskings(
    monkeypatch, tmp_path, tokenizer, text, capsys
):
    monkeypatch.setattr(skipping_in_training, "ROUNDS", 1)
    monkeypatch.setattr(skipping_in_training, "LENGTH", 64)
    gates = {"budget_warmup_steps": 0, "mask_in_training": True, "mask_gradient": "sampled"}
    handle = megaplug.attach(tiny.model(), gateskip=gates)
    handle.calibrate({"input_ids": tiny.tokens(8, 64)})
    megaplug.save(handle.model, tmp_path / "m", tokenizer=tokenizer)
    skipping_in_training.main(arguments := [str(tmp_path / "m"), f"--text={text}"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 256 |")

    moved = gathering._moved
    monkeypatch.setattr(gathering, "_moved", lambda *arguments: 2 * moved(*arguments))
    with pytest.raises(WrongResultError):
        skipping_in_training.main(arguments)


@on_cpu
def test_generation_refuses_tokens_that_the_model_would_not_write(monkeypatch):
    monkeypatch.setattr(generation, "MIN_TIME_S", 0)
    assert "tokens_per_s" in generation.run("megaplug", 2, TINY)
    monkeypatch.setattr(generation, "continue_tokens", lambda *_: [list(range(16))] * 2)
    with pytest.raises(WrongResultError):
        generation.run("megaplug", 2, TINY)


def test_a_file_is_scored_by_its_own_weights(model_path, tokenizer, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(tiny.address(2)[:900])
    model, files = tiny.model(), [tmp_path / "same.gguf", tmp_path / "other.gguf"]
    for file in files:
        write_gguf(model, tokenizer, "tiny", "f32", file)
        model.model.norm.weight.data *= 3
    gguf_quality.main(
        [*map(str, files), f"--model={model_path}", f"--texts={text}", "--seq-len=64"]
    )
    *_, same, other = capsys.readouterr().out.splitlines()
    assert ("1.000 x" in same, "1.000 x" in other) == (True, False)


def test_a_file_of_other_shapes_is_not_scored(model_path, tokenizer, tmp_path, text):
    write_gguf(tiny.model(intermediate_size=32), tokenizer, "tiny", "f32", tmp_path / "a.gguf")
    with pytest.raises(ExportError, match="has the shape"):
        gguf_quality.main(
            [str(tmp_path / "a.gguf"), f"--model={model_path}", f"--texts={text}", "--most=1"]
        )


def test_a_file_is_scored_on_questions_alone(model_path, tokenizer, tmp_path, capsys):
    (path := tmp_path / "asked.jsonl").write_text(
        '{"query": "Who?", "choices": ["we", "we"], "gold": 0}\n'
        '{"query": "Who?", "choices": ["we", "we"], "gold": 1}\n'
    )
    write_gguf(tiny.model(), tokenizer, "tiny", "f32", file := tmp_path / "model.gguf")
    gguf_quality.main([str(file), f"--model={model_path}", f"--choices={path}"])
    assert capsys.readouterr().out.splitlines()[-1].endswith("| 50.0% |")
