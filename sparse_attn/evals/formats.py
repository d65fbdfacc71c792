"""Streaming the records of a corpus file: JSON, CSV, Parquet or Arrow, compressed or not.

A library is imported when a file needs it, so plain text, JSON Lines and CSV read without them.
"""

import bz2
import csv
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from sparse_attn.evals.records import no_field, text_fields
from sparse_attn.evals.text import BYTE_ORDER_MARK, NotText, decoded

MAX_TEXT_BYTES = 1 << 30  # of a whole corpus, and so of a file's text or a cell

_FORMATS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".jl": "json",
    ".jsonlines": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_LINE_CHARACTERS = 16 << 20  # a longer line, such as a whole JSON array, is read in pieces
_HEADER_LINES = 10  # spreadsheets put titles above the header
_DELIMITERS = ("\x1f", ",", ";", "\t", "|")  # the first is in no text, so it keeps a lone column whole
_BETWEEN_JOINED_FILES = f"{BYTE_ORDER_MARK}\x1a"  # the second is what Windows' copy appends
_BATCH_ROWS = 256
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')


class Record(NamedTuple):
    """A value in a file. A file of plain text is one string, with no ``place``."""

    value: Any
    place: str | None  # such as "line 3"


def records_in(path: Path, field: str | None, encoding: str | None) -> Iterator[Record]:
    """Yield the records of a file, in the format that its name shows.

    Args:
        path: The file. If its name shows no format, it is plain text unless it starts as records do.
        field: The field that holds the text. Other columns of a table are not read.
        encoding: The file's encoding, if it is not Unicode.

    Returns:
        The records, in order. A file that is empty or binary, or a table with no such field, is ``NotText``.
    """
    suffixes = [suffix.lower() for suffix in reversed(path.suffixes)]
    form = next((_FORMATS[suffix] for suffix in suffixes if suffix in _FORMATS), None)
    if form in ("parquet", "arrow") and path.stat().st_size:
        yield from _table_rows(path, form, field)
        return
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    with path.open("rb") as file:
        try:
            with decoded(decompress(file) if decompress else file, path, encoding) as stream:
                lines = iter(lambda: stream.readline(_LINE_CHARACTERS), "")
                bare = len(suffixes) == bool(decompress)
                yield from _text_records(lines, path, form, field, bare)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def _open_zstandard(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def _text_records(
    lines: Iterator[str], path: Path, form: str | None, field: str | None, bare: bool
) -> Iterator[Record]:
    """Only a ``field`` or a ``bare`` name, with no extension, makes a file's start decide its format."""
    first = [next(lines).lstrip(BYTE_ORDER_MARK), *islice(lines, _HEADER_LINES - 1)]
    lines = chain(first, lines)
    if form is None and (field or bare) and _JSON_OBJECTS.match("".join(first)):
        form = "json"
    if form == "json":
        return _json_records(lines, path)
    if form == "csv":
        return _csv_rows(lines, _find_header(first, field), path, field)
    if field and (header := _find_header(first[:1], field)):
        return _csv_rows(lines, header, path, field)
    return _plain_text(lines, path)


def _plain_text(lines: Iterable[str], path: Path) -> Iterator[Record]:
    text = bytearray()
    for line in lines:
        text += line.encode()
        if len(text) > MAX_TEXT_BYTES:
            raise ValueError(f"{path} is over the limit of {MAX_TEXT_BYTES:,} bytes of text")
    yield Record(text.decode(), None)


def _json_records(lines: Iterator[str], path: Path) -> Iterator[Record]:
    """Yield each value, or an array's items. The first value that is not a line hands over to json-stream."""
    lines = (line.lstrip(_BETWEEN_JOINED_FILES) for line in lines)
    number = 1
    for line in lines:
        try:
            value = json.loads(line, strict=False) if line.strip() else []
        except (ValueError, RecursionError):
            yield from _spanning_json_records(chain([line], lines), number, path)
            return
        for item in value if isinstance(value, list) else [value]:
            yield Record(item, f"line {number}")
        number += line.endswith("\n")


def _spanning_json_records(lines: Iterator[str], number: int, path: Path) -> Iterator[Record]:
    """Stream values of any layout. ``number`` is that of the first of the ``lines``."""
    import json_stream

    def counted() -> Iterator[str]:
        nonlocal number
        for line in lines:
            yield line
            number += line.endswith("\n")

    start = None  # the line on which the unfinished record began
    try:
        for value in json_stream.load_many(counted(), correct_cursor=False):
            for item in value if isinstance(value, json_stream.base.StreamingJSONList) else [value]:
                start = number
                yield Record(json_stream.to_standard_types(item), f"line {start}")
                start = None
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"line {start or number} of {path} is not JSON ({error}); mend or remove it"
        ) from None


class _Header(NamedTuple):
    line: int
    delimiter: str


def _find_header(lines: list[str], field: str | None) -> _Header | None:
    """Return the first line that names the text's column, and the delimiter with which it does."""
    csv.field_size_limit(MAX_TEXT_BYTES)  # the default is less than a long document
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if text_fields(next(csv.reader([line], delimiter=delimiter), []), field):
                return _Header(number, delimiter)
    return None


def _csv_rows(
    lines: Iterator[str], header: _Header | None, path: Path, field: str | None
) -> Iterator[Record]:
    if header is None:
        raise NotText(no_field(str(path), field, next(csv.reader(lines), [])))
    rows = csv.reader(islice(lines, header.line, None), delimiter=header.delimiter, strict=True)
    try:
        names = next(rows)
        for row in rows:
            if any(row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under a header of {len(names)}")
            yield Record(dict(zip_longest(names, row[: len(names)])), f"line {header.line + rows.line_num}")
    except csv.Error as error:
        line = header.line + rows.line_num
        raise ValueError(f"line {line} of {path} is not CSV ({error}); mend or remove it") from None


def _table_rows(path: Path, form: str, field: str | None) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as file:  # given a name, pyarrow would take some for addresses
        try:
            table = pyarrow.parquet.ParquetFile(file) if form == "parquet" else pyarrow.ipc.open_stream(file)
            schema = table.schema_arrow if form == "parquet" else table.schema
            names = text_fields(schema.names, field)
            if not names:
                raise NotText(no_field(str(path), field, schema.names))
            batches = table.iter_batches(_BATCH_ROWS, columns=names) if form == "parquet" else table
            rows = chain.from_iterable(batch.select(names).to_struct_array() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield Record(_from_arrow(row), f"row {number}")
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def _from_arrow(cell: Any) -> Any:
    """Return a cell as Python values. ``datasets`` stores chats of mixed shapes as JSON, which is parsed."""
    import pyarrow

    if not cell.is_valid:
        return None
    if isinstance(cell, pyarrow.StructScalar):
        return {name: _from_arrow(value) for name, value in cell.items()}
    if isinstance(cell, pyarrow.ListScalar):
        return [_from_arrow(item) for item in cell]
    return json.loads(cell.as_py()) if isinstance(cell.type, pyarrow.JsonType) else cell.as_py()
