import copy
import json
import pickle

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast

from megaplug.config import DataConfig
from megaplug.data import corpus, tokenising
from megaplug.data.batches import micro_batches
from megaplug.data.corpus import build_corpus
from megaplug.data.documents import Text
from megaplug.errors import DataError
from megaplug.losses.normalisation import targets_of
from tests import tiny

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Yes or no?"},
    {"role": "Assistant", "content": "no"},
    {"role": "user", "content": "no"},
    {"role": "assistant", "content": "<think>Hm.</think>Yes"},
]
EACH = "{% for m in messages %}TURN{% endfor %}"
CHAT_ML = EACH.replace("TURN", "<s>{{ m.role }}\n{{ m.content }}</s>\n")
# By name: a template, and what is learned from TURNS.
TEMPLATES = {
    "ChatML": (CHAT_ML, "no</s><think>Hm.</think>Yes</s>"),
    "that rewrites the last turn": (
        CHAT_ML.replace(
            "{{ m.content }}",
            "{% if loop.last %}"
            "[{{ m.content.split('</think>')[0][7:] if '</think>' in m.content }}]"
            "{% endif %}{{ m.content.split('</think>')[-1] }}",
        ),
        "no</s>Hm.]Yes</s>",
    ),
    "without special tokens": (
        EACH.replace("TURN", "{{ m.role }}:\n{{ m.content }}\n\n"),
        f"no<think>Hm.</think>Yes{tiny.END}",
    ),
}


def rows_of(tmp_path, tokenizer, records, **keys):
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return build_corpus(DataConfig(str(path), held_out_share=0, **keys), tokenizer).train


def read_and_learned(rows, tokenizer):
    (batch,) = micro_batches(rows, len(rows), torch.device("cpu"))
    targets = targets_of(batch)
    assert batch["counted_labels"] == (targets >= 0).sum() == rows.targets
    read = batch["input_ids"][batch["attention_mask"].bool()]
    return tokenizer.decode(read), tokenizer.decode(targets[targets >= 0])


