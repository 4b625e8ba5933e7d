"""The training command with a teacher, and no gates."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from megaplug import load
from megaplug.errors import ConfigError
from megaplug.jobs.prepare import prepare_training
from megaplug.jobs.resume import ResumeState, find_resume_state, require_same_inputs
from megaplug.reporting.run_folder import RunFolder
from tests import tiny
from tests.commands import compose, run

QUIET = (
    "eval.enabled=false",
    "export.enabled=false",
    "wandb.mode=disabled",
    "report.enabled=false",
)


def saved(model, tokenizer, path):
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def teacher_model():
    return tiny.model("qwen3_moe", hidden_size=96)


@pytest.fixture
def keys(model_path, tokenizer, tmp_path):
    (tmp_path / "one.txt").write_text("Fellow citizens of the Senate and the House")
    return (
        f"model.model_name_or_path={model_path}",
        f"distill.teacher={saved(teacher_model(), tokenizer, tmp_path / 'teacher')}",
        f"data.train={tmp_path / 'one.txt'}",
        *("distill.weight=1", "data.held_out_share=0", "data.seq_len=64", "gateskip.enabled=false"),
        *("train.steps=3", "train.batch_size=2", "optim.lr=3e-3", *QUIET),
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_loss_is_the_divergence_from_the_named_teacher(keys, ranks, tmp_path):
    overrides = *keys, f"parallel.nproc={ranks}", f"data.packing={ranks == 2}"
    (sequence,) = prepare_training(compose(*keys), RunFolder(tmp_path / "dry")).data.train
    ids = torch.tensor(sequence).long()[None]
    own, taught = (model(ids).logits[0, :-1] for model in (tiny.model(), teacher_model()))
    expected = F.kl_div(own.log_softmax(-1), taught.softmax(-1), reduction="batchmean").item()

    folder = tmp_path / "run"
    done = run("train", folder, "+experiment=gateskip", *overrides)

    losses = done.succeeded().series("train/loss")
    assert losses[0] == pytest.approx(expected, rel=1e-4)
    assert losses == pytest.approx(done.series("train/kl"))
    assert losses[-1] < losses[0]

    tiny.model().save_pretrained(tmp_path / "teacher")
    job = compose(*overrides, f"checkpoint.resume={folder}")
    resume = find_resume_state(later := RunFolder(tmp_path / "later"), job)
    with pytest.raises(ConfigError, match=r"distill\.teacher: the config or weights"):
        require_same_inputs(resume, prepare_training(job, later, resume).digests, job)


@pytest.mark.parametrize(("is_named", "share", "ranks"), [(True, 1, 2), (False, 0.9, 1)])
def test_the_recovery_can_keep_the_teacher_of_the_training(keys, is_named, share, ranks, tmp_path):
    keys += ("distill.weight=0.1", "optim.lr=3e-2", "export.enabled=true", "export.check=false")
    keys += (
        "export.recover_steps=1",
        "export.recover_rows=0",
        f"export.recover_distill_weight={share}",
    )
    keys += (f"parallel.nproc={ranks}", *["distill.teacher=null"] * (not is_named))
    (sequence,) = prepare_training(compose(*keys), RunFolder(tmp_path / "dry")).data.train
    done = run("train", tmp_path / "run", "+experiment=gateskip", *keys).succeeded()

    ids = torch.tensor(sequence).long()[None]
    models = load(done.folder / "model"), teacher_model() if is_named else tiny.model()
    own, taught = (model(ids).logits[0, :-1] for model in models)
    expected = F.kl_div(own.log_softmax(-1), taught.softmax(-1), reduction="batchmean").item()
    assert expected > 0.01
    expected += (1 - share) * (F.cross_entropy(own, ids[0, 1:]).item() - expected)
    assert done.summary["export/recover_loss"] == pytest.approx(expected, rel=1e-3)


def test_a_run_without_a_teacher_is_not_pulled_back_by_its_recovery(keys, tmp_path):
    keys += ("distill.weight=0", "export.enabled=true", "export.recover_steps=1")
    done = run("train", tmp_path / "run", "+experiment=gateskip", *keys, "export.check=false")
    assert "loses too little to need a recovery" in done.succeeded().output
    assert "teacher is the model itself, since it was not trained with one" in done.output


def test_a_recovery_that_would_undo_the_fine_tuning_is_refused(keys, tmp_path):
    keys += ("distill.teacher=null", "distill.weight=0.5", "export.enabled=true")
    job = compose(*keys, "export.recover_steps=9", "export.recover_distill_weight=1")
    with pytest.raises(ConfigError, match="would undo the fine-tuning"):
        prepare_training(job, RunFolder(tmp_path / "run"))


@pytest.mark.parametrize("teacher", ["training", "exported"])
def test_a_teacher_must_stay_the_same_for_as_long_as_it_is_used(keys, teacher):
    job = compose(*keys, "export.recover_steps=9", f"export.recover_teacher={teacher}")
    resume = ResumeState(data={"teacher": "old"}, trained=True)
    refusal = pytest.raises(ConfigError, match=r"distill\.teacher")
    with refusal if teacher == "training" else nullcontext():
        require_same_inputs(resume, {"teacher": "new"}, job)


def test_a_teacher_that_does_not_fit_is_refused_before_any_weights_load(keys, tokenizer, tmp_path):
    teachers = {
        "its tokenizer is not": saved(tiny.model(), tiny.tokenizer("gpt-2"), tmp_path / "words"),
        "teacher's context": saved(
            tiny.model(max_position_embeddings=32), tokenizer, tmp_path / "a"
        ),
        "cannot be opened": tmp_path / "missing",
    }
    for message, path in teachers.items():
        with pytest.raises(ConfigError, match=message):
            prepare_training(compose(*keys, f"distill.teacher={path}"), RunFolder(tmp_path / "run"))
