import itertools
import pickle
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaplug.config import DataConfig
from megaplug.data.corpus import History, build_corpus, held_out_sequences
from megaplug.data.mixing import mixed_steps
from megaplug.data.overlap import overlap_share
from megaplug.data.sequences import Scored
from megaplug.errors import ConfigError, DataError
from tests import tiny
from tests.data.test_corpus import texts, write_jsonl

MIXTURES = st.lists(st.tuples(st.integers(1, 9), st.floats(0.1, 10)), min_size=2, max_size=4)


def drawn(mixture, count, batch_size=1, done=0):
    sources = [[(at, place) for place in range(size)] for at, (size, _) in enumerate(mixture)]
    steps = mixed_steps(sources, [weight for _, weight in mixture], batch_size, 0, done)
    return list(itertools.islice(itertools.chain.from_iterable(steps), count))


@given(MIXTURES, st.integers(1, 200))
def test_each_source_has_its_share_at_any_time_and_repeats_nothing_early(mixture, count):
    sequences, total = drawn(mixture, count), sum(weight for _, weight in mixture)
    for at, (size, weight) in enumerate(mixture):
        uses = Counter(place for source, place in sequences if source == at)
        assert abs(uses.total() - count * weight / total) <= len(mixture) / 2
        assert (
            max(uses[place] for place in range(size)) - min(uses[place] for place in range(size))
            <= 1
        )


@given(MIXTURES, st.integers(0, 60), st.integers(1, 7))
def test_the_order_goes_on_from_any_place_at_any_batch_size(mixture, done, batch_size):
    assert drawn(mixture, 30, batch_size, done) == drawn(mixture, done + 30)[done:]


@pytest.fixture
def files(tmp_path):
    return [
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{name} {number}" for number in range(count)])
        for name, count in (("a", 40), ("b", 100))
    ]


def test_a_mixture_is_its_sources_each_split_as_it_is_alone(files, tokenizer):
    mixed = pickle.loads(pickle.dumps(build_corpus(DataConfig(files), tokenizer)))
    alone = [build_corpus(DataConfig(file), tokenizer) for file in files]
    for part in "train", "held_out":
        expected = [texts(getattr(one, part), tokenizer) for one in alone]
        sources = getattr(mixed, part).by_source()
        assert list(sources) == ["a.jsonl", "b.jsonl"]
        assert [texts(one, tokenizer) for one in sources.values()] == expected
        assert texts(getattr(mixed, part), tokenizer) == [*expected[0], *expected[1]]
    assert [len(part) for part in Scored(mixed.held_out, 4).by_source.values()] == [2, 2]


def test_a_later_run_scores_nothing_that_any_source_has_trained(files, tokenizer):
    history = History().after(mixed := build_corpus(DataConfig(files), tokenizer))
    for earlier in history, History(history.splits):  # the second has left its run folder
        unseen = held_out_sequences(DataConfig(eval=files[::-1]), tokenizer, earlier=earlier)
        assert sorted(texts(unseen, tokenizer)) == sorted(texts(mixed.held_out, tokenizer))


def test_what_one_source_holds_out_and_another_trains_on_is_not_scored(tmp_path, tokenizer):
    few, many = ([f"note {number}" for number in range(count)] for count in (20, 400))
    files = [write_jsonl(tmp_path / f"{len(some)}.jsonl", some) for some in (few, many)]
    corpus = build_corpus(DataConfig(files, held_out_share=0.3), tokenizer)
    alone = [build_corpus(DataConfig(file, held_out_share=0.3), tokenizer) for file in files]
    assert len(corpus.held_out) < sum(len(one.held_out) for one in alone)
    assert not set(texts(corpus.held_out, tokenizer)) & set(texts(corpus.train, tokenizer))


def test_overlap_is_found_in_a_later_source(files, tmp_path, tokenizer):
    passage = tiny.address(2)[:2000]
    inside = write_jsonl(tmp_path / "c.jsonl", [f"Before it. {passage} And after."])
    scored = write_jsonl(tmp_path / "scored.jsonl", [passage])
    corpus = build_corpus(DataConfig([*files, inside], scored, seq_len=2000), tokenizer)
    assert overlap_share(list(corpus.held_out), corpus.train) > 0.9


def test_a_source_of_one_record_is_trained_on_whole(files, tmp_path, tokenizer):
    one = write_jsonl(tmp_path / "one.jsonl", ["I am a shop."])
    corpus = build_corpus(DataConfig([files[0], one]), tokenizer)
    assert [len(part) for part in corpus.train.by_source().values()] == [38, 1]
    assert list(Scored(corpus.held_out).by_source) == ["a.jsonl"]


def test_sources_of_one_name_are_told_apart(tmp_path, tokenizer):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    files = [write_jsonl(tmp_path / one / "train.jsonl", [one * 9] * 2) for one in "ab"]
    train = build_corpus(DataConfig(files, held_out_share=0), tokenizer).train
    assert list(train.by_source()) == ["1-train.jsonl", "2-train.jsonl"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train": ["a", "b"], "weights": [1]}, "a number for each of the 2"),
        ({"train": ["a", "b"], "weights": [1, 0]}, "each item a number, above 0"),
        ({"train": ["a", "./a"]}, "a source twice"),
        ({"train": []}, "train cannot be"),
        ({"train": ["a", None]}, "train cannot be"),
    ],
)
def test_a_wrong_mixture_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        DataConfig(**keys)


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.csv"])
def test_preferences_are_sent_to_trl_unless_a_field_is_named(tmp_path, tokenizer, name):
    (file := tmp_path / name).write_text(
        "prompt,Chosen,rejected\nWho?,We.,They.\n"
        if name.endswith("csv")
        else '{"prompt": "Who?", "chosen": "We.", "rejected": "They.", "text": "No."}\n'
    )
    with pytest.raises(DataError, match=r"examples/with_dpo\.py"):
        build_corpus(DataConfig(str(file)), tokenizer)
    corpus = build_corpus(
        DataConfig(str(file), held_out_share=0, completion_field="chosen"), tokenizer
    )
    assert corpus.train.targets > 0
