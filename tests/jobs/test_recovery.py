"""The recovery stage, through the export command."""

import math
import os
import signal
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from megaplug import GateSkipConfig, attach, load, save
from megaplug.errors import Stopped
from megaplug.export import runtime
from megaplug.jobs.recovery import choosing, rounding, stage, writing
from megaplug.quantization import start, technique
from megaplug.quantization.technique import Rounding
from tests import k2, tiny
from tests.commands import run
from tests.export import families
from tests.jobs.test_export import CHECKED, exported

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
SHORT = ("data.seq_len=32", "train.batch_size=8", "report.enabled=false")
STRONG = (*SHORT, "export.recover_steps=30", "export.recover_lr_factor=4")


@pytest.fixture
def recovered_wins(monkeypatch):
    """A random model's loss on text says nothing of how near it is to its teacher."""
    monkeypatch.setattr(choosing, "best_of", lambda losses: len(losses) - 1)


def saved(model, tmp_path, tokenizer):
    save(model, tmp_path / "m", tokenizer=tokenizer)
    return tmp_path / "m"


def tensors_of(done, name="model.gguf"):
    return {t.name: t for t in gguf.GGUFReader(done.folder / name).tensors}


def divergence(done, model):
    """Of what llama.cpp computes with the file, from the model, on text that the model writes."""
    torch.manual_seed(0)
    texts = model.generate(tiny.tokens(4, 1), do_sample=True, top_k=0, max_new_tokens=31)
    total = 0
    for ids in texts.tolist():
        theirs = runtime.run_gguf(done.folder / "model.gguf", "", ids).logits.log_softmax(-1)
        ours = k2.logits(model, ids).log_softmax(-1)
        total += float((ours.exp() * (ours - theirs)).sum())
    return total


@pytest.mark.llama
@pytest.mark.usefixtures("recovered_wins")
@pytest.mark.parametrize(("dtype", "trains"), [("q3_k_m", "weights"), ("iq4_nl", "scales")])
def test_without_data_recovery_brings_the_file_nearer_to_the_model(
    tmp_path, tokenizer, dtype, trains
):
    model = tiny.model(**WIDE, initializer_range=0.03)
    model.model.norm.weight.data *= 4
    model.model.embed_tokens.weight.data[:, 8:] *= 0.1  # structure, which training can make use of
    folder, keys = saved(model, tmp_path, tokenizer), (f"export.dtype={dtype}", *STRONG)
    trained = exported(folder, tmp_path / "a", *keys, f"export.recover_trains={trains}")
    rounded = exported(folder, tmp_path / "b", *keys, "export.recover_steps=0")
    assert (trained.summary["export/method"], trained.summary["export/status"]) == (
        "recovered",
        "passed",
    )
    assert divergence(trained, model) < 0.9 * divergence(rounded, model)
    assert not (trained.folder / ".recovery").exists()


@pytest.mark.parametrize("room", [2**31, 40_000], ids=["in one pass", "in many"])
def test_error_feedback_starts_nearer_to_the_model(
    tmp_path, trained_model, tokenizer, monkeypatch, room
):
    model, text = trained_model
    keys = (*SHORT, f"data.train={text}", "export.dtype=q4_0", "export.check=false")
    keys += ("export.recover_steps=1", "export.recover_rows=0")
    folder = saved(model, tmp_path, tokenizer)
    monkeypatch.setattr(start, "CPU_BYTES", room)
    fed_back = exported(folder, tmp_path / "a", *keys).summary["export/recover_loss"]
    monkeypatch.setattr(stage, "curvature_batches", lambda *_: [])
    assert fed_back < 0.6 * exported(folder, tmp_path / "b", *keys).summary["export/recover_loss"]


@pytest.mark.usefixtures("recovered_wins")
def test_weights_change_their_levels_only_on_enough_text(tmp_path, tokenizer, monkeypatch):
    folder = saved(tiny.model(), tmp_path, tokenizer)

    def levels(name, *keys):
        done = exported(folder, tmp_path / name, *STRONG, "export.dtype=q4_0", *keys)
        return tensors_of(done)["blk.0.ffn_up.weight"].data.reshape(-1, 18)[:, 2:]

    rounded = levels("scales", "export.recover_trains=scales")
    assert np.array_equal(levels("short"), rounded)
    monkeypatch.setattr(technique, "ENOUGH_TOKENS", 1)
    assert 0 < (levels("long") != rounded).mean() < 0.1


