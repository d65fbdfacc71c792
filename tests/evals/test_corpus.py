import bz2
import gzip
import itertools
import json
import lzma
import os
import sys
import tracemalloc
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from sparse_attn.evals import corpus, formats
from sparse_attn.evals import text as texts
from sparse_attn.evals.corpus import read_dataset, read_files

DOCUMENTS = ["Café one\nline two", "A\u2028second"]
TEXT = "\n\n".join(DOCUMENTS)


def lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


RECORDS = [{"id": 1, "text": document} for document in DOCUMENTS]
TABLE = pd.DataFrame({"id": [1, 2, 3], "body": [DOCUMENTS[0], None, DOCUMENTS[1]]})
BODIES = TABLE.to_json(orient="records", lines=True).encode()
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
TOOL_CHAT = [
    {"role": "user", "content": [{"type": "image_url", "image_url": "x"}, {"type": "text", "text": "Sum?"}]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": {"sum": 3}},
    {"role": "assistant", "content": "Three."},
]
TOOL_TEXT = 'Sum?\n\n{"sum": 3}\nThree.'


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


@pytest.fixture
def json_stream():
    pytest.importorskip("json_stream")


@pytest.mark.parametrize(
    "data",
    [
        lines(RECORDS),
        lines(RECORDS, ensure_ascii=False).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lines(RECORDS).encode("utf-16"),
        b"".join(lines([record]).encode("utf-8-sig") for record in RECORDS),
        json.dumps(RECORDS),
        lines(DOCUMENTS),
        lines([{"Text ": document.replace("\n", "\r\n")} for document in DOCUMENTS]),
        lines([RECORDS[0], {"text": None}, {"text": float("nan")}, {"text": None, "content": DOCUMENTS[1]}]),
        lines([{"messages": [{"role": "user", "content": document}]} for document in DOCUMENTS]),
        lines([{"conversations": [{"from": "human", "value": document}]} for document in DOCUMENTS]),
        pd.DataFrame(RECORDS).to_json(),
    ],
    ids=itertools.count(),
)
def test_json_lines_give_the_same_text_however_they_were_saved(saved, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "json_stream", None)  # these need no other library
    assert read_files([saved("data.JSONL", data)]) == TEXT


@pytest.mark.parametrize(
    "data",
    [
        lines(RECORDS, indent=2).encode("utf-16"),
        lines(RECORDS[:1]) + lines(RECORDS[1:], indent=2),
        json.dumps([{"score": float("nan")} | record for record in RECORDS], indent=1),
        json.dumps(DOCUMENTS, indent=1),
        pd.DataFrame(RECORDS, index=["x", "y"]).to_json(indent=2),
    ],
    ids=itertools.count(),
)
def test_indented_json_gives_the_same_text(saved, data, json_stream):
    assert read_files([saved("data.json", data)]) == TEXT


@pytest.mark.parametrize(
    ("name", "data"),
    {
        "a.jl": BODIES,
        "a.jsonlines": BODIES,
        "a": BODIES,
        "a.txt": BODIES,
        "a.jsonl.1": BODIES,
        "a.jsonl.gz": gzip.compress(BODIES),
        "a.gz": gzip.compress(BODIES),
        "a.json.bz2": bz2.compress(BODIES),
        "a.ndjson.xz": lzma.compress(BODIES),
        "a.jsonl.zst": pa.compress(BODIES, "zstd", asbytes=True),
        "a.csv": TABLE.to_csv(),
        "a.csv.gz": gzip.compress(TABLE.to_csv().encode()),
        "a.tsv": TABLE.to_csv(sep="\t").encode("utf-16"),
        "excel.CSV": f"Report;;\n\n{TABLE.to_csv(sep=';')};;\n".replace("\n", "\r\n").encode("utf-8-sig"),
        "table": TABLE.to_csv(),
        "one.csv": TABLE[["body"]].to_csv(index=False),
        "a.parquet": TABLE.to_parquet(),
        "a.parquet.gz": TABLE.to_parquet(compression="gzip"),
    }.items(),
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_the_field_is_read_in_every_format(saved, name, data):
    assert read_files([saved(name, data)], field="body") == TEXT
    with pytest.raises(ValueError, match="'absent'"):
        read_files([saved(name, data)], field="absent")


def test_without_a_field_only_a_name_with_no_extension_may_hide_records(saved):
    assert read_files([saved("train", lines(RECORDS))]) == TEXT
    assert read_files([saved("notes.txt", lines(RECORDS))]) == lines(RECORDS).strip()
    assert read_files([saved("novel.gz", gzip.compress(b"[Illustration]\ntext"))]) == "[Illustration]\ntext"


def test_plain_text_is_read_beside_records(saved):
    files = [saved("a.md", DOCUMENTS[0]), saved("b.jsonl", lines([{"body": DOCUMENTS[1]}]))]
    assert read_files(files, field="body") == TEXT


def test_a_long_cell_and_a_lone_column_with_commas_are_whole(saved):
    cell = "one, two " * 20_000 + "end"
    assert read_files([saved("a.csv", f"text\n{cell}\n")]) == cell


def test_a_chat_gives_its_words_and_its_tools_results(saved):
    assert read_files([saved("a.jsonl", lines([{"messages": TOOL_CHAT, "tools": [CALL]}]))]) == TOOL_TEXT


def test_half_a_surrogate_pair_is_replaced(saved):
    assert read_files([saved("a.jsonl", lines(["a\ud83d b"]))]) == "a? b"


def test_a_saved_data_set_is_read_as_it_lies(tmp_path):
    datasets = pytest.importorskip("datasets", exc_type=ImportError)
    rows = datasets.Dataset.from_list([{"messages": TOOL_CHAT}], on_mixed_types="use_json")
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"more": 1})  # leaves a copy of the rows there
    before = sorted(tmp_path.rglob("*"))
    assert read_files([tmp_path]) == read_files(sorted(tmp_path.glob("train/*"))) == TOOL_TEXT
    assert sorted(tmp_path.rglob("*")) == before


