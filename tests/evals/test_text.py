import codecs

import pytest

from sparse_attn.evals import text as texts
from sparse_attn.evals.text import read_text, standard_library_text

TEXT = "Café “déjà vu” 一\n\nsecond line\n"


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "prompt.txt").write_bytes(data)
        return tmp_path / "prompt.txt"

    return save


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_every_way_of_saving_reads_the_same(saved, encoding, mark, line_end):
    assert read_text(saved((mark + TEXT.replace("\n", line_end)).encode(encoding))) == TEXT


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_a_mark_outranks_the_named_encoding(saved, encoding):
    assert read_text(saved(f"\ufeff{TEXT}".encode(encoding)), "cp1252") == TEXT


def test_a_code_page_is_refused_until_it_is_named(saved):
    path = saved("one\ncafé\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"byte 0xe9 after .one.ncaf.*--encoding"):
        read_text(path)
    assert read_text(path, "cp1252") == "one\ncafé\n"
    with pytest.raises(ValueError, match="'latin-99' is not a text encoding"):
        read_text(path, "latin-99")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Hi", "2+2=", "._max_he", "été ? Ça coû", "1;3.7;é1;--\n" * 400])
def test_short_or_odd_text_is_not_taken_for_another_encoding(saved, text, encoding):
    assert read_text(saved(text.encode(encoding))) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1;3.7;é1;--\n" * 400, "cp1252"),
        ("£5", "Latin-1"),
        ("天下大势分久必合", "gbk"),
        ("天下大势分久必合", "utf-16-le"),
        ("Все счастливые семьи", "utf-16-le"),  # noqa: RUF001
        (TEXT, "utf-8-sig"),
    ],
)
def test_a_named_encoding_is_followed(saved, text, encoding):
    assert read_text(saved(text.encode(encoding)), encoding) == text


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF8 + b" \r\n", "empty"),
        (codecs.BOM_UTF16_LE, "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (bytes(64), "binary"),
        (b"a line of text with one stray \0 in it", "binary"),
        ("cut short".encode("utf-16")[:-1], "not utf-16"),
    ],
)
def test_what_is_not_text_is_refused(saved, data, reason):
    with pytest.raises(ValueError, match=rf"prompt\.txt is .*{reason}"):
        read_text(saved(data))


def test_the_size_limit_is_exact(saved, monkeypatch):
    monkeypatch.setattr(texts, "MAX_BYTES", 4)
    assert read_text(saved(b"four")) == "four"
    with pytest.raises(ValueError, match="over the limit"):
        read_text(saved(b"five!"))


def test_the_standard_library_fills_a_long_window():
    assert len(standard_library_text(400_000)) == 400_000
