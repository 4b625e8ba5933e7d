import random

import torch

from benchmarks import long_context, retrieval, shapes
from megaplug.kernels.block_choice import Pattern
from tests import tiny
from tests.benchmarks.test_benchmarks import TINY, on_cpu


@on_cpu
def test_both_attentions_are_timed_on_the_same_rows(tmp_path):
    shapes.write_text(TINY, tmp_path / str(TINY.seq_len))
    shapes.write_model(TINY, "dense", tmp_path)
    dense = long_context.run("sdpa", TINY, False, tmp_path, [])
    assert long_context.run("native-sparse", TINY, True, tmp_path, dense["losses"])["tokens_per_s"]


def test_the_sparse_contenders_see_a_quarter_of_a_row():
    _, *patterns = retrieval.contenders(8192, 64).values()
    assert [Pattern(**one).dense_length for one in patterns] == [2048, 2048]


def test_a_key_lies_beyond_the_window_and_counts_only_if_all_of_it_is_right(tokenizer):
    source, draw = tokenizer.encode(tiny.address(2)), random.Random(0)
    rows = [retrieval.plant(tokenizer, source, 1, 512, 16, draw) for _ in range(20)]
    for row, count in rows:
        key = tokenizer.decode(row[-count:])
        assert f"is {key}. Remember" in tokenizer.decode(row[16 : -count - 128])

    def knowing(ids, logits_to_keep, use_cache):
        following = ids.roll(-1, 1)[:, -logits_to_keep:]
        following[::4, -3] += 1
        return type("Output", (), {"logits": torch.nn.functional.one_hot(following)})

    assert retrieval.found(knowing, rows) == 0.75


@on_cpu
def test_a_contender_is_trained_and_scored(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(retrieval, "training_texts", lambda _: map(tiny.address, range(6)))
    tiny.model(max_position_embeddings=1024).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    keys = ["--length=1024", "--block-size=16", "--steps=1", "--tests=2"]
    options = retrieval.parse([str(tmp_path), str(tmp_path / "m"), *keys])
    retrieval.write_rows(options)
    line = retrieval.measure("sparse", retrieval.contenders(1024, 16)["native-sparse"], options)
    sparse, _, dense, _ = line.split("|")[2:-1]
    assert sparse != dense
