"""Reading text files as people save them, and a long text that every machine has."""

import codecs
import sysconfig
from pathlib import Path
from typing import Any

MAX_BYTES = 64 << 20
CHARACTERS_PER_TOKEN = 8  # more than ordinary text has, under any tokenizer

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class NotText(ValueError):
    """A file is empty or binary."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with ``\\n`` line ends and no byte-order mark.

    UTF-8, UTF-16 and marked UTF-32 are recognised. Code pages cannot be told apart, so they need
    ``encoding``. A file that is empty, binary or over ``MAX_BYTES`` is a ``ValueError``.
    """
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a text file")
    encoding = _marked_encoding(data) or encoding or _unmarked_encoding(data)
    try:
        if "\0" in data.decode(encoding, errors="replace"):
            raise NotText(f"{path} is a binary file, not text")
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding; try cp1252 or utf-16-le") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise ValueError(
            f"{path} is not {encoding} text (byte {data[error.start]:#04x} on line {line}); "
            "save it as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise NotText(f"{path} is empty")
    return text


def standard_library_text(characters: int | None = None) -> str:
    """Return that many characters of the interpreter's own Python sources, or all of its top modules."""
    text = ""
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        text += source.read_text(encoding="utf-8", errors="replace")
        if characters and len(text) >= characters:
            return text[:characters]
    if characters or not text:
        raise ValueError(f"this Python's standard library has only {len(text)} characters of source")
    return text


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def opening(tokenizer: Any) -> list[int]:
    """Return the start token if the tokenizer puts one before a prompt: such a model leans on it."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def _marked_encoding(data: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)


def _unmarked_encoding(data: bytes) -> str:
    """UTF-8 text has no zero bytes. In UTF-16 each ASCII character has one, always on the same side."""
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) <= len(data) // 16 + 8 * min(even, odd):
        return "utf-8"
    return "utf-16-le" if odd > even else "utf-16-be"
