import addresses
import peft
import plain_loop
import pytest
import torch
from transformers import Trainer, TrainerCallback

import megaplug
from megaplug.errors import CheckpointError, ConfigError, TrainingError
from tests import tiny
from tests.commands import wandb_history
from tests.plugins.loops import arguments, loaded, logged_by

SAMPLED = plain_loop.GATES | {"mask_gradient": "sampled", "noise_steps": 3}


def trainer_of(model, rows, settings, gates=SAMPLED, **more):
    callback = megaplug.TrainerCallback(model, gateskip=gates, chunk_loss={})
    return Trainer(model, settings, train_dataset=rows, callbacks=[callback], **more)


def adapted(model, rows):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")), rows


class SavingAtTwo(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == 2


@pytest.mark.parametrize("share", [0, 0.2])
@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_trainer_goes_on_as_it_would_have(model_path, tmp_path, lora, share):
    def run(**resuming):
        parts = adapted(*loaded(model_path)) if lora else loaded(model_path)
        trainer = trainer_of(*parts, arguments(tmp_path), SAMPLED | {"stand_in_share": share})
        trainer.add_callback(SavingAtTwo)
        trainer.train(**resuming)
        return logged_by(trainer)

    whole = run()
    assert run(resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == whole


@pytest.mark.parametrize(("lora", "kind"), [(False, "scalar"), (False, "random"), (True, "scalar")])
def test_a_checkpoint_and_a_saved_model_open_as_the_model_was_then(
    model_path, tmp_path, lora, kind
):
    model, rows = adapted(*loaded(model_path)) if lora else loaded(model_path)
    then = {}

    @torch.no_grad()
    def note(folder):
        then[folder] = model.gateskip.budget, model.eval()(tiny.tokens()).logits

    class Noting(SavingAtTwo):
        def on_save(self, *_, **__):
            note("checkpoint-2")

    trainer = trainer_of(model, rows, arguments(tmp_path), SAMPLED | {"kind": kind})
    trainer.add_callback(Noting)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    note("final")
    assert then["checkpoint-2"][0] > then["final"][0] == 0.8
    for folder, (budget, logits) in then.items():
        opened = megaplug.load(tmp_path / folder)
        assert opened.gateskip.budget == budget
        torch.testing.assert_close(opened(tiny.tokens()).logits, logits, atol=1e-4, rtol=0)
    assert megaplug.load(tmp_path / "final", budget=0.9).gateskip.budget == 0.9


def test_a_run_resumed_for_longer_keeps_its_budgets_schedule(model_path, tmp_path):
    def budgets(steps, **resuming):
        settings = arguments(tmp_path, max_steps=steps)
        trainer = trainer_of(*loaded(model_path), settings, {"mask_in_training": True})
        trainer.add_callback(SavingAtTwo)
        trainer.train(**resuming)
        return [step["gateskip/budget"] for step in logged_by(trainer)]

    short = budgets(5)
    longer = budgets(10, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert longer == pytest.approx(short + [0.8] * 5)


def test_the_best_model_is_the_best_at_budget_end_and_has_its_own_gates(model_path, tmp_path):
    def gates_after(steps, **more):
        model, rows = adapted(*loaded(model_path))
        settings = arguments(tmp_path / str(steps), max_steps=steps, **more)
        trainer = trainer_of(model, rows, settings, eval_dataset=rows[:4])
        trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
        trainer.train()
        return model.gateskip

    each = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    earliest = {"metric_for_best_model": "step", "greater_is_better": False}
    best, expected = gates_after(5, load_best_model_at_end=True, **each, **earliest), gates_after(3)
    assert best.budget == expected.budget == 0.8
    torch.testing.assert_close(best.state_dict(), expected.state_dict())


def test_the_saved_model_keeps_its_budget_and_has_others(model_path, tmp_path):
    model, rows = loaded(model_path)
    settings = arguments(tmp_path, eval_strategy="steps", eval_steps=2, gradient_checkpointing=True)
    trainer = trainer_of(model, rows, settings, eval_dataset=rows[:4])
    trainer.train()
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) >= 2
    megaplug.save(model, tmp_path / "model")

    saved = megaplug.load(tmp_path / "model", budget=0.9)
    with torch.no_grad(), saved.gateskip.measuring() as stats:
        saved(torch.stack([row["input_ids"] for row in rows]))
    assert stats.kept() == pytest.approx(0.9, abs=0.02)


def test_uneven_rows_give_the_mean_over_their_targets(tmp_path):
    batch = tiny.batch([30, 4, 17, 9, 2, 30, 11, 25])
    rows = [{key: value[at] for key, value in batch.items()} for at in range(8)]
    expected = tiny.model()(**batch).loss.item()
    trainer = trainer_of(tiny.model(), rows, arguments(tmp_path, max_steps=1), gates=None)
    trainer.train()
    (step,) = logged_by(trainer)
    assert (step["loss"], step["ce"]) == pytest.approx((expected, expected))


def test_gate_statistics_reach_the_trainers_wandb_run(model_path, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    trainer = trainer_of(*loaded(model_path), arguments(tmp_path, report_to="wandb"))
    trainer.train()
    wandb.finish()  # or it stays the current run, and a later login is refused
    wandb.teardown()
    kept = {s["train/global_step"]: s.get("gateskip/kept") for s in wandb_history(tmp_path)[:-1]}
    assert kept == {step["step"]: step["gateskip/kept"] for step in logged_by(trainer)}


def test_what_would_silently_go_wrong_is_refused(model_path, tmp_path):
    model, rows = addresses.load(str(model_path))
    early = torch.optim.AdamW(model.parameters())
    with pytest.raises(ConfigError, match="lacks the gates"):
        trainer_of(model, rows, arguments(tmp_path), optimizers=(early, None)).train()
    model, rows = loaded(model_path)
    plug = megaplug.TrainerCallback(model, distill={"weight": 0.5})
    with pytest.raises(TrainingError, match="Call the model with labels"):
        Trainer(
            model, arguments(tmp_path, label_smoothing_factor=0.1), None, rows, callbacks=[plug]
        ).train()
    with pytest.raises(ConfigError, match="another model"):
        Trainer(tiny.model(), arguments(tmp_path), None, rows, callbacks=[plug])


def test_a_loss_function_of_the_users_own_trains_the_gates_as_ours_does(model_path, tmp_path):
    def loss(output, labels, num_items_in_batch):
        logits, targets = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return (
            torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch
        )

    trainers = [
        trainer_of(*loaded(model_path), arguments(tmp_path), **more)
        for more in ({}, {"compute_loss_func": loss})
    ]
    for trainer in trainers:
        trainer.train()
    ours, theirs = (trainer.model.gateskip.state_dict() for trainer in trainers)
    torch.testing.assert_close(theirs, ours, atol=2e-3, rtol=0)


def test_a_checkpoint_without_the_gates_state_is_refused(model_path, tmp_path):
    model, rows = adapted(*loaded(model_path))
    settings = arguments(tmp_path, save_only_model=True)
    Trainer(model, settings, train_dataset=rows, callbacks=[SavingAtTwo]).train()
    with pytest.raises(CheckpointError, match="lacks the gates' state"):
        trainer_of(*adapted(*loaded(model_path)), settings).train(str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("lora", [False, True])
def test_evaluation_has_logits_if_it_reads_them_and_is_chunked_otherwise(
    model_path, tmp_path, lora
):
    model, rows = adapted(*loaded(model_path)) if lora else loaded(model_path)
    trainer, tokens = trainer_of(model, rows, arguments(tmp_path), eval_dataset=rows[:4]), []
    with torch.no_grad():
        expected = model.eval()(torch.stack([row["input_ids"] for row in rows[:4]])).logits
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
    loss = trainer.evaluate()["eval_loss"]
    assert tokens == [0]

    predicted = torch.from_numpy(trainer.predict(rows[:4]).predictions)
    torch.testing.assert_close(predicted, expected, atol=1e-4, rtol=0)
    trainer.preprocess_logits_for_metrics = lambda logits, _: logits.amax(-1)
    trainer.compute_metrics = lambda seen: {"top": seen.predictions.mean()}
    metrics = trainer.evaluate()
    assert metrics["eval_top"] == pytest.approx(expected.amax(-1).mean().item(), rel=1e-5)
    assert metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_the_budget_falls_within_the_run_unless_it_is_told_otherwise(model_path, tmp_path, caplog):
    def budgets(gates):
        trainer = trainer_of(*loaded(model_path), arguments(tmp_path), gates)
        trainer.train()
        return [step["gateskip/budget"] for step in logged_by(trainer)]

    for unset in ({"mask_in_training": True}, config := megaplug.GateSkipConfig()):
        assert budgets(unset) == pytest.approx([0.9, 0.8, 0.8, 0.8, 0.8])
    assert config.budget_warmup_steps == 1000
    assert "budget_end" not in caplog.text
    with pytest.raises(ConfigError, match=r"short of gateskip\.budget_end.* at most 5"):
        budgets({"budget_warmup_steps": 10})