def chatting(tokenizer, template=CHAT_ML):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<s>", "</s>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def like_llama_2():
    """It splits nothing before merging, and puts a space before every text."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
    )
    words = tiny.address().split(" ")
    backend.train_from_iterator(words, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tiny.END)


@pytest.mark.parametrize("kind", ["smollm", "llama-bpe", "k2-horizon", "llama-2"])
@pytest.mark.parametrize("space", [" ", "\n\n", "。"])
def test_a_long_text_is_cut_where_that_changes_no_token(monkeypatch, kind, space):
    monkeypatch.setattr(tokenising, "PIECE_CHARS", 400)
    monkeypatch.setattr(tokenising, "BATCH_CHARS", 1000)
    tokenizer = like_llama_2() if kind == "llama-2" else tiny.tokenizer(kind)
    text = tiny.address().replace(" ", space)
    runs = list(tokenising.tokenised([Text([text[:999], text[999:]])], tokenizer))
    assert len(runs) > 9
    ids = [token for run, _ in runs for token in run]
    assert ids == [*tokenizer.encode(text), tokenizer.eos_token_id]


@pytest.mark.parametrize("splitting", ["smollm", "llama-bpe"])
def test_only_the_completion_is_learned(tmp_path, splitting):
    tokenizer = tiny.tokenizer(splitting)
    record = {"text": "unused", "Question": "Of the ", "answer": "people"}
    rows = rows_of(
        tmp_path, tokenizer, [record], prompt_field="question", completion_field="answer"
    )
    read, learned = read_and_learned(rows, tokenizer)
    assert read == tokenizer.decode(tokenizer.encode("Of the people")) + tiny.END
    assert learned == f" people{tiny.END}"


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_are_learned(tmp_path, tokenizer, name):
    template, expected = TEMPLATES[name]
    tokenizer = chatting(tokenizer, template)
    read, learned = read_and_learned(rows_of(tmp_path, tokenizer, [{"messages": TURNS}]), tokenizer)
    turns = [turn | {"role": turn["role"].lower()} for turn in TURNS]
    written = tokenizer.apply_chat_template(turns, tokenize=False)
    assert read.removesuffix(tiny.END).strip() == written.strip()
    assert learned == expected


def test_a_chat_is_the_same_as_sharegpt_or_a_merged_table_holds_it(tmp_path, tokenizer):
    tokenizer, speakers = chatting(tokenizer), ["human", "gpt", "human", "model"]
    turns = [{"from": a, "value": b["content"]} for a, b in zip(speakers, TURNS[1:], strict=True)]
    records = [
        {"messages": TURNS},
        {"System": "Be brief.", "conversations": turns},
        {"text": None, "messages": TURNS, "prompt": None, "completion": float("nan")},
    ]
    first, *others = (row.tolist() for row in rows_of(tmp_path, tokenizer, records))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({"weight": 0}, "1 turns of weight 0"),
        ({"content": None}, "1 empty replies"),
        ({"role": "narrator"}, "1 turns of an unknown role"),
    ],
)
def test_a_turn_that_is_not_learned_is_counted(tmp_path, tokenizer, caplog, change, count):
    tokenizer, turns = chatting(tokenizer), [*TURNS[:4], TURNS[4] | change]
    rows = rows_of(tmp_path, tokenizer, [{"messages": turns}])
    assert read_and_learned(rows, tokenizer)[1] == "no</s>"
    assert count in caplog.text


def test_a_tool_call_is_learned_if_the_template_writes_it(tmp_path, tokenizer):
    calls = [{"messages": [TURNS[1], {"role": "assistant", "tool_calls": [{"name": "look"}]}]}]
    with pytest.raises(DataError, match="message 2 calls a tool"):
        rows_of(tmp_path, chatting(tokenizer), calls)
    written = "{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}</s>"
    tokenizer = chatting(tokenizer, CHAT_ML.replace("</s>", written))
    assert read_and_learned(rows_of(tmp_path, tokenizer, calls), tokenizer)[1] == "look()</s>"


def test_an_input_beside_the_named_prompt_is_counted(tmp_path, tokenizer, caplog):
    records = [{"instruction": "Add", "input": given, "output": "3"} for given in ("1, 2", "")]
    rows_of(tmp_path, tokenizer, records, prompt_field="instruction", completion_field="output")
    assert "left out 1 values of 'input'" in caplog.text


def test_a_prompt_of_messages_teaches_none_of_its_turns(tmp_path, tokenizer):
    tokenizer = chatting(tokenizer)
    rows = rows_of(tmp_path, tokenizer, [{"prompt": TURNS[:4], "completion": TURNS[4:]}])
    assert read_and_learned(rows, tokenizer)[1] == "<think>Hm.</think>Yes</s>"


def test_what_is_cut_or_teaches_nothing_is_counted(tmp_path, tokenizer, caplog):
    long = {"prompt": "1" * 20, "completion": "2" * 10}
    tokenizer = chatting(tokenizer)
    rows = rows_of(tmp_path, tokenizer, [long, {"messages": TURNS[:2]}], seq_len=9)
    assert read_and_learned(rows, tokenizer)[1] == "2" * 10 + tiny.END
    for count in ("1 documents with no token", "2 rows of long", "1 prompts or chats are longer"):
        assert count in caplog.text


@pytest.mark.parametrize(
    ("template", "turns", "message"),
    [
        (None, TURNS, "line 1 is a chat, but the tokenizer has no chat template"),
        ("{{ raise_exception('No system') }}", TURNS, "line 1: the chat template refuses it: No"),
        ("{{ messages[-1].content }}", TURNS, "writes message 3 0 times"),
        (CHAT_ML, TURNS[:2], "no token to learn"),
    ],
)
def test_a_chat_that_cannot_be_learned_is_refused(tmp_path, tokenizer, template, turns, message):
    with pytest.raises(DataError, match=message):
        rows_of(tmp_path, chatting(tokenizer, template), [{"messages": turns}])


def test_tokens_are_made_once_for_a_content_and_a_tokenizer(tmp_path, tokenizer, monkeypatch):
    made, records = [], [{"text": "We the people"}]
    monkeypatch.setattr(corpus, "tokenised", lambda *a: made.append(1) or tokenising.tokenised(*a))

    def rows(folder, tokenizer=tokenizer, records=records, **keys):
        (tmp_path / folder).mkdir(exist_ok=True)
        found = rows_of(tmp_path / folder, tokenizer, records, cache_dir=str(tmp_path), **keys)
        return [row.tolist() for row in pickle.loads(pickle.dumps(found))]

    first = rows("here")
    assert rows("there") == first != rows("there", seq_len=3)
    assert len(made) == 1
    next(tmp_path.glob("*/tokens.bin")).write_bytes(b"")
    assert rows("here") == first
    assert rows("here", records=[{"text": "We the nation"}]) != first
    assert rows("here", tiny.tokenizer("llama-bpe")) != first
    assert len(made) == 4
