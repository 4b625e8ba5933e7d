import hashlib
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaplug.base import distributed
from megaplug.config import DataConfig
from megaplug.data import splits
from megaplug.data.batches import micro_batches, shuffled_steps
from megaplug.data.corpus import History, build_corpus, held_out_sequences, require_scorable
from megaplug.errors import DataError
from tests import tiny
from tests.data.templates import chatting


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def texts(sequences, tokenizer):
    return [tokenizer.decode(sequence, skip_special_tokens=True) for sequence in sequences]


@given(
    documents=st.lists(st.text(max_size=40).filter(str.strip), min_size=1),
    seq_len=st.integers(2, 30),
)
def test_every_token_but_a_documents_first_is_a_target_once(
    tmp_path_factory, tokenizer, documents, seq_len
):
    path = write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", documents)
    sequences = build_corpus(DataConfig(path, held_out_share=0, seq_len=seq_len), tokenizer).train
    expected = [token for text in documents for token in [*tokenizer.encode(text), 0][1:]]
    assert [token for sequence in sequences for token in sequence[1:]] == expected
    assert all(2 <= len(sequence) <= seq_len for sequence in sequences)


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


def test_eval_files_inside_the_training_folder_are_not_trained_on(tmp_path, tokenizer):
    write_jsonl(tmp_path / "train.jsonl", ["one", "two"])
    write_jsonl(tmp_path / "valid.jsonl", ["three"])
    for train in (tmp_path, tmp_path / "*.jsonl"):
        corpus = build_corpus(DataConfig(str(train), f"{tmp_path}/./valid.jsonl"), tokenizer)
        assert texts(corpus.train, tokenizer) == ["one", "two"]
        assert texts(corpus.held_out, tokenizer) == ["three"]
    with pytest.raises(DataError, match="none is left to train on"):
        build_corpus(DataConfig(str(tmp_path), str(tmp_path)), tokenizer)


@pytest.mark.parametrize("documents", [1, 100], ids=["the end is held out", "documents are"])
def test_what_a_model_was_trained_on_is_not_scored_later(tmp_path, tokenizer, documents):
    size = len(text := tiny.address()) // documents
    path = write_jsonl(tmp_path / "a.jsonl", [text[n * size :][:size] for n in range(documents)])
    run = build_corpus(DataConfig(path, seq_len=64), tokenizer)
    earlier = History(splits.read_splits(splits.encode_splits(run.splits), "the record"))
    for keys in ({"held_out_share": 0.5}, {"eval": path}):
        sequences = held_out_sequences(
            DataConfig(path, seq_len=64, **keys), tokenizer, earlier=earlier
        )
        assert sequences.digest() == run.held_out.digest()
    shorter = held_out_sequences(DataConfig(path, path, seq_len=20), tokenizer, earlier=earlier)
    assert shorter.table["start"].min() >= run.held_out.table["start"].min()
    assert not set(shorter.table["document"]) - set(run.held_out.table["document"])

    other = DataConfig(eval=write_jsonl(tmp_path / "b.jsonl", ["new", "text"]))
    assert len(held_out_sequences(other, tokenizer, earlier=earlier)) == 2
    everything = build_corpus(DataConfig(path, held_out_share=0), tokenizer).splits
    with pytest.raises(DataError, match="sure not to have seen"):
        held_out_sequences(DataConfig(path), tokenizer, earlier=History(everything))


@pytest.mark.parametrize(
    "change",
    [lambda old: [*old, "one more"], lambda old: old[40:120], lambda old: old[::-1] + old[:9]],
    ids=["added to", "cut", "shuffled"],
)
def test_a_text_that_was_trained_on_is_known_after_a_change(tmp_path, tokenizer, change):
    documents = [f"document {number}" for number in range(200)]
    run = build_corpus(DataConfig(write_jsonl(tmp_path / "a.jsonl", documents)), tokenizer)
    later = DataConfig(write_jsonl(tmp_path / "b.jsonl", change(documents)), held_out_share=0.5)
    scored = texts(held_out_sequences(later, tokenizer, earlier=History(run.splits)), tokenizer)
    assert set(scored).isdisjoint(texts(run.train, tokenizer))


