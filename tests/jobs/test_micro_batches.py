"""A step that does not fit is tried again in smaller micro-batches, unless the user chose them."""

import functools
import weakref

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from megaplug.jobs import train
from megaplug.training import loop
from tests import tiny
from tests.commands import Run, compose, run, start

QUIET = ("eval.enabled=false", "export.enabled=false", "wandb.mode=disabled")


@pytest.fixture(scope="module")
def job(model_path, text):
    keys = (f"model.model_name_or_path={model_path}", f"data.train={text}", "data.seq_len=32")
    keys += ("train.steps=4", "train.batch_size=8", "gateskip.enabled=false")
    return ("+experiment=gateskip", *keys, *QUIET, "train.micro_batch_size=null")


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    return run("train", tmp_path_factory.mktemp("whole") / "run", *job).succeeded()


def having_room_for(sequences, from_step=1):
    take_step = loop.train_step

    def limited(handle, optimizer, micro_batches, *rest):
        if handle.steps_done + 1 >= from_step and len(micro_batches[0]["labels"]) > sequences:
            raise torch.OutOfMemoryError("no room")
        return take_step(handle, optimizer, micro_batches, *rest)

    loop.train_step = limited


@pytest.mark.parametrize(("ranks", "from_step", "tried"), [(1, 1, "42"), (1, 3, "42"), (2, 2, "2")])
def test_the_run_goes_on_in_halves_with_the_same_losses(
    job, whole, tmp_path, ranks, from_step, tried
):
    limit = functools.partial(having_room_for, 3, from_step)
    done = start("train", tmp_path / "run", *job, f"parallel.nproc={ranks}", before=limit).wait()
    assert done.succeeded().series("train/loss") == pytest.approx(whole.series("train/loss"), 1e-4)
    assert "".join(part[0] for part in done.output.split("Trying micro-batches of ")[1:]) == tried
    assert ("Resuming after step 2" in done.output) == (from_step == 3)
    assert "Error" not in done.output
    assert "no room" not in (report := (done.folder / "report.html").read_text())
    assert "out of memory" not in report


@pytest.mark.parametrize("command", ["train", "export"])
def test_a_recovery_is_halved_too(job, tmp_path, command):
    keys = (*job, "export.enabled=true", "export.dtype=q4_0", "export.recover_steps=4")
    keys += ("train.steps=1", "export.check=false")
    limit = functools.partial(having_room_for, 4, 2)
    done = start(command, tmp_path / "run", *keys, before=limit).wait().succeeded()
    assert done.output.count("Trying micro-batches of") == 1
    assert "Resuming the recovery after step 1" in done.output
    assert (done.folder / "model.gguf").exists()


@pytest.mark.parametrize(
    ("key", "room", "last"),
    [
        ("train.micro_batch_size=4", 3, 4),
        ("model.loss_cfg.loss_type=raw", 3, 8),
        ("train.seed=0", 0, 1),
    ],
)
def test_it_stops_at_the_users_size_at_another_loss_or_at_one(job, tmp_path, key, room, last):
    keys = (*job, key)
    done = start("train", tmp_path / "run", *keys, before=functools.partial(having_room_for, room))
    assert (failed := done.wait()).status == 1
    assert f"out of memory. Lower train.micro_batch_size (now {last})" in failed.output


@pytest.mark.usefixtures("real_unfreezing")
@pytest.mark.parametrize("gates", ["true", "false"])
def test_a_failed_step_lets_go_of_its_activations(job, tmp_path, monkeypatch, gates):
    kept, alive, forward = [], [], LlamaMLP.forward

    def failing_in_the_second_step(mlp, x):
        if x.requires_grad and not x.is_meta:
            if len(x) == 8:
                kept.append(weakref.ref(x.untyped_storage()))
                if len(kept) == 6:  # in the third block
                    raise torch.OutOfMemoryError("no room")
            else:
                alive.extend(storage for storage in kept if storage())
        return forward(mlp, x)

    monkeypatch.setattr(LlamaMLP, "forward", failing_in_the_second_step)
    train.run(compose(*job[1:], f"gateskip.enabled={gates}", "parallel.nproc=1"), tmp_path)
    assert "Resuming after step 1" in (tmp_path / "run.log").read_text()
    assert not alive


@pytest.mark.gpu
@pytest.mark.usefixtures("real_unfreezing")
def test_a_gpu_that_really_fills_up_is_emptied_for_the_next_try(job, tokenizer, tmp_path):
    tiny.model(intermediate_size=8192).save_pretrained(tmp_path / "wide")
    tokenizer.save_pretrained(tmp_path / "wide")
    keys = (f"model.model_name_or_path={tmp_path / 'wide'}", "data.seq_len=128")
    config = compose(*job[1:], *keys, "train.batch_size=256")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**31
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        (tmp_path / "run").mkdir()
        train.run(config, tmp_path / "run")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    log = (tmp_path / "run/run.log").read_text()
    assert "Trying micro-batches of 128" in log
    assert "Trying micro-batches of 8." not in log
    assert len(Run(tmp_path / "run", 0, "").metrics) == 4