@pytest.mark.usefixtures("recovered_wins")
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gpt-2", "q4_0"), ("mixtral", "q4_k_m"), ("gemma 2, own scale", "iq4_nl"), ("k2", "q2_k")],
)
def test_the_file_holds_the_trained_weights_bit_for_bit(
    tmp_path, tokenizer, monkeypatch, family, dtype
):
    trained = {}

    def noting(self, packed=Rounding.packed):
        trained.update({name: t._weight[0].full_tensor() for name, t in self._tensors.items()})
        return packed(self)

    monkeypatch.setattr(Rounding, "packed", noting)
    wide = WIDE if family == "mixtral" else {}
    model = k2.model() if family == "k2" else families.model(family, **wide)
    attach(model, gateskip=GateSkipConfig()).gates.means.uniform_(0.5, 1)
    keys = f"export.dtype={dtype}", "export.recover_steps=3", "export.architecture=both"
    done = exported(saved(model, tmp_path, tokenizer), tmp_path / "run", *SHORT, *keys)
    assert (
        done.summary["export/status"]
        == done.summary.get("export/k2_horizon_status", CHECKED)
        == CHECKED
    )

    quantized = [t for t in tensors_of(done).values() if "Q" in t.tensor_type.name]
    quantized = [t for t in quantized if "own scale" not in family or "attn_q" not in t.name]
    in_file = np.concatenate([gguf.dequantize(t.data, t.tensor_type).ravel() for t in quantized])
    in_training = np.concatenate([weight.detach().numpy().ravel() for weight in trained.values()])
    assert np.array_equal(np.sort(in_file), np.sort(in_training))


@pytest.mark.usefixtures("recovered_wins")
@pytest.mark.parametrize("family", ["llama 3.2", "gpt-2", "gemma 2, own scale", "k2"])
def test_frozen_layers_give_their_scales_the_gradients_of_trained_weights(
    tmp_path, tokenizer, monkeypatch, family
):
    found = []

    def noting(self, before_update=Rounding.before_update):
        before_update(self)
        found.append([one.stretches.grad.full_tensor().clone() for one in self._trained()])

    monkeypatch.setattr(Rounding, "before_update", noting)
    folder = saved(k2.model() if family == "k2" else families.model(family), tmp_path, tokenizer)
    keys = (*SHORT, "export.dtype=q4_0", "export.recover_steps=1", "export.recover_trains=scales")
    keys += ("train.micro_batch_size=4", "export.check=false")
    exported(folder, tmp_path / "frozen", *keys)
    monkeypatch.setattr(Rounding, "spare_weights", lambda *_: None)
    exported(folder, tmp_path / "trained", *keys)
    assert all(gradient.any() for gradient in found[1])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-6)


@pytest.mark.usefixtures("recovered_wins")
def test_in_bf16_a_recovery_of_scales_holds_no_matrix_in_fp32(tmp_path, tokenizer, monkeypatch):
    held = set()

    def noting(self, before_update=Rounding.before_update):
        weights = [one._weight[0] for one in self._tensors.values()]
        held.update((weight.dtype, weight.grad) for weight in weights)
        before_update(self)

    monkeypatch.setattr(Rounding, "before_update", noting)
    keys = (*SHORT, "export.dtype=q4_0", "export.recover_steps=2", "export.recover_trains=scales")
    folder = saved(tiny.model(), tmp_path, tokenizer)
    summary = exported(folder, tmp_path / "run", *keys, "train.precision=bf16").summary
    assert held == {(torch.bfloat16, None)}
    assert (summary["export/method"], summary["export/status"]) == ("recovered", CHECKED)


@pytest.mark.gpu
@pytest.mark.usefixtures("recovered_wins")
def test_compiled_and_captured_frozen_layers_learn_as_trained_weights_do(
    tmp_path, tokenizer, monkeypatch
):
    stretches = []

    def noting(self, packed=Rounding.packed):
        stretches.append(torch.cat([t.stretches.full_tensor().flatten() for t in self._trained()]))
        return packed(self)

    monkeypatch.setattr(Rounding, "packed", noting)
    monkeypatch.setattr(stage, "start_with_feedback", lambda one, model, _: one.start(model))
    folder = saved(tiny.model(**WIDE, initializer_range=0.03).bfloat16(), tmp_path, tokenizer)
    keys = (*SHORT, "export.dtype=q3_k_m", "export.recover_trains=scales", "train.batch_size=64")
    keys += ("export.recover_steps=40",)
    frozen = exported(folder, tmp_path / "frozen", *keys, "train.compile=true").summary
    monkeypatch.setattr(Rounding, "spare_weights", lambda *_: None)
    trained = exported(folder, tmp_path / "trained", *keys, "train.cuda_graph=false").summary
    assert torch.cosine_similarity(*stretches, dim=0) > 0.9
    assert frozen["export/recover_loss"] == pytest.approx(trained["export/recover_loss"], rel=0.03)
    assert (frozen["export/method"], frozen["export/status"]) == ("recovered", CHECKED)