def test_with_its_documents_known_only_those_are_left_out(tmp_path, tokenizer):
    documents = [f"document {number}" for number in range(30)]
    old = DataConfig(write_jsonl(tmp_path / "a.jsonl", documents[:20]), held_out_share=0)
    grown = DataConfig(eval=write_jsonl(tmp_path / "b.jsonl", documents))
    earlier = History().after(build_corpus(old, tokenizer))
    assert texts(held_out_sequences(grown, tokenizer, earlier=earlier), tokenizer) == documents[20:]


def test_the_same_records_read_in_another_way_are_not_scored(tmp_path, tokenizer):
    records = [{"prompt": f"{n}?", "completion": "Yes", "body": f"{n}? Yes"} for n in range(100)]
    (path := tmp_path / "a.json").write_text(json.dumps(records))
    tokenizer = chatting(tokenizer)
    run = build_corpus(DataConfig(path, chat=True), tokenizer)
    as_pairs = held_out_sequences(DataConfig(path), tokenizer, earlier=History().after(run))
    assert set(as_pairs.table["document"]) == set(run.held_out.table["document"])
    with pytest.raises(DataError, match="sure not to have seen"):
        held_out_sequences(
            DataConfig(path, text_field="body"), tokenizer, earlier=History().after(run)
        )


def test_replies_that_do_not_fit_have_no_say_in_what_is_held_out(tmp_path, tokenizer):
    records = [{"prompt": f"{n}:", "completion": "1" * (50 if n < 9 else 1)} for n in range(100)]
    (path := tmp_path / "a.json").write_text(json.dumps(records))
    short, long = (build_corpus(DataConfig(path, seq_len=n), tokenizer) for n in (20, 99))
    assert len(short.train) < len(long.train)
    assert short.splits == long.splits


def test_a_share_of_zero_holds_nothing_out(tmp_path, tokenizer):
    config = DataConfig(write_jsonl(tmp_path / "a.jsonl", ["Hi"]), held_out_share=0)
    corpus = build_corpus(config, tokenizer)
    assert texts(corpus.train, tokenizer) == ["Hi"]
    with pytest.raises(DataError, match="No text is held out"):
        require_scorable(corpus.held_out, config)


def test_too_little_text_is_refused(tmp_path, tokenizer):
    with pytest.raises(DataError, match="too short"):
        build_corpus(DataConfig(write_jsonl(tmp_path / "a.jsonl", ["Hi"])), tokenizer)


def test_each_epoch_has_every_row_once_in_a_new_order():
    stream = itertools.chain.from_iterable(shuffled_steps(range(10), 4, seed=3))
    first, second = list(itertools.islice(stream, 10)), list(itertools.islice(stream, 10))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@given(sequences=st.integers(1, 9), size=st.integers(1, 5), done=st.integers(0, 20))
def test_the_order_goes_on_from_any_step(sequences, size, done):
    whole = list(itertools.islice(shuffled_steps(range(sequences), size, 1), done + 5))
    resumed = shuffled_steps(range(sequences), size, 1, sequences_done=done * size)
    assert list(itertools.islice(resumed, 5)) == whole[done:]


@given(
    lengths=st.lists(st.integers(2, 90), min_size=1, max_size=9),
    world_size=st.integers(1, 4),
    size=st.integers(1, 4),
)
def test_ranks_get_every_row_once_in_equally_many_batches(lengths, world_size, size):
    sequences = [np.full(length, index, np.int32) for index, length in enumerate(lengths)]
    seen, counts = [], set()
    for rank in range(world_size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "rank", lambda rank=rank: rank)
            patch.setattr(distributed, "world_size", lambda: world_size)
            batches = micro_batches(sequences, size, torch.device("cpu"))
        counts.add(len(batches))
        for batch in batches:
            real = batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()
            assert torch.equal(batch["labels"], batch["input_ids"].masked_fill(~real, -100))
            seen += [row[row >= 0].tolist() for row in batch["labels"] if row[0] >= 0]
    # The first is all token 0, which is padding's id.
    assert seen == [sequence.tolist() for sequence in sequences]
    assert len(counts) == 1
