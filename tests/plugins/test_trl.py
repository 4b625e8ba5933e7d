"""`TrainerCallback` in TRL's trainers, which make their own losses."""

import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers
import with_trainer

import megaplug
from megaplug.errors import ConfigError, ModelError, TrainingError
from tests import tiny
from tests.commands import EXAMPLES, rank_variables, script, start_script
from tests.plugins import loops, trainers
from tests.plugins.trainers import logged_by, trainer_of

CASES = [(kind, lora) for kind in trainers.EXAMPLES for lora in (False, True)]


@pytest.mark.parametrize(("kind", "lora"), CASES)
def test_the_gates_learn_to_skip_and_are_saved(model_path, tmp_path, kind, lora):
    trainer = trainers.run(kind, model_path, tmp_path, lora)
    steps, model = logged_by(trainer), trainer.model.eval()
    assert steps[0]["gateskip/kept"] == 1
    assert steps[-1]["gateskip/kept"] == pytest.approx(0.8, abs=0.1)
    assert steps[-1]["gateskip/sparsity_loss"] < steps[0]["gateskip/sparsity_loss"]
    assert steps[-1]["tokens"] > 100
    trainer.save_model(tmp_path / "by_trainer")
    for folder in "model", "by_trainer":
        saved = megaplug.load(tmp_path / folder)
        assert saved.gateskip.budget == 0.8
        with torch.no_grad():
            logits = [one(tiny.tokens()).logits for one in (saved, model)]
        torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("packing", [False, True])
def test_sft_trains_as_the_trainer_does_on_our_own_loss(model_path, tmp_path, packing):
    gates = {"gateskip": {"mask_in_training": True, "sparsity_lambda": 0.5}}
    changes = {"packing": packing, "max_steps": 3, "gradient_accumulation_steps": 1}
    theirs, ours = (trainer_of("sft", model_path, tmp_path, gates, **changes) for _ in range(2))
    ours.compute_loss = lambda model, inputs, num_items_in_batch: (
        model(**inputs, num_items_in_batch=num_items_in_batch, use_cache=False).loss
    )
    for trainer in theirs, ours:
        trainer.train()
    for key in "gateskip/kept", "gateskip/threshold", "grad_norm":
        expected = [step[key] for step in logged_by(ours)]
        assert [step[key] for step in logged_by(theirs)] == pytest.approx(expected, rel=1e-3)


def test_an_adapter_on_a_quantized_model_is_merged_into_its_files(model_path, tmp_path):
    def quantized(_):
        settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        loading = {"quantization_config": settings, "device_map": "cpu", "dtype": torch.float32}
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **loading)

    tiny.model(intermediate_size=192).save_pretrained(tmp_path / "base")
    gates = {"gateskip": {"mask_in_training": True}}
    trainer = trainer_of(
        "sft", model_path, tmp_path, gates, True, wrap=quantized, learning_rate=0.03
    )
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    megaplug.save(trainer.model, tmp_path / "model", tokenizer=trainer.processing_class)
    saved, expected = (megaplug.load(tmp_path / name) for name in ("model", "adapter"))
    torch.testing.assert_close(saved.state_dict(), expected.state_dict())
    assert saved.gateskip.thresholds == expected.gateskip.thresholds
    start = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert not torch.equal(*(m.model.layers[0].self_attn.q_proj.weight for m in (saved, start)))
    assert torch.equal(*(m.model.layers[0].mlp.up_proj.weight for m in (saved, start)))
    assert (tmp_path / "model/model.safetensors").exists()


def pretrained_adapter(model):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, settings)


@pytest.mark.parametrize(
    "way",
    [{}, {"lora": True}, {"wrap": pretrained_adapter}, {"precompute_ref_log_probs": True}],
    ids=["a second model", "adapters off", "a copy of the adapter", "precomputed"],
)
def test_dpos_reference_has_no_gates(model_path, tmp_path, way):
    def references(techniques):
        trainer = trainer_of("dpo", model_path, tmp_path, techniques, **way)
        trainer.train()
        steps = logged_by(trainer)
        return [step["logps/chosen"] - step["rewards/chosen"] / trainer.beta for step in steps]

    gates = {"gateskip": {"mask_in_training": True, "bias_init": 0.0}}
    assert references(gates) == pytest.approx(references({}), abs=1e-3)


@pytest.mark.parametrize(("kind", "lora"), CASES)
def test_a_resumed_trainer_goes_on_as_it_would_have(model_path, tmp_path, kind, lora):
    whole = trainers.resumable(kind, model_path, tmp_path, lora, 0.2, False)
    assert trainers.resumable(kind, model_path, tmp_path, lora, 0.2, True) == whole


