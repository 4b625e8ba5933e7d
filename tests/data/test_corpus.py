import hashlib
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaplug import ranks
from megaplug.config import DataConfig
from megaplug.data.batches import micro_batches, shuffled_steps
from megaplug.data.corpus import build_corpus
from megaplug.errors import DataError
from tests import tiny


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def texts(rows, tokenizer):
    return [tokenizer.decode(row, skip_special_tokens=True) for row in rows]


@given(
    documents=st.lists(st.text(max_size=40).filter(str.strip), min_size=1),
    seq_len=st.integers(2, 30),
)
def test_every_token_but_a_documents_first_is_a_target_once(
    tmp_path_factory, tokenizer, documents, seq_len
):
    path = write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", documents)
    rows = build_corpus(DataConfig(path, held_out_share=0, seq_len=seq_len), tokenizer).train
    expected = [token for text in documents for token in [*tokenizer.encode(text), 0][1:]]
    assert [token for row in rows for token in row[1:]] == expected
    assert all(2 <= len(row) <= seq_len for row in rows)


def test_whole_documents_are_held_out_whatever_their_order(tmp_path, tokenizer):
    documents = [f"document {number}" for number in range(40)] * 2
    corpora = [
        build_corpus(DataConfig(write_jsonl(tmp_path / "a.jsonl", ordered)), tokenizer)
        for ordered in (documents, documents[::-1])
    ]
    train, held_out = texts(corpora[0].train, tokenizer), texts(corpora[0].held_out, tokenizer)
    assert sorted(train + held_out) == sorted(documents)
    assert len(held_out) == 4
    assert not set(train) & set(held_out)
    first = sorted(documents[:40], key=lambda text: hashlib.sha256(text.encode()).digest())[:2]
    assert set(held_out) == set(first)
    assert sorted(texts(corpora[1].held_out, tokenizer)) == sorted(held_out)


def test_of_one_long_document_the_end_is_held_out(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(tiny.address())
    corpus = build_corpus(DataConfig(str(tmp_path / "a.txt"), seq_len=32), tokenizer)
    assert tiny.address().rstrip("\n").endswith(texts(corpus.held_out, tokenizer)[-1])
    assert len(corpus.held_out) / len(corpus.train) == pytest.approx(0.05, abs=0.01)


def test_given_eval_text_leaves_all_of_train_and_overlap_warns(tmp_path, tokenizer, caplog):
    train = write_jsonl(tmp_path / "train.jsonl", ["one", "two"])
    held_out = write_jsonl(tmp_path / "eval.jsonl", ["two", "three"])
    corpus = build_corpus(DataConfig(train, held_out), tokenizer)
    assert texts([*corpus.train, *corpus.held_out], tokenizer) == ["one", "two", "two", "three"]
    assert "held-out tokens are in rows that the training text has too" in caplog.text


def test_a_share_of_zero_holds_nothing_out(tmp_path, tokenizer):
    config = DataConfig(write_jsonl(tmp_path / "a.jsonl", ["Hi"]), held_out_share=0)
    corpus = build_corpus(config, tokenizer)
    assert texts(corpus.train, tokenizer) == ["Hi"]
    with pytest.raises(DataError, match="No text is held out"):
        corpus.scorable()


def test_too_little_text_is_refused(tmp_path, tokenizer):
    with pytest.raises(DataError, match="too short"):
        build_corpus(DataConfig(write_jsonl(tmp_path / "a.jsonl", ["Hi"])), tokenizer)


def test_each_epoch_has_every_row_once_in_a_new_order():
    stream = itertools.chain.from_iterable(shuffled_steps(range(10), 4, seed=3))
    first, second = list(itertools.islice(stream, 10)), list(itertools.islice(stream, 10))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@given(rows=st.integers(1, 9), size=st.integers(1, 5), done=st.integers(0, 20))
def test_the_order_goes_on_from_any_step(rows, size, done):
    whole = list(itertools.islice(shuffled_steps(range(rows), size, 1), done + 5))
    resumed = shuffled_steps(range(rows), size, 1, rows_done=done * size)
    assert list(itertools.islice(resumed, 5)) == whole[done:]


@given(
    lengths=st.lists(st.integers(2, 90), min_size=1, max_size=9),
    world_size=st.integers(1, 4),
    size=st.integers(1, 4),
)
def test_ranks_get_every_row_once_in_equally_many_batches(lengths, world_size, size):
    rows = [np.full(length, index, np.int32) for index, length in enumerate(lengths)]
    seen, counts = [], set()
    for rank in range(world_size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ranks, "rank", lambda rank=rank: rank)
            patch.setattr(ranks, "world_size", lambda: world_size)
            batches = micro_batches(rows, size, torch.device("cpu"))
        counts.add(len(batches))
        for batch in batches:
            real = batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()
            assert torch.equal(batch["labels"], batch["input_ids"].masked_fill(~real, -100))
            seen += [row[row >= 0].tolist() for row in batch["labels"] if row[0] >= 0]
    assert seen == [row.tolist() for row in rows]  # the first is all token 0, which is padding's id
    assert len(counts) == 1
