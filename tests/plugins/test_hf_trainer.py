import addresses
import peft
import plain_loop
import pytest
import torch
from transformers import Trainer, TrainerCallback

import megaplug
from megaplug.errors import ConfigError
from tests import tiny
from tests.app.commands import wandb_history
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


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_trainer_goes_on_as_it_would_have(model_path, tmp_path, lora):
    def run(**resuming):
        parts = adapted(*loaded(model_path)) if lora else loaded(model_path)
        trainer = trainer_of(*parts, arguments(tmp_path))
        trainer.add_callback(SavingAtTwo)
        trainer.train(**resuming)
        return logged_by(trainer)

    whole = run()
    assert run(resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == whole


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


def test_the_best_model_comes_back_with_its_own_gates_and_budget(model_path, tmp_path):
    def gates_after(steps, **more):
        model, rows = adapted(*loaded(model_path))
        settings = arguments(tmp_path / str(steps), max_steps=steps, **more)
        trainer_of(model, rows, settings, eval_dataset=rows[:4]).train()
        return model.gateskip

    each = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    worst = {"metric_for_best_model": "eval_loss", "greater_is_better": True}  # so, the first
    best, expected = gates_after(4, load_best_model_at_end=True, **each, **worst), gates_after(2)
    assert best.budget == expected.budget > 0.8
    torch.testing.assert_close(best.state_dict(), expected.state_dict())


def test_the_saved_model_keeps_its_budget_and_has_others(model_path, tmp_path):
    model, rows = loaded(model_path)
    settings = arguments(tmp_path, eval_strategy="steps", eval_steps=2, gradient_checkpointing=True)
    trainer = trainer_of(model, rows, settings, eval_dataset=rows[:4])
    trainer.train()
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) >= 2
    megaplug.save(model, tmp_path / "model")

    saved = megaplug.load(tmp_path / "model", budget=0.9)
    with torch.no_grad(), saved.gateskip.measuring() as tally:
        saved(torch.stack([row["input_ids"] for row in rows]))
    assert tally.kept() == pytest.approx(0.9, abs=0.02)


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
    wandb.teardown()
    kept = {s["train/global_step"]: s.get("gateskip/kept") for s in wandb_history(tmp_path)[:-1]}
    assert kept == {step["step"]: step["gateskip/kept"] for step in logged_by(trainer)}


def test_what_would_silently_go_wrong_is_refused(model_path, tmp_path):
    model, rows = addresses.load(str(model_path))
    early = torch.optim.AdamW(model.parameters())
    with pytest.raises(ConfigError, match="lacks the gates"):
        trainer_of(model, rows, arguments(tmp_path), optimizers=(early, None)).train()
    with pytest.raises(ConfigError, match="label_smoothing_factor"):
        trainer_of(*loaded(model_path), arguments(tmp_path, label_smoothing_factor=0.1)).train()


def test_the_budget_falls_within_the_run_unless_it_is_told_otherwise(model_path, tmp_path, caplog):
    def budgets(**gates):
        trainer = trainer_of(*loaded(model_path), arguments(tmp_path), gates)
        trainer.train()
        return [step["gateskip/budget"] for step in logged_by(trainer)]

    assert budgets(mask_in_training=True) == pytest.approx([0.9, 0.8, 0.8, 0.8, 0.8])
    assert "short of" not in caplog.text
    assert budgets(budget_warmup_steps=10)[-1] == pytest.approx(0.9)
    assert "short of gateskip.budget_end" in caplog.text
