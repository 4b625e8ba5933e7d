import pytest
import torch

from megaplug import GateSkipConfig, LossArguments, attach, load, save
from megaplug.attachment.attach import attach_techniques
from megaplug.attachment.model_folder import Constants
from megaplug.config import OptimConfig
from megaplug.errors import ExportError
from megaplug.export import branch_scales
from megaplug.export.branch_scales import BranchScales
from megaplug.export.pruning import least_used, remove_layers
from megaplug.models.structure import find_branches
from megaplug.training.loop import train
from tests import k2, tiny
from tests.export.folding import fold_gates

WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
MODELS = {
    "llama": lambda: tiny.model(),
    "gpt2": lambda: tiny.model("gpt2"),
    "gpt_neox": lambda: tiny.model("gpt_neox"),
    "windows by turns": lambda: tiny.model("gemma2", num_hidden_layers=4, **WINDOWS),
    "a dense layer among experts": lambda: tiny.model("qwen3_moe", mlp_only_layers=[1]),
    "leading dense layers": lambda: tiny.model("deepseek_v3", first_k_dense_replace=2),
    "mova": k2.model,
}


def scaled(model, factors):
    def scale(factor):
        return lambda *a: (a[2][0] * factor, *a[2][1:]) if type(a[2]) is tuple else a[2] * factor

    for branch, factor in zip(find_branches(model), factors, strict=False):
        branch.last.register_forward_hook(scale(factor))
    return model


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_a_pruned_model_is_the_one_with_those_layers_at_zero_and_saves_as_such(build, tmp_path):
    model, ids = build(), tiny.tokens()
    remove_layers(model, [0])
    save(model, tmp_path / "model")
    expected = scaled(build(), [0, 0])(ids).logits
    for one in (model, load(tmp_path / "model")):
        torch.testing.assert_close(one(ids, use_cache=True).logits, expected, atol=1e-4, rtol=1e-4)


def test_layers_that_depend_on_their_numbers_are_refused():
    with pytest.raises(ExportError, match="decoder_sparse_step"):
        remove_layers(tiny.model("qwen3_moe", decoder_sparse_step=2), [0])


def test_the_least_used_layers_are_told_by_flops():
    names = [branch.name for branch in find_branches(tiny.model())]
    means = dict(
        zip(names, [0.1, 0.9, 1, 1, 0.9, 0.3], strict=True)
    )  # an MLP costs 2.25 attentions
    assert [least_used(tiny.model(), means, count) for count in (1, 2)] == [[2], [0, 2]]


def fit_constants(model, start, batch, steps):
    scales = BranchScales(model.requires_grad_(False), start)
    handle = attach_techniques(model, [scales], LossArguments("default"), None)
    optim = OptimConfig(beta1=0.8, max_grad_norm=None, schedule="linear", final_lr_share=1 / steps)
    train(handle, iter([[batch]] * steps), steps, optim)
    del model.branch_scales
    return scales.constants()


def test_settling_finds_the_factors_that_wrote_the_text_and_changes_no_weight(monkeypatch):
    monkeypatch.setattr(branch_scales, "INPUT_LR", 0)  # or they would take a share

    def sharp():
        model = tiny.model()
        model.model.norm.weight.data *= 4
        return model

    factors = [0.5, 1, 1, 0.3, 1, 1]
    ids = scaled(sharp(), factors).generate(
        tiny.tokens(64, 1), do_sample=True, top_k=0, min_new_tokens=24, max_new_tokens=24
    )
    model = sharp()
    start = {branch.name: 0.8 for branch in find_branches(model)}
    found = fit_constants(model, start, {"input_ids": ids, "labels": ids}, 60)
    assert list(found.outputs.values()) == pytest.approx(factors, abs=0.12)
    torch.testing.assert_close(model.state_dict(), sharp().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen3_moe"])
def test_settled_inputs_fold_exactly_and_lower_the_loss(kind):
    def folded(constants):
        model = tiny.model(kind)
        attach(model, gateskip=GateSkipConfig(), loss=LossArguments("default"))
        fold_gates(model, constants)
        return model(**batch)

    batch, model = {"input_ids": (ids := tiny.tokens(4, 16)), "labels": ids}, tiny.model(kind)
    branches = find_branches(model)
    start = {branch.name: 0.8 for branch in branches}
    found = fit_constants(tiny.model(kind), start, batch, 10)
    for branch in branches:
        factors = found.inputs[branch.name]
        branch.norm.register_forward_hook(lambda *a, factors=factors: a[2] * factors)
    expected = scaled(model, found.outputs.values())(**batch)
    torch.testing.assert_close(folded(found).logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert expected.loss < folded(Constants(found.outputs)).loss - 0.01
