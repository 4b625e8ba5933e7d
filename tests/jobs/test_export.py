"""The export command, on folders as people really have them."""

import atexit
import importlib.util
import json
import math
import re
import shutil
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megaplug import GateSkipConfig, LossArguments, attach, load, save
from megaplug.config import DataConfig
from megaplug.data.corpus import held_out_sequences
from megaplug.errors import MegaplugError
from megaplug.export import streaming
from megaplug.export.gguf import writer
from megaplug.jobs import saved_model
from megaplug.jobs.prepare import prepare_training
from megaplug.launch import launcher
from megaplug.models.experts.routers import find_routers
from megaplug.reporting.run_folder import RunFolder
from tests import k2, tiny
from tests.commands import Run, compose, run, start
from tests.export import families
from tests.export.folding import fold_gates

CHECKED = "passed" if importlib.util.find_spec("llama_cpp") else "unchecked"


def exported(folder, out, *overrides):
    out.mkdir(exist_ok=True)
    given = (f"model.model_name_or_path={folder}", "model.model_id=tiny", "eval.enabled=false")
    saved_model.run("export", compose(*given, "export.dtype=f32", *overrides, experiment=None), out)
    return Run(out, 0, "")


@pytest.fixture
def export(tmp_path):
    runs = (tmp_path / f"run-{number}" for number in range(9))
    return lambda folder, *overrides: exported(folder, next(runs), *overrides)


@pytest.fixture(scope="module")
def original(tmp_path_factory, tokenizer):
    k2.model().save_pretrained(folder := tmp_path_factory.mktemp("original") / "k2")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "k2")


@pytest.fixture(scope="module")
def expected(original):
    """The GGUF of `folder` before a test changes it."""
    done = exported(original, original.with_name("run"))
    assert done.summary["export/status"] == CHECKED
    return written(done)


def tensors_in(folder):
    return {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }


def written(done):
    return (done.folder / "model.gguf").read_bytes()


def fused(stacked):
    """As transformers holds experts."""
    tensors = {
        re.sub(r"(experts\.\w+)\.weight", r"\1", k) if ".experts." in k else k: v
        for k, v in stacked.items()
    }
    for name in [name for name in tensors if name.endswith(".experts.gate_proj")]:
        halves = tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))
        tensors[name.replace("gate_proj", "gate_up_proj")] = torch.cat(halves, dim=1)
    return tensors


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "language_model."])
@pytest.mark.parametrize("layout", ["per expert", "stacked", "fused"])
def test_every_way_of_storing_experts_gives_the_same_file(export, folder, expected, layout, prefix):
    stacked = k2.model().state_dict()
    tensors = {"per expert": tensors_in(folder), "stacked": stacked, "fused": fused(stacked)}[
        layout
    ]
    save_file({prefix + name: t for name, t in tensors.items()}, folder / "model.safetensors")
    done = export(folder, "export.check=false")
    assert written(done) == expected
    torch.testing.assert_close(load(folder).state_dict(), stacked, atol=0, rtol=0)
    stored = {t.name: t.data for t in gguf.GGUFReader(done.folder / "model.gguf").tensors}
    experts = torch.tensor(stored["blk.1.ffn_up_exps.weight"])
    assert torch.equal(experts, stacked["model.layers.1.mlp.experts.up_proj.weight"])


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_shards_and_pickles_give_the_same_file(export, folder, expected, form):
    tensors = tensors_in(folder)
    (folder / "model.safetensors").unlink()
    if form == "shards":
        k2.model().save_pretrained(folder, max_shard_size="50KB")
    else:
        torch.save(tensors, folder / "pytorch_model.bin")
    assert written(export(folder)) == expected


def test_a_bf16_checkpoint_is_exported_exactly_in_bf16(export, folder):
    (model := k2.model().bfloat16()).save_pretrained(folder)
    done = export(folder, "export.dtype=bf16")
    assert done.summary["export/status"] == CHECKED
    stored = {t.name: t for t in gguf.GGUFReader(done.folder / "model.gguf").tensors}[
        "output.weight"
    ]
    assert torch.equal(torch.tensor(stored.data).view(torch.bfloat16), model.lm_head.weight)