@pytest.mark.gpu
@pytest.mark.usefixtures("recovered_wins")
@pytest.mark.parametrize("dtype", ["iq4_nl", "q3_k_m"])
def test_compiled_in_bf16_it_learns_and_packs_exactly(tmp_path, tokenizer, dtype):
    folder = saved(tiny.model(**WIDE, initializer_range=0.03), tmp_path, tokenizer)
    keys = (*SHORT, f"export.dtype={dtype}", "train.compile=true", "train.batch_size=64")
    first, last = (
        exported(folder, tmp_path / str(steps), *keys, f"export.recover_steps={steps}").summary
        for steps in (1, 150)
    )
    # Error feedback has left the steps little to win.
    assert last["export/recover_loss"] < 0.98 * first["export/recover_loss"]
    assert (last["export/method"], last["export/status"]) == ("recovered", CHECKED)


@pytest.mark.usefixtures("recovered_wins")
@pytest.mark.parametrize("trains", ["weights", "scales"])
def test_a_stopped_recovery_resumes_to_the_same_file(tmp_path, tokenizer, monkeypatch, trains):
    folder = saved(tiny.model(), tmp_path, tokenizer)
    keys = (*SHORT, "export.dtype=[q4_0,q8_0]", "export.recover_steps=6", "export.check=false")
    keys += (f"export.recover_trains={trains}",)
    whole = exported(folder, tmp_path / "whole", *keys)
    steps = []

    def stopping(self, after_update=Rounding.after_update):
        after_update(self)
        steps.append(self.steps_done)
        if len(steps) == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Rounding, "after_update", stopping)
    with pytest.raises(Stopped):
        exported(folder, tmp_path / "parts", *keys)
    exported(folder, tmp_path / "parts", *keys, "export.recover_steps=0")  # a slip loses nothing
    monkeypatch.setattr(writing, "continue_tokens", None)  # its text is not written again
    resumed = exported(folder, tmp_path / "parts", *keys)
    assert steps == [1, 2, 3, 4, 5, 6]
    assert [file["file"] for file in resumed.summary["export/files"]] == [
        "model.gguf",
        "model.q8_0.gguf",
    ]
    for name in ("model.gguf", "model.q8_0.gguf"):
        assert (resumed.folder / name).read_bytes() == (whole.folder / name).read_bytes()


@pytest.mark.parametrize(
    ("family", "trains"), [("llama 3.2", "weights"), ("gpt-2", "weights"), ("llama 3.2", "scales")]
)
def test_two_ranks_recover_as_one_does(tmp_path, tokenizer, family, trains):
    folder = saved(taught(families.model(family).eval(), tokenizer), tmp_path, tokenizer)
    (text := tmp_path / "text.txt").write_text(tiny.address(2)[:9000])
    keys = [f"model.model_name_or_path={folder}", f"data.train={text}", *SHORT, "eval.max_rows=4"]
    keys += ["export.dtype=q4_0", "export.recover_steps=4", "export.recover_rows=0"]
    keys += [f"export.recover_trains={trains}"]
    one, two = (
        run("export", tmp_path / str(ranks), *keys, f"parallel.nproc={ranks}").succeeded().summary
        for ranks in (1, 2)
    )
    # One weight that rounds the other way changes all that are rounded after it.
    assert two["export/recover_loss"] == pytest.approx(one["export/recover_loss"], rel=0.1)
    assert two["export/perplexity"] == pytest.approx(one["export/perplexity"], rel=0.01)
    assert (two["export/method"], two["export/status"]) == ("recovered", CHECKED)


@pytest.mark.parametrize(
    ("losses", "best"),
    [
        ([[3.0, 3.0], [2.9, 2.95], [2.8, 2.99]], 2),
        ([[3.0, 3.0], [2.5, 3.2]], 0),  # better on the user's text, and has forgotten the rest
        ([[3.0, 3.0], [math.nan, 2.0]], 0),
    ],
)
def test_the_best_form_is_no_worse_than_the_obvious_one_on_any_text(losses, best):
    assert choosing.best_of(losses) == best


def test_gates_whose_means_do_harm_are_dropped(tmp_path, trained_model, tokenizer):
    model, text = trained_model
    plain = exported(saved(model, tmp_path / "plain", tokenizer), tmp_path / "a", *SHORT)
    gated = load(tmp_path / "plain/m")
    attach(gated, gateskip=GateSkipConfig()).gates.means.fill_(0.1)
    folder, data = saved(gated, tmp_path, tokenizer), f"data.train={text}"
    chosen = exported(folder, tmp_path / "b", *SHORT, data)
    folded = exported(folder, tmp_path / "c", *SHORT, data, "export.gates=fold")
    assert (chosen.summary["export/folded"], folded.summary["export/folded"]) == (False, True)
    files = [(done.folder / "model.gguf").read_bytes() for done in (plain, chosen, folded)]
    assert files[0] == files[1] != files[2]


