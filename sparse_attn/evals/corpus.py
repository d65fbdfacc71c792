"""One long text out of text files, folders, JSON Lines or a ``datasets`` id."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sparse_attn.evals.text import NotText, read_text

MAX_CHARACTERS = 256 << 20
DATASET_CHARACTERS = 32 << 20  # a data set is streamed, and only its start is read

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FIELDS = ("text", "content", "messages")
_LITTER = (".", "~$", "__MACOSX", "__pycache__", "desktop.ini", "Thumbs.db")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")  # joined files leave byte-order marks inside


def read_files(
    paths: Sequence[Path],
    *,
    field: str | None = None,
    encoding: str | None = None,
    on_skip: Callable[[str], object] = lambda reason: None,
) -> str:
    """Return the documents in these files and folders. ``encoding`` is for files that are not Unicode.

    A folder may hold empty and binary files too: ``on_skip`` is told of each.
    """
    documents, size = [], 0
    for file in (file for path in paths for file in _files_in(path)):
        try:
            found = list(_documents_in(file, field, encoding))
        except NotText as error:
            if file in paths:
                raise
            on_skip(str(error))
            continue
        documents += found
        size += sum(map(len, found))
        if size > MAX_CHARACTERS:
            raise ValueError(f"{file} takes the text over the limit of {MAX_CHARACTERS:,} characters")
    return _join(documents, " and ".join(map(str, paths)))


def read_dataset(name: str, *, field: str | None = None) -> str:
    """Return the start of the data set ``ID[:CONFIG[:SPLIT]]``."""
    try:
        from datasets import load_dataset
    except ImportError:
        raise ValueError("reading a data set needs the datasets package: pip install datasets") from None
    path, config, split = [*name.split(":", 2), "", ""][:3]
    documents, size = [], 0
    try:
        for record in load_dataset(path, config or None, split=split or "train", streaming=True):
            documents.append(_text_of(record, field, "each row"))
            size += len(documents[-1])
            if size >= DATASET_CHARACTERS:
                break
    except Exception as error:  # of many types, from the hub, the file formats and their libraries
        raise ValueError(f"cannot read the data set {name}: {error}") from error
    return _join(documents, name)


def held_out_size(text: str) -> int:
    """Return how many characters at the end of ``text`` no gate is trained on."""
    return len(text) // 20


def _join(documents: Iterable[str], source: str) -> str:
    text = "\n\n".join(filter(None, (document.strip() for document in documents)))
    if not text:
        raise ValueError(f"there is no text in {source}")
    return text


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part.startswith(_LITTER) for part in file.relative_to(path).parts)
    )


def _documents_in(path: Path, field: str | None, encoding: str | None) -> Iterator[str]:
    try:
        text = read_text(path)
    except ValueError:  # Unicode comes first, since one folder often holds both kinds
        if encoding is None:
            raise
        text = read_text(path, encoding)
    if {suffix.lower() for suffix in path.suffixes}.isdisjoint(_JSON_SUFFIXES):
        yield text
    else:
        for line, record in _records(text, path):
            yield _text_of(record, field, f"line {line} of {path}")


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line, whether they come one a line, indented or in an array."""
    decoder, line, start, end = json.JSONDecoder(strict=False), 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(f"line {line} of {path} is not JSON ({reason}); mend or remove it") from None
        for record in value if isinstance(value, list) else [value]:
            yield line, record


def _text_of(record: Any, field: str | None, where: str) -> str:
    """Return a record's text. That of a list, such as a chat's messages, is its items' texts."""
    if record is None:
        return ""
    if isinstance(record, str):  # half of a surrogate pair is valid JSON, but no tokenizer takes it
        return re.sub("\r\n?", "\n", record).encode(errors="replace").decode()
    if isinstance(record, list):
        return "\n".join(_text_of(item, None, where) for item in record)
    if not isinstance(record, dict):
        raise ValueError(f"{where} must hold text, got {record!r}; name the text's field with --field")
    fields = {name.strip().lower(): value for name, value in record.items()}
    for name in [field.strip().lower()] if field else _FIELDS:
        if name in fields:
            return _text_of(fields[name], None, where)
    raise ValueError(
        f"{where} must have a field {field or _FIELDS[0]!r}, got {list(record)[:10]}; name one with --field"
    )
