import gzip
import json

import pytest

from megaplug.data.readers import read_documents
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
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(path, field="text"):
    return read_documents(str(path), "data.train", field)


@pytest.mark.parametrize("way", WAYS_OF_SAVING)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, way):
    (tmp_path / "a.jsonl").write_bytes(WAYS_OF_SAVING[way](JSONL))
    (tmp_path / "b.TXT").write_bytes(WAYS_OF_SAVING[way]("Café\n\nau lait\n"))
    assert read(tmp_path) == [*DOCUMENTS, "Café\n\nau lait"]


def test_the_text_field_is_found_in_any_case_or_by_name(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"Text": "a", "body": "b"}')
    assert read(path) == ["a"]
    assert read(path, "body") == ["b"]


def test_folders_and_globs_count_what_they_leave_out(tmp_path, caplog):
    folder = tmp_path / "notes [2026]"
    (folder / "inner").mkdir(parents=True)
    for name, text in {
        "a.txt": "a",
        "inner/b.md": "b",
        "c.jsonl": '{"text": null}',
        "d.pdf": "d",
    }.items():
        (folder / name).write_text(text)
    assert read(folder) == ["a", "b"]
    assert "Left out 1 files" in caplog.text
    assert "left out 1 empty documents" in caplog.text
    assert read(tmp_path / "*/**/*.md") == ["b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no field 'text'. It has 'body'"),
        ("a.jsonl", b'{"text": 12}', "must be a string, not 12"),
        ("a.jsonl", b'["a"]', "expected an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.txt", b"a\ncaf\xe9", "a.txt, line 2: not valid UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", b"\n", "holds no text"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "cannot read"),
        ("a.csv", b"text\na", r"a \.csv file. Allowed"),
    ],
)
def test_bad_input_names_the_key_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"^data.train: .*{message}"):
        read(tmp_path / name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"no file is found at .*absent\.txt"):
        read(tmp_path / "absent.txt")


def test_the_built_in_corpus_is_one_document_an_address():
    addresses = read("sotu")
    assert len(addresses) > 200
    assert addresses[0].startswith("Fellow")