@pytest.mark.parametrize(("kind", "lora"), CASES)
def test_a_callback_that_is_added_to_the_trainer_trains_alike(model_path, tmp_path, kind, lora):
    def run(late):
        gates = {"gateskip": {"mask_in_training": True, "kind": "branch"}}  # which draw no weights
        (trainer := trainer_of(kind, model_path, tmp_path, gates, lora, late)).train()
        return [step["gateskip/sparsity_loss"] for step in logged_by(trainer)]

    assert run(late=True) == pytest.approx(run(late=False), rel=1e-3)


def test_what_cannot_work_is_refused_before_any_weight_changes(model_path, tmp_path):
    with pytest.raises(ConfigError, match="sync_ref_model"):
        trainer_of("dpo", model_path, tmp_path, {"gateskip": {}}, sync_ref_model=True).train()
    trainer = trainer_of("sft", model_path, tmp_path, {"distill": {"weight": 0.5}})
    with pytest.raises(TrainingError, match="With TRL"):
        trainer.train()
    assert torch.equal(trainer.model.lm_head.weight, tiny.model().lm_head.weight)
    with pytest.raises(ModelError, match="attached already"):
        megaplug.attach(trainer.model)


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_two_ranks_train_as_one_does_and_resume(model_path, tmp_path, way):
    """Each micro-batch's penalty has the same weight, so another split moves a few masks. FSDP
    runs in bf16, in which DPO's sums of log-probabilities are coarse."""
    arguments = trainers.__file__, model_path, tmp_path, way
    ranks = [
        start_script(*arguments, cwd=tmp_path, variables=one | {"ACCELERATE_USE_CPU": "1"})
        for one in rank_variables(nodes=1, ranks_per_node=2)
    ]
    for done in [rank.wait() for rank in ranks]:
        done.succeeded()
    alone = {
        f"{kind}-{lora}": trainers.run(kind, model_path, tmp_path / f"one-{kind}-{lora}", lora)
        for kind, lora in CASES
    }
    alone["Trainer"] = with_trainer.train(
        *loops.loaded(model_path), loops.arguments(tmp_path / "one")
    )
    for name, steps in json.loads((tmp_path / "results.json").read_text()).items():
        for key, tolerance in (
            ("loss", 0.1 if way == "fsdp" else 0.05),
            ("gateskip/kept", 0.1),
            ("gateskip/sparsity_loss", 1e-3),
        ):
            expected = [step[key] for step in logged_by(alone[name])]
            assert [step[key] for step in steps] == pytest.approx(expected, rel=tolerance), (
                name,
                key,
            )
        saved = megaplug.load(tmp_path / name / "model").gateskip
        moves = [gates.bias - 3 for gates in (saved, alone[name].model.gateskip)]
        assert torch.cosine_similarity(*moves, dim=0) > 0.9, name


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "lora"), CASES)
def test_on_a_gpu_the_trainers_fsdp_trains_the_gates_in_bf16(model_path, tmp_path, kind, lora):
    code = "from tests.plugins import trainers as t; import json, sys; "
    code += f"trainer = t.run({kind!r}, sys.argv[1], '.', {lora}, use_cpu=False, **t.FSDP); "
    code += "json.dump(t.logged_by(trainer), open('steps.json', 'w'))"
    (file := tmp_path / "run.py").write_text(code)
    (variables,) = rank_variables(nodes=1, ranks_per_node=1)
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}  # a forked script would see no GPU
    environment = os.environ | variables | paths
    subprocess.run([sys.executable, file, model_path], cwd=tmp_path, env=environment, check=True)
    steps = json.loads((tmp_path / "steps.json").read_text())
    assert steps[-1]["gateskip/kept"] == pytest.approx(0.8, abs=0.1)
    assert megaplug.load(tmp_path / "model").gateskip.budget == 0.8


@pytest.mark.parametrize("name", ["with_sft", "with_dpo"])
def test_an_example_runs_as_a_script(model_path, tmp_path, name):
    script(EXAMPLES / f"{name}.py", model_path, cwd=tmp_path).succeeded()
    assert megaplug.load(tmp_path / "outputs" / name / "model").gateskip.budget == 0.8


@pytest.mark.gpu
def test_on_a_gpu_the_gates_penalty_survives_a_gradient_scaler(model_path, tmp_path):
    gates = {"gateskip": {"sparsity_lambda": 30, "budget_warmup_steps": 0}}
    trainer = trainers.trainer_of("sft", model_path, tmp_path, gates, use_cpu=False, fp16=True)
    before = trainer.model.gateskip.bias.detach().cpu().clone()
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() > 1000
    assert (trainer.model.gateskip.bias.cpu() < before).all()
