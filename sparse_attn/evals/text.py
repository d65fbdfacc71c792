"""Reading text files as people save them, and a long text that every machine has."""

import io
import json
import math
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

MAX_BYTES = 64 << 20  # of a file that is held whole: a prompt, or one in a code page
CHARACTERS_PER_TOKEN = 8  # more than ordinary text has, under any tokenizer
QUOTED_BYTES = 24  # before one that cannot be decoded, by which to find it
BYTE_ORDER_MARK = "\ufeff"

_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")  # what looks like unmarked UTF-32 is binary


class NotText(ValueError):
    """A file holds no text."""


class EmptyFile(NotText):
    """A file holds nothing but white space."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, with ``\\n`` line ends and no byte-order mark.

    Args:
        path: A file or pipe of up to ``MAX_BYTES``.
        encoding: The file's encoding, if it is not Unicode.

    Returns:
        The text. A file that is empty, binary or too large is a ``ValueError``.
    """
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a text file")
    with decoded(io.BytesIO(data), path, encoding) as stream:
        return stream.read().lstrip(BYTE_ORDER_MARK)


@contextmanager
def decoded(file: Any, path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Stream the binary ``file`` as text with ``\\n`` line ends. Errors call it ``path``."""
    buffered = io.BufferedReader(file, MAX_BYTES + 1)
    head = buffered.peek()
    name = _encoding_of(head, encoding)
    start = head.decode(name, errors="replace")
    if "\0" in start:
        raise NotText(f"{path} is a binary file, not text")
    if not start.lstrip(BYTE_ORDER_MARK).strip():
        raise EmptyFile(f"{path} is empty")
    del head, start
    try:
        yield io.TextIOWrapper(buffered, name)
    except UnicodeDecodeError as error:
        before = error.object[max(0, error.start - QUOTED_BYTES) : error.start].decode(name, errors="ignore")
        raise ValueError(
            f"{path} is not {name} text (byte {error.object[error.start]:#04x} after {before!r}); "
            "save it as UTF-8, "
            f"or for a file of up to {MAX_BYTES >> 20} MiB name its encoding, as in --encoding cp1252"
        ) from None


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


def standard_package_text(name: str) -> str:
    """Return the sources of a package of the standard library, which ``standard_library_text`` lacks."""
    sources = sorted(Path(sysconfig.get_path("stdlib"), name).glob("*.py"))
    return "".join(source.read_text(encoding="utf-8", errors="replace") for source in sources)


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def fills(tokenizer: Any, text: str, length: int) -> bool:
    """Whether ``text`` has ``length`` tokens or more."""
    return len(encode(tokenizer, text[: 2 * length * CHARACTERS_PER_TOKEN])) >= length


def opening(tokenizer: Any) -> list[int]:
    """Return the start token if the tokenizer puts one before a prompt: such a model leans on it."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def _encoding_of(head: bytes, named: str | None) -> str:
    """Return the Unicode form that a file's first bytes show, or ``named`` where that reads it better.

    The choice is kept this narrow because charset-normalizer, left free, takes some short ASCII for UTF-16.
    """
    unicode = json.detect_encoding(head)
    unicode = unicode if unicode in _WIDE_ENCODINGS else "utf-8"
    if named is None or len(head) > MAX_BYTES:
        return unicode
    try:
        "a".encode(named)
    except LookupError:
        raise ValueError(f"{named!r} is not a text encoding; try cp1252 or utf-16-le") from None
    best = from_bytes(
        head, cp_isolation=[unicode, named], threshold=math.inf, preemptive_behaviour=False
    ).best()
    return best.encoding if best else named
