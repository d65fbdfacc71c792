import json

import pytest

from sparse_attn.evals import corpus
from sparse_attn.evals.corpus import read_dataset, read_files

DOCUMENTS = ["Café one\nline two", "A\u2028second"]
TEXT = "\n\n".join(DOCUMENTS)


def lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


RECORDS = [{"id": 1, "text": document} for document in DOCUMENTS]


@pytest.mark.parametrize(
    "data",
    [
        lines(RECORDS).encode(),
        lines(RECORDS, ensure_ascii=False).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lines(RECORDS, indent=2).encode("utf-16"),
        b"".join(lines([record]).encode("utf-8-sig") for record in RECORDS),
        json.dumps(RECORDS).encode(),
        lines(DOCUMENTS).encode(),
        lines([{"Text ": document.replace("\n", "\r\n")} for document in DOCUMENTS]).encode(),
        lines([RECORDS[0], {"text": None}, {"content": DOCUMENTS[1]}]).encode(),
        lines([{"messages": [{"role": "user", "content": document}]} for document in DOCUMENTS]).encode(),
    ],
)
def test_json_lines_give_the_same_text_however_they_were_saved(tmp_path, data):
    (tmp_path / "data.JSONL").write_bytes(data)
    assert read_files([tmp_path / "data.JSONL"]) == TEXT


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
    ("data", "reason"),
    [
        ('{"text": "a"}\n\n{"text": "b', "line 3 of .* is not JSON"),
        ('{"text": "a"}\n{"body": "b"}', r"line 2 of .* got \['body'\]; name one with --field"),
        ('{"text": 7}', "must hold text, got 7"),
        ('{"text": " "}', "there is no text in"),
        ("", "is empty"),
    ],
)
def test_a_bad_record_is_refused_by_its_line(tmp_path, data, reason):
    (tmp_path / "data.jsonl").write_text(data)
    with pytest.raises(ValueError, match=reason):
        read_files([tmp_path / "data.jsonl"])


def test_too_much_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_CHARACTERS", 5)
    (tmp_path / "a.txt").write_text("abc")
    with pytest.raises(ValueError, match="limit of 5 characters"):
        read_files([tmp_path, tmp_path])


def test_a_data_set_is_read_by_its_field_and_split_up_to_the_limit(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets", exc_type=ImportError)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(corpus, "DATASET_CHARACTERS", len(DOCUMENTS[0]) + 1)
    (tmp_path / "train.jsonl").write_text(lines([{"body": "other"}]))
    (tmp_path / "test.jsonl").write_text(lines({"body": text} for text in [*DOCUMENTS, "beyond"]))
    assert read_dataset(f"{tmp_path}::test", field="body") == TEXT
    with pytest.raises(ValueError, match="name one with --field"):
        read_dataset(str(tmp_path))
