"""`export.gates=prune`, through the export command."""

import json

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megaplug import GateSkipConfig, attach, load
from megaplug.errors import ConfigError, ExportError
from megaplug.export import damage, narrowing
from megaplug.jobs import train
from megaplug.jobs.recovery import choosing, workspace
from tests import tiny
from tests.commands import compose
from tests.export.families import LLAMA3
from tests.jobs.test_export import CHECKED, exported
from tests.jobs.test_recovery import SHORT, saved

PRUNE = (*SHORT, "export.gates=prune", "export.heal_steps=0", "export.dtype=f32")
IDS = tiny.tokens(4, 24)


def with_dead_parts(**overrides):
    """Needless are: the second attention, a group of the third, and 2/3 of the last MLP."""
    model = tiny.model(**overrides).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.1)
    layers = model.model.layers
    layers[1].self_attn.o_proj.weight.zero_()
    layers[2].self_attn.o_proj.weight[:, :32] = 0
    layers[2].mlp.down_proj.weight[:, torch.arange(96) % 3 != 1] = 0
    return model


@pytest.mark.parametrize(
    "overrides",
    [{}, {"mlp_bias": True}, {"rope_parameters": LLAMA3}],
    ids=["plain", "biases", "scaled RoPE"],
)
def test_what_has_no_effect_is_left_out_of_the_file(tmp_path, tokenizer, overrides):
    folder = saved(model := with_dead_parts(**overrides), tmp_path, tokenizer)
    done = exported(folder, tmp_path / "a", *PRUNE, "export.prune_share=0.33")
    assert done.summary["export/pruned_key_value_heads"] == [2, 0, 1]
    assert done.summary["export/pruned_mlp_widths"] == [96, 96, 32]
    assert (done.summary["export/architecture"], done.summary["export/status"]) == ("deci", CHECKED)
    shapes = {t.name: t.data.shape for t in gguf.GGUFReader(done.folder / "model.gguf").tensors}
    assert not [name for name in shapes if name.startswith("blk.1.attn")]
    assert (shapes["blk.2.attn_k.weight"], shapes["blk.2.ffn_down.weight"]) == ((16, 64), (64, 32))
    plain = transformers.AutoModelForCausalLM.from_pretrained(done.folder / "model-pruned")
    torch.testing.assert_close(plain(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["q4_0", "iq4_nl", "q4_k_m"])
def test_healing_and_rounding_leave_what_is_removed_at_zero(
    tmp_path, tokenizer, dtype, monkeypatch
):
    monkeypatch.setattr(choosing, "best_of", lambda losses: len(losses) - 1)
    wide = {"hidden_size": 256, "intermediate_size": 2048} if dtype == "q4_k_m" else {}
    folder = saved(tiny.model(num_hidden_layers=2, **wide), tmp_path, tokenizer)
    keys = ("export.heal_steps=8", f"export.dtype={dtype}", "export.prune_share=0.5")
    done = exported(folder, tmp_path / "a", *PRUNE, *keys)
    assert (done.summary["export/method"], done.summary["export/status"]) == ("recovered", CHECKED)
    assert 0.5 <= done.summary["export/pruned_share"] < 0.62
    layers = load(done.folder / "model-pruned").model.layers
    for layer, width in zip(layers, done.summary["export/pruned_mlp_widths"], strict=True):
        assert layer.mlp.down_proj.weight.any(0).sum() == width


def test_a_pruned_folder_exports_again_unless_its_zeros_are_gone(tmp_path, tokenizer):
    folder = saved(with_dead_parts(), tmp_path, tokenizer)
    first = exported(folder, tmp_path / "a", *PRUNE, "export.prune_share=0.33")
    again = exported(pruned := first.folder / "model-pruned", tmp_path / "b", "export.dtype=f32")
    assert again.summary["export/size_mb"] == pytest.approx(first.summary["export/size_mb"], 1e-3)
    with pytest.raises(ConfigError, match="pruned already"):
        exported(pruned, tmp_path / "c", *PRUNE)
    weights = load_file(pruned / "model.safetensors")
    for name in "model.layers.1.self_attn.o_proj.weight", "model.layers.2.mlp.down_proj.weight":
        save_file(weights | {name: weights[name] + 1}, pruned / "model.safetensors")
        with pytest.raises(ExportError, match="remove pruned_sizes"):
            exported(pruned, tmp_path / name)


@pytest.mark.parametrize("keys", [["export.format=hf"], ["export.architecture=k2-horizon"], []])
def test_where_layers_cannot_differ_the_least_needed_one_goes(tmp_path, tokenizer, keys):
    model = tiny.model("llama" if keys else "qwen3").requires_grad_(False)
    for last in model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj:
        last.weight.mul_(0.01)
    done = exported(saved(model, tmp_path, tokenizer), tmp_path / "a", *PRUNE, *keys)
    assert done.summary["export/pruned_layers"] == [1]
    assert (
        json.loads((done.folder / "model-pruned/config.json").read_text())["num_hidden_layers"] == 2
    )


@pytest.mark.parametrize(("unused", "by"), [(1, "gates"), (2, "damage")])
def test_the_gates_choose_unless_measuring_does_better(tmp_path, tokenizer, unused, by):
    model = tiny.model()
    for last in model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj:
        last.weight.data.mul_(0.01)
    attach(model, gateskip=GateSkipConfig()).gates.means.view(3, 2)[unused] = 0.1
    keys = (*PRUNE, "export.prune_layers=1")
    summary = exported(saved(model, tmp_path, tokenizer), tmp_path / "a", *keys).summary
    assert (summary["export/pruned_layers"], summary["export/pruned_by"]) == ([1], by)


def test_the_gates_plan_takes_most_from_the_branches_that_they_skip_most():
    units = narrowing.units_of(tiny.model(intermediate_size=320))
    curves = damage.curves_from_gates(units, [1, 0.4, 1, 0.8, 1, 1])
    assert damage.plan(units, curves, 0.22) == [2, 128, 2, 256, 2, 320]


def test_an_attention_with_biases_keeps_a_group(tmp_path, tokenizer):
    folder = saved(model := with_dead_parts(attention_bias=True), tmp_path, tokenizer)
    done = exported(folder, tmp_path / "a", *PRUNE, "export.prune_share=0.26")
    assert done.summary["export/pruned_key_value_heads"] == [2, 1, 1]
    assert done.summary["export/status"] == CHECKED
    pruned = load(done.folder / "model-pruned")
    torch.testing.assert_close(pruned(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("experiment", ["gateskip", "gateskip_distill"])
def test_lora_leaves_a_pruned_model_as_narrow_as_it_was(tmp_path, tokenizer, text, experiment):
    folder = saved(with_dead_parts(), tmp_path, tokenizer)
    first = exported(folder, tmp_path / "a", *PRUNE, "export.prune_share=0.33")
    keys = (f"model.model_name_or_path={first.folder / 'model-pruned'}", f"data.train={text}")
    keys += (*SHORT, "train.steps=4", "lora.enabled=true", "eval.enabled=false")
    keys += ("export.dtype=f32", "export.recover_steps=0", "wandb.mode=disabled")
    (out := tmp_path / "b").mkdir()
    train.run(compose(*keys, experiment=experiment), out)
    summary = json.loads((out / "summary.json").read_text())
    assert summary["export/size_mb"] == pytest.approx(first.summary["export/size_mb"], 1e-3)
    before, after = (
        load(f).model.layers[2].mlp.down_proj
        for f in (first.folder / "model-pruned", out / "model")
    )
    assert not torch.equal(before.weight, after.weight)


def test_a_stopped_pruning_is_not_taken_up_for_an_architecture_that_cannot_use_it(
    tmp_path, model_path
):
    def folder(architecture):
        keys = f"model.model_name_or_path={model_path}", f"export.architecture={architecture}"
        return workspace.Workspace(tmp_path, compose(*keys, "export.gates=prune"), "").path

    assert folder("native") == folder("both") != folder("k2-horizon")


def test_a_share_without_pruning_is_refused(tmp_path, model_path):
    with pytest.raises(ConfigError, match=r"prune_share needs export.gates=prune"):
        exported(model_path, tmp_path / "a", "export.prune_share=0.3")