def test_a_description_is_no_data(saved, tmp_path):
    saved("dataset_info.json", json.dumps({"mine": {"file_name": "mine.json"}}))
    saved("mine.json", json.dumps(RECORDS))
    assert read_files([tmp_path]) == TEXT


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl", "b.jsonl.gz", "b.csv", "b.parquet"])
def test_an_empty_file_in_a_glob_is_skipped(saved, name):
    skipped = []
    assert read_files([saved("a.txt", TEXT), saved(name, "")], on_skip=skipped.append) == TEXT
    assert len(skipped) == 1 and skipped[0].endswith(f"{name} is empty")


def test_a_table_without_text_is_skipped_in_a_folder_and_refused_by_name(saved, tmp_path, caplog):
    files = [saved("a.txt", TEXT), saved("index.csv", "title,year\nEmma,1815\n")]
    assert read_files([tmp_path]) == TEXT
    assert "index.csv must have a field 'text', got ['title', 'year']" in caplog.text
    with pytest.raises(ValueError, match="name one with --field"):
        read_files(files)


def test_linked_folders_are_read_once(saved, tmp_path):
    root = saved("corpus/a.txt", DOCUMENTS[0]).parent
    elsewhere = saved("elsewhere/b.txt", DOCUMENTS[1]).parent
    saved("outside.txt", "not of the corpus")
    for link, target in {"b": elsewhere, "again": elsewhere, "b/back": root, "up": "..", "z": "gone"}.items():
        (root / link).symlink_to(target)
    skipped = []
    assert read_files([root], on_skip=skipped.append) == TEXT
    assert skipped == [f"{root / 'z'} is a broken link or no regular file"]


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write(lines(RECORDS))
    with open(reading):
        assert read_files([Path(f"/dev/fd/{reading}")]) == TEXT


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_memory_follows_the_text_and_not_the_file(saved, name, monkeypatch, json_stream):
    monkeypatch.setattr(texts, "MAX_BYTES", 1 << 16)
    monkeypatch.setattr(formats, "_LINE_CHARACTERS", 1 << 14)
    records = [{"text": f"é{number}", "html": "é" * 4000} for number in range(1000)]
    file = saved(name, lines(records if name == "a.jsonl" else [records], ensure_ascii=False))
    tracemalloc.start()
    text = read_files([file])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert text.split() == [record["text"] for record in records]
    assert peak < file.stat().st_size / 8


