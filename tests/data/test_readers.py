import bz2
import csv
import gzip
import io
import json
import lzma
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaplug.config import DataConfig
from megaplug.data import decoding
from megaplug.data.corpus import build_corpus
from megaplug.data.documents import Fields
from megaplug.data.sources import find_source
from megaplug.errors import DataError

DOCUMENTS = ["Café\nau lait", "line\u2028separator", "[bold]x[/bold] ${y}"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
WAYS_OF_SAVING = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


def read(path, field="text", key="data.train", **keys):
    source = find_source(str(path), key, Fields(DataConfig(text_field=field, **keys)))
    return ["".join(one.parts) for one in source.documents(Counter(), lambda _: None) if one]


def table(texts, delimiter=",", header=("id", "text")):
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows(
        [header, *([number, text][-len(header) :] for number, text in enumerate(texts))]
    )
    return out.getvalue()


@pytest.mark.parametrize("way", WAYS_OF_SAVING)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, way):
    (tmp_path / "a.jsonl").write_bytes(WAYS_OF_SAVING[way](JSONL))
    (tmp_path / "b.TXT").write_bytes(WAYS_OF_SAVING[way]("Café\n\nau lait\n"))
    (tmp_path / "c.csv.gz").write_bytes(WAYS_OF_SAVING[way](table(DOCUMENTS)))
    listed = json.dumps([{"text": text} for text in DOCUMENTS], indent=1, ensure_ascii=False)
    (tmp_path / "d.json").write_bytes(WAYS_OF_SAVING[way](listed))
    assert read(tmp_path) == [*DOCUMENTS, "Café\n\nau lait", *DOCUMENTS, *DOCUMENTS]


@given(
    texts=st.lists(st.text('a é,;"\n\\[]{}😀', max_size=30).filter(str.strip), min_size=1),
    part_bytes=st.integers(4, 40),
    delimiter=st.sampled_from(",;\t|"),
)
def test_no_format_depends_on_where_a_part_ends(tmp_path_factory, texts, part_bytes, delimiter):
    folder, records = tmp_path_factory.mktemp("parts"), [{"n": 1e3, "text": t} for t in texts]
    contents = {
        "a.csv": table(texts, delimiter),
        "b.csv": table(texts, delimiter, ["text"]),
        "c.json": json.dumps(records, indent=1),
        "d.json": json.dumps({"version": 2, "data": records}),
        "e.json": "\n".join(map(json.dumps, records)),
        "f.jsonl": "\n".join(map(json.dumps, records)),
        "g.txt": "\n\n".join(texts),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "PART_BYTES", part_bytes)
        for name, content in contents.items():
            (folder / name).write_bytes(content.replace("\n", "\r\n").encode())
            assert read(folder / name) == (texts if name != "g.txt" else [content.strip("\n")]), (
                name
            )


