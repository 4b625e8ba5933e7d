import json
from decimal import Decimal

import pytest

from benchmarks import gsm8k, lora, shapes
from benchmarks.timing import WrongResultError
from tests import tiny
from tests.benchmarks.test_benchmarks import TINY, on_cpu
from tests.data.templates import chatting
from tests.export.writing import write_gguf


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shapes.write_text(TINY, folder := tmp_path_factory.mktemp("lora"))
    shapes.write_model(TINY, "dense", folder)
    return folder


@on_cpu
@pytest.mark.parametrize("base", ["bf16", "nf4"])
def test_our_lora_gives_trls_losses_and_other_losses_are_refused(folder, base):
    trl, _, _, ours = lora.contenders(base).values()
    losses = lora.run(trl, TINY, folder, [])["losses"]
    assert lora.run(ours, TINY, folder, losses)["losses"] == pytest.approx(losses, rel=5e-3)
    with pytest.raises(WrongResultError):
        lora.run(trl, TINY, folder, [2 * loss for loss in losses])


@on_cpu
def test_the_whole_run_ends_in_a_gguf(folder):
    assert lora.run_whole(TINY, folder, 1).split()[0] == str(next(folder.glob("run-*/model.gguf")))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So 9-2 is 7.", "7"),
        ("It costs $1,250.50!", "1250.5"),
        ("#### -3", "-3"),
        ("9-2", "2"),
        ("1,2", "2"),
    ],
)
def test_the_answer_is_the_last_number(text, number):
    assert gsm8k.last_number(text) == Decimal(number)
    assert gsm8k.last_number("none") is None


def test_a_gguf_answers_with_its_own_weights(tmp_path, monkeypatch, capsys):
    model, tokenizer = tiny.model(), chatting(tiny.tokenizer())
    model.save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    for name in "same", "other":
        write_gguf(model, tokenizer, "tiny", "f32", tmp_path / f"{name}.gguf")
        model.lm_head.weight.data *= -1
    # A random model writes no sums, so its tokens' sum stands for its reply.
    replies = []
    monkeypatch.setattr(
        gsm8k, "texts_of", lambda ids, _: replies.append(f"{sum(ids[0])}") or replies[-1:]
    )

    def scores(answer, *models):
        chat = [
            {"role": "user", "content": "How many?"},
            {"role": "assistant", "content": f"So {answer}"},
        ]
        (tmp_path / "p.jsonl").write_text(json.dumps({"messages": chat}))
        gsm8k.main([*(str(tmp_path / name) for name in ("p.jsonl", *models)), "--new-tokens=6"])
        return [line.split("|")[2].strip() for line in capsys.readouterr().out.splitlines()[2:]]

    assert scores(-1, "m") == ["0.0%"]
    assert scores(replies[0], "m", "same.gguf", "other.gguf") == ["100.0%", "100.0%", "0.0%"]