def test_a_rotary_buffer_and_prediction_layers_are_left_out(export, folder, expected):
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    names = ("model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.3.eh_proj.weight")
    extras = {name: torch.ones(8) for name in names}
    save_file(tensors_in(folder) | extras, folder / "model.safetensors")
    done = export(folder)
    assert (written(done), done.summary["export/status"]) == (expected, CHECKED)


def test_only_a_value_head_may_lie_beside_the_language_model(export, folder, expected):
    save_file(tensors_in(folder) | {"v_head.weight": torch.ones(2)}, folder / "model.safetensors")
    assert written(export(folder)) == expected
    save_file(tensors_in(folder) | {"lora.weight": torch.ones(2)}, folder / "model.safetensors")
    with pytest.raises(MegaplugError, match=r"Left over: lora\.weight\.$"):
        export(folder)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_a_plain_folder_has_the_selection_biases_or_is_refused(export, tmp_path, tokenizer, kind):
    attach(model := tiny.model(kind), loss=LossArguments(router_bias_update_rate=0.1))
    for router in find_routers(model):
        router.bias.data.normal_(std=0.1)
    save(model, tmp_path / "m", tokenizer=tokenizer)
    if kind == "qwen3_moe":
        with pytest.raises(MegaplugError, match=r"cannot be 'hf'.*selection biases"):
            export(tmp_path / "m", "export.format=hf")
        return
    folded = export(tmp_path / "m", "export.format=hf").folder / "model-folded"
    plain = transformers.AutoModelForCausalLM.from_pretrained(folded)
    torch.testing.assert_close(plain(tiny.tokens()).logits, model(tiny.tokens()).logits)


def test_a_plain_folder_that_would_lose_the_biases_is_refused_before_training(tmp_path, tokenizer):
    save(tiny.model("mixtral"), tmp_path / "m", tokenizer=tokenizer)
    keys = "export.format=hf", "model.loss_cfg.router_bias_update_rate=0.01", "data.seq_len=64"
    job = compose(f"model.model_name_or_path={tmp_path / 'm'}", *keys)
    with pytest.raises(MegaplugError, match=r"cannot be 'hf'.*selection biases"):
        prepare_training(job, RunFolder(tmp_path))


def test_the_weights_file_that_the_config_names_is_the_one_exported(export, folder, expected):
    stale = tensors_in(folder)
    (folder / "model.safetensors").rename(folder / "new.safetensors")
    save_file({name: 2 * tensor for name, tensor in stale.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "new.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    assert written(export(folder)) == expected


def test_every_fault_in_a_checkpoint_is_listed_before_anything_is_written(export, folder, tmp_path):
    tensors, expert = tensors_in(folder), "model.layers.2.mlp.experts.{}.down_proj.weight"
    tensors[expert.format(12)] = tensors.pop(expert.format(7))
    tensors |= {"model.odd.weight": torch.ones(1), "model.norm.weight": torch.ones(3)}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MegaplugError) as refusal:
        export(folder)
    assert str(refusal.value).endswith(
        f"Missing: {expert.format(7)}. Left over: {expert.format(12)}, model.odd.weight. "
        "Of another shape: model.norm.weight is (3,), not (64,)."
    )
    assert not list(tmp_path.rglob("*gguf*"))


@pytest.mark.parametrize(
    ("value", "dtype", "reason"), [(math.nan, "q8_0", "NaN"), (1e5, "f16", "too much for f16")]
)
def test_a_bad_last_tensor_leaves_no_file(export, folder, tmp_path, value, dtype, reason):
    (tensors := tensors_in(folder))["lm_head.weight"][5, 5] = value
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MegaplugError, match=f"lm_head.weight holds .*{reason}"):
        export(folder, f"export.dtype={dtype}")
    assert not list(tmp_path.rglob("*gguf*"))


def test_a_cut_checkpoint_is_named(export, folder):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(MegaplugError, match=r"model\.safetensors cannot be read"):
        export(folder)