@pytest.mark.parametrize(
    "content",
    [
        'Our notes, 2026\n\nID;Text\n1;a, b\n;\n\n2;"c;\nd"\n',
        'sep=;\n TEXT ;id;\na, b;1;\n"c;\nd";2\n',
        'Text,\nid,text\n1,"a, b"\n\ufeffid,text\n2,"c;\nd",,\n',
        'Our notes, 2026\nid,text\n1,"a, b"\n2,"c;\nd"',
        'Text,,\n,,\nid,text,n\n1,"a, b",\n2,"c;\nd",',
        'text\na, b\n"c;\nd"',
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert read(tmp_path / "a.csv") == ["a, b", "c;\nd"]


def test_records_are_read_without_the_card_beside_them(tmp_path, caplog):
    columns = pyarrow.table({"Text": [*DOCUMENTS, None], "n": range(4)})
    pyarrow.parquet.write_table(columns, tmp_path / "a.parquet", row_group_size=2)
    (tmp_path / "README.md").write_text("A dataset")
    (tmp_path / "b.jsonl").write_text(JSONL)
    assert read(tmp_path) == 2 * DOCUMENTS
    assert "Left out 1 files" in caplog.text


def test_a_dataset_is_read_from_its_folder_or_by_its_hub_name(tmp_path, monkeypatch):
    import datasets

    splits = {"train": DOCUMENTS, "test": ["held"], "other": ["more"]}
    parts = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == DOCUMENTS

    def load_dataset(name, subset, split):
        if (name, subset) != ("owner/notes", "en"):
            raise FileNotFoundError("no such dataset")
        return datasets.load_from_disk(tmp_path / "saved" / (split or ""))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/notes:en") == DOCUMENTS
    assert read("owner/notes:en", key="data.eval") == ["held"]
    assert read("owner/notes:en@other") == ["more"]
    with pytest.raises(DataError, match=r"no file is found .* no such dataset"):
        read("owner/note")
    with pytest.raises(DataError, match=r"no file is found at 'owner/notes\.csv'\. Allowed"):
        read("owner/notes.csv")


def test_the_text_field_is_found_in_any_case_or_by_name(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"Text": "a", "body": "b"}')
    assert read(path) == ["a"]
    assert read(path, "body") == ["b"]


@pytest.mark.parametrize(
    ("field", "keys"), [("bdy", {}), ("text", {"completion_field": "anwser"})], ids=["text", "pair"]
)
def test_a_mistyped_field_does_not_fall_back_on_another(tmp_path, field, keys):
    record = dict.fromkeys(["body", "text", "prompt", "completion", "answer"], "a")
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    with pytest.raises(DataError, match="no field"):
        read(path, field, **keys)


def test_a_fault_beside_texts_matters_only_in_a_table_of_texts(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "index.csv").write_bytes(b"file,author\na.txt,Ren\xe9e\n")
    assert read(tmp_path) == ["a"]
    (tmp_path / "more.csv").write_bytes(b"text\nb\ncaf\xe9\n")
    with pytest.raises(DataError, match=r"more\.csv, line 3: not valid UTF-8"):
        read(tmp_path)
    (tmp_path / "more.csv").write_bytes(b"id,text\n1,b, c\n")
    with pytest.raises(DataError, match=r"more\.csv, line 2: 3 cells"):
        read(tmp_path)


def test_folders_and_globs_count_what_they_leave_out(tmp_path, caplog, tokenizer):
    folder = tmp_path / "notes [2026]"
    (folder / "inner").mkdir(parents=True)
    for name, text in {
        "a.txt": "a",
        "inner/b.md": "b",
        "c.jsonl": '{"text": null}',
        "d.pdf": "d",
        "e.json": '{"source": "notes about the others"}',
    }.items():
        (folder / name).write_text(text)
    assert read(folder) == ["a", "b"]
    assert "Left out 1 files" in caplog.text
    assert "e.json, line 1: no field 'text'" in caplog.text
    for _ in ("tokenised", "cached"):
        caplog.clear()
        build_corpus(DataConfig(str(folder)), tokenizer)
        assert "left out 1 empty documents" in caplog.text
    assert read(tmp_path / "*/**/*.md") == read(folder / "*/*.md") == ["b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no field 'text', .* It has 'body'"),
        ("a.jsonl", b'{"text": 12}', "must be a string, not 12"),
        ("a.jsonl", b'["a"]', "expected an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.txt", b"a\ncaf\xe9", "a.txt, line 2: not valid UTF-8"),
        ("a.txt", b"a\n" * 200_000 + b"\xe9", "line 200001: not valid UTF-8"),
        ("a.txt", b"abc\n\0\0\0\0", "line 2: NUL bytes"),
        ("a.txt", b"\n", "holds no text"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "cannot read"),
        ("a.txt.zst", WAYS_OF_SAVING["zstd"](JSONL * 9)[:-9], "cannot read"),
        ("a.xlsx", b"PK", r"a \.xlsx file. Allowed"),
        ("a.jsonl", b"[" * 9999, "line 1: not JSON"),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "could each be 'text'"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "message 1 needs a role"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "message 1 needs a role"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 3: not JSON"),
        ("a.json", b'[{"text": "a"},\n', "line 2: not JSON"),
        ("a.csv", b"id,text\n1,a\n2,b, c\n", "line 3: 3 cells, but the header has 2"),
        ("a.csv", b"text,id\na\nb,1\n", "line 2: 1 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: a quoted cell is not closed"),
        ("a.csv", b"Notes\nid;body\n1;a\n", "line 2: no field .* It has 'id', 'body'"),
        ("a.csv", b"id,body,kind\n1,a,text\n2,b,image\n", "could be line 1, .* or line 2"),
        ("a.csv", b"text,,\nHello, world,\n", "line 2: 3 cells, but the header has 1"),
        ("a.json", b'{"text": {"0": "a"}}', 'orient="records"'),
        ("a.csv", b"text,text\na,b\n", "could each be"),
        ("a.csv", b"", "holds no text"),
        ("a.parquet", b"PAR1 and no more", "cannot read .* as Parquet"),
        ("a.jsonl", b'{"text": "a"}\n' + b"x" * 500_001, "line 2: the record has over 500,000"),
        ("a.json", b'[\n{"text": "' + b"x" * 900_000, "line 2: the record has over"),
        ("a.csv", b'text\n"' + b"x\n" * 300_000 + b'"', "line 2: the record has over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_key_file_and_cause(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"^data.train: .*{message}"):
        build_corpus(DataConfig(str(tmp_path / name), max_record_chars=500_000), tokenizer)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"no file is found at .*absent\.txt"):
        read(tmp_path / "absent.txt")


def test_the_built_in_corpus_is_one_document_an_address():
    addresses = read("sotu")
    assert len(addresses) > 200
    assert addresses[0].startswith("Fellow")