def test_a_pruned_model_is_healed_before_it_is_rounded(tmp_path, trained_model, tokenizer):
    model, text = trained_model
    gated = load(saved(model, tmp_path / "plain", tokenizer))
    attach(gated, gateskip=GateSkipConfig())
    keys = (*SHORT, f"data.train={text}", "eval.enabled=true", "export.gates=prune")
    keys += ("export.prune_layers=1", "export.heal_steps=40", "optim.lr=1e-3", "export.check=false")
    folder = saved(gated, tmp_path, tokenizer)
    rounded = exported(folder, tmp_path / "a", *keys, "export.dtype=q4_0")
    whole = exported(folder, tmp_path / "b", *keys)
    for done in (rounded, whole):
        assert done.summary["export/heal_loss"] == whole.summary["export/heal_loss"]
    weights = [(d.folder / "model-pruned/model.safetensors").read_bytes() for d in (rounded, whole)]
    assert weights[0] == weights[1]
    healed, cut = (whole.summary[f"export/perplexity{end}"] for end in ("", "_unrecovered"))
    assert rounded.summary["export/perplexity"] < (healed + cut) / 2 < cut


@pytest.mark.parametrize("gateskip", [GateSkipConfig(), None], ids=["gated", "plain"])
def test_what_is_learned_from_the_text_reaches_the_rounded_file(tmp_path, tokenizer, gateskip):
    attach(model := tiny.model(), gateskip=gateskip)
    (text := tmp_path / "text.txt").write_text(tiny.address(2))
    keys = (*SHORT, f"data.train={text}", "eval.enabled=true", "export.check=false")
    keys += ("export.recover_steps=40", "export.recover_rows=0", "optim.lr=1e-3")
    keys += ("export.recover_distill_weight=0.1", "export.dtype=[q4_0,f32]")
    summary = exported(saved(model, tmp_path, tokenizer), tmp_path / "run", *keys).summary
    rounded, whole = (file["perplexity"] for file in summary["export/files"])
    assert rounded < 0.7 * summary["export/perplexity_unrecovered"]
    assert rounded == pytest.approx(whole, rel=0.02) if gateskip else rounded < 0.7 * whole
    assert summary["export/recover_steps"] == 40 + 10


@pytest.mark.parametrize(("trained", "sequences"), [(0, 8), (2**17, 16)])
def test_the_curvature_is_measured_on_prompts_longer_than_it_takes(tokenizer, trained, sequences):
    job = SimpleNamespace(data=SimpleNamespace(seq_len=2048))
    context = SimpleNamespace(job=job, tokenizer=tokenizer, micro_batch_size=2)
    chat = np.array([~7] * 2000 + [8] * 48, np.int32)
    device = torch.device("cpu")
    batches = rounding.curvature_batches(context, tiny.model(), [chat] * 20, device, trained)
    assert sum(batch["counted_labels"] for batch in batches) == sequences * 1023


def test_general_text_is_cut_to_a_short_context(tmp_path, tokenizer):
    folder = saved(model := families.model("gpt-2"), tmp_path, tokenizer)
    keys = f"data.seq_len={2 * model.config.n_positions}", "export.dtype=q4_0"
    assert exported(folder, tmp_path / "run", *keys).summary["export/status"] == CHECKED


def test_a_recovery_that_does_harm_is_not_kept(tmp_path, trained_model, tokenizer):
    model, text = trained_model
    keys = (*SHORT, f"data.train={text}", "export.dtype=q4_0", "eval.enabled=true")
    harmful = "export.recover_steps=3", "export.recover_lr_factor=2000"
    done = exported(saved(model, tmp_path, tokenizer), tmp_path / "run", *keys, *harmful)
    assert done.summary["export/method"] != "recovered"
    assert done.summary["export/perplexity"] == done.summary["export/perplexity_unrecovered"]
    assert done.summary["export/general_perplexity"] > done.summary["export/perplexity"]
    unrounded = done.summary["export/perplexity_unrounded"]
    assert done.summary["export/perplexity"] == pytest.approx(unrounded, rel=0.1)
    assert done.summary["export/perplexity"] != unrounded
    assert "held-out tokens, which are too few to trust" in (done.folder / "run.log").read_text()


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory, tokenizer):
    (text := tmp_path_factory.mktemp("text") / "text.txt").write_text(tiny.address(2))
    return taught(tiny.model(), tokenizer), text


def taught(model, tokenizer):
    ids = torch.tensor(tokenizer(tiny.address(2)).input_ids[:2560]).view(-1, 16, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for batch in [*ids] * 6:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