def test_a_git_lfs_pointer_is_called_one(export, folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(MegaplugError, match="git lfs pull"):
        export(folder)


def test_a_tied_config_with_another_head_is_refused(export, folder):
    with pytest.raises(MegaplugError, match="differs from its embedding"):
        export(folder, "++model.tie_word_embeddings=true")


@pytest.mark.parametrize("dtype", ["f32", "q8_0"])
def test_a_file_with_other_weights_fails_the_check(export, folder, monkeypatch, dtype):
    def backwards(weight, kind, quantize=gguf.quantize):
        return quantize(weight[::-1].copy() if weight.ndim == 3 else weight, kind)

    monkeypatch.setattr(writer.gguf, "quantize", backwards)
    with pytest.raises(MegaplugError, match=r"blk.1.attn_v_exps.weight in the file is not"):
        export(folder, f"export.dtype={dtype}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["k2", "llama", "qwen3", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("saver", ["megaplug.save", "save_pretrained"])
def test_the_export_is_the_folded_model(
    export, tmp_path, tokenizer, monkeypatch, kind, saver, device
):
    monkeypatch.setattr(streaming, "RESIDENT_CPU_BYTES", 150_000)  # some weights stay, most pass
    monkeypatch.setattr(launcher, "local_device", lambda *_: torch.empty(0, device=device).device)
    model = k2.model() if kind == "k2" else tiny.model(kind)
    loss = LossArguments(router_bias_update_rate=0.1)
    attach(model, gateskip=GateSkipConfig(), loss=loss).gates.means.uniform_(0.3, 1)
    for router in find_routers(model):
        router.bias.data.normal_(std=0.1)
    save(model, tmp_path / "m") if saver == "megaplug.save" else model.save_pretrained(
        tmp_path / "m"
    )
    tokenizer.save_pretrained(tmp_path / "m")
    (text := tmp_path / "text.txt").write_text(tiny.address(2)[:900])

    scoring = ("export.gates=fold", "eval.enabled=true", f"data.eval={text}", "data.seq_len=64")
    summary = export(tmp_path / "m", *scoring, "train.micro_batch_size=2").summary

    fold_gates(model)
    rows = held_out_sequences(DataConfig(eval=str(text), seq_len=64), tokenizer)
    rows = [torch.tensor(row).long()[None] for row in rows]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    expected = math.exp(total / sum(row.numel() - 1 for row in rows))
    assert summary["export/perplexity"] == pytest.approx(expected, rel=1e-4)
    assert (summary["export/status"], summary["export/folded"]) == (CHECKED, True)


@pytest.mark.parametrize("family", ["llama 3.2", "gemma 2", "gemma 3", "phi-4-mini", "gpt-2"])
def test_a_gated_model_of_any_family_is_checked_and_scored(export, tmp_path, tokenizer, family):
    (model := families.model(family)).set_attn_implementation("eager")
    attach(model, gateskip=GateSkipConfig()).gates.means.uniform_(0.3, 1)
    save(model, tmp_path / "m", tokenizer=tokenizer)
    (text := tmp_path / "text.txt").write_text(tiny.address(2)[:100])
    scoring = ("export.gates=fold", "eval.enabled=true", f"data.eval={text}", "data.seq_len=64")
    done = export(tmp_path / "m", *scoring, "export.dtype=f32", "export.architecture=both")

    fold_gates(model)
    (row,) = held_out_sequences(DataConfig(eval=str(text), seq_len=64), tokenizer)
    loss = model(ids := torch.tensor(row).long()[None], labels=ids).loss
    assert done.summary["export/perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert done.summary["export/status"] == CHECKED
    assert done.summary["export/architecture"] == families.FAMILIES[family][1]
    assert "k2-horizon" in done.summary["export/k2_horizon_skipped"]


@pytest.mark.parametrize(
    ("kind", "wanted", "files"),
    [
        ("llama", "native", {"model.gguf": "llama"}),
        ("llama", "k2-horizon", {"model.gguf": "k2-horizon"}),
        ("llama", "both", {"model.gguf": "llama", "model.k2-horizon.gguf": "k2-horizon"}),
        ("k2_horizon", "both", {"model.gguf": "k2-horizon"}),
    ],
)
def test_the_architecture_key_chooses_the_files(export, tmp_path, tokenizer, kind, wanted, files):
    save(tiny.model(kind), tmp_path / "m", tokenizer=tokenizer)
    done = export(tmp_path / "m", f"export.architecture={wanted}")
    found = {path.name: gguf.GGUFReader(path).fields for path in done.folder.glob("*.gguf")}
    assert {name: keys["general.architecture"].contents() for name, keys in found.items()} == files
    statuses = [value for key, value in done.summary.items() if key.endswith("status")]
    assert statuses == [CHECKED] * len(files)


@pytest.mark.parametrize(
    ("kind", "keys", "reason"),
    [
        ("gpt2", ["export.architecture=k2-horizon"], "cannot be 'k2-horizon'.*gpt2"),
        ("smollm3", ["export.gates=prune", "export.prune_layers=1"], "cannot be 'prune'.*number"),
    ],
)
def test_an_export_that_a_key_would_mend_is_refused_before_training(
    tmp_path, tokenizer, kind, keys, reason
):
    save(tiny.model(kind), tmp_path / "m", tokenizer=tokenizer)
    given = f"model.model_name_or_path={tmp_path / 'm'}", "data.seq_len=64", "gateskip.enabled=true"
    with pytest.raises(MegaplugError, match=reason):
        prepare_training(compose(*given, *keys), RunFolder(tmp_path))


def test_special_tokens_and_chat_templates_come_along(export, folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template = {"default": "{{ messages[0].content }}<turn>", "tool_use": "{{ 1 }}"}
    tokenizer.save_pretrained(folder)
    pad, turn = tokenizer.convert_tokens_to_ids(["<pad>", "<turn>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, turn]}))
    done = export(folder)
    fields = {
        k: f.contents() for k, f in gguf.GGUFReader(done.folder / "model.gguf").fields.items()
    }
    roles = ("bos", "eos", "eot", "padding")
    assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in roles] == [0, 0, turn, pad]
    assert fields["tokenizer.ggml.token_type"][turn] == gguf.TokenType.CONTROL
    assert fields["tokenizer.chat_template"] == tokenizer.chat_template["default"]
    assert fields["tokenizer.chat_template.tool_use"] == "{{ 1 }}"
    assert done.summary["export/status"] == CHECKED


def test_the_nfc_gap_is_stated(export, folder):
    tiny.tokenizer("k2-horizon").save_pretrained(folder)
    assert "NFC, and llama.cpp does not" in (export(folder).folder / "run.log").read_text()


def test_no_checkpoint_code_is_needed_and_nothing_prompts(folder, tmp_path):
    for file, classes in {
        "config.json": {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"},
        "tokenizer_config.json": {"AutoTokenizer": ["absent.Tokenizer", None]},
    }.items():
        content = json.loads((folder / file).read_text()) | {"auto_map": classes}
        (folder / file).write_text(json.dumps(content))
    given = (f"model.model_name_or_path={folder}", "eval.enabled=false")
    assert run("export", tmp_path / "run", *given).succeeded().summary["export/status"] == CHECKED


def test_a_k_quant_needs_no_llama_cpp(export, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    summary = export(folder, "export.dtype=q4_k_m").summary
    assert (summary["export/dtype"], summary["export/status"]) == ("q4_k_m", "unchecked")


def keeping_little_and_printing_the_peak():
    streaming.RESIDENT_CPU_BYTES //= 4  # so that the smaller model fills it too
    atexit.register(lambda: print(Path("/proc/self/status").read_text(), flush=True))


def test_memory_does_not_grow_with_the_layers(tmp_path, tokenizer):
    """Of the command's own process, with its check and its scoring."""
    (text := tmp_path / "text.txt").write_text(tiny.address(2)[:300])
    wide = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 16}  # 12 MiB a layer
    peaks_mib = []
    for layers in (8, 24):
        model = k2.model("softmax router", **wide, num_hidden_layers=1).bfloat16()
        tensors = {
            name.replace("layers.0", f"layers.{layer}"): tensor.clone()
            for name, tensor in model.state_dict().items()
            for layer in range(layers)
        }
        model.config.num_hidden_layers = layers
        model.config.save_pretrained(folder := tmp_path / f"{layers}")
        tokenizer.save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors")
        given = (f"model.model_name_or_path={folder}", f"data.eval={text}", "data.seq_len=64")
        before = keeping_little_and_printing_the_peak
        done = start("export", folder / "run", *given, before=before).wait().succeeded()
        assert done.summary["export/status"] == CHECKED
        peaks_mib.append(int(re.search(r"VmHWM:\s*(\d+)", done.output)[1]) / 1024)
    assert peaks_mib[1] - peaks_mib[0] < 50  # the 16 further layers are 192 MiB in fp32