def test_a_folder_is_read_in_order_without_its_litter(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.txt").write_text(DOCUMENTS[0], encoding="cp1252", newline="\r\n")
    (tmp_path / "b" / "c.md").write_text(DOCUMENTS[1] + "\n", encoding="utf-8")
    for name, data in {
        ".DS_Store": b"x",
        "._a.txt": b"x",
        "empty.txt": b"",
        "cover.png": b"\x89\0\0",
    }.items():
        (tmp_path / name).write_bytes(data)
    skipped = []
    assert read_files([tmp_path], encoding="cp1252", on_skip=skipped.append) == TEXT
    assert ["cover.png" in skipped[0], "empty.txt" in skipped[1], len(skipped)] == [True, True, 2]
    with pytest.raises(ValueError, match=r"a\.txt is not utf-8"):
        read_files([tmp_path])


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3 of .* is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}', "line 2 of .* is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', r"line 2 of .* got \['body'\]; name one with --field"),
        ("a.json", '[\n{"text": "a"},\n{\n"body": "b"}\n]', r"line 3 of .* got \['body'\]"),
        ("a.json", "[" * 100_000, "line 1 of .* is not JSON"),
        ("a.json", '[\n"a",\n"café"]'.encode("cp1252"), "is not utf-8 text"),
        ("a.jsonl", '{"messages": [{"role": "user", "said": "a"}]}', r"got \['role', 'said'\]"),
        ("a.jsonl", '{"text": 7}', "must hold text, got 7"),
        ("a.jsonl", '{"text": " "}', "there is no text in"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", "id,text\n1,a\n2,b, unquoted\n", "line 3 of .* is not CSV"),
        ("a.csv", 'id,text\n1,"cut', "line 2 of .* is not CSV"),
        ("a.jsonl.gz", gzip.compress(BODIES)[:-9], r"cannot read .*a\.jsonl\.gz"),
        ("a.parquet", TABLE.to_parquet()[:-9], r"cannot read .*a\.parquet"),
    ],
    ids=itertools.count(),
)
def test_a_bad_record_is_refused_by_its_line(saved, name, data, reason, json_stream):
    with pytest.raises(ValueError, match=reason):
        read_files([saved(name, data)])


def test_json_that_was_cut_short_is_refused_wherever_it_ends(saved, json_stream):
    whole = json.dumps([{"text": "a", "tags": [1, {"b": None}]}] * 2, indent=1)
    for end in range(1, len(whole)):
        with pytest.raises(ValueError, match="is not JSON"):
            read_files([saved("a.json", whole[:end])])


@pytest.mark.parametrize("module", [corpus, formats])
def test_too_much_text_is_refused(saved, monkeypatch, module):
    monkeypatch.setattr(module, "MAX_TEXT_BYTES", 5)
    assert read_files([saved("a.txt", "five!")]) == "five!"
    with pytest.raises(ValueError, match="limit of 5 bytes"):
        read_files([saved("a.txt", "fiver!")])


def test_a_data_set_is_read_by_its_field_and_split_up_to_the_limit(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets", exc_type=ImportError)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(corpus, "DATASET_CHARACTERS", len(DOCUMENTS[0]) + 1)
    (tmp_path / "train.jsonl").write_text(lines([{"body": "other"}]))
    (tmp_path / "test.jsonl").write_text(lines({"body": text} for text in [*DOCUMENTS, "beyond"]))
    assert read_dataset(f"{tmp_path}::test", field="body") == TEXT
    with pytest.raises(ValueError, match="name one with --field"):
        read_dataset(str(tmp_path))
