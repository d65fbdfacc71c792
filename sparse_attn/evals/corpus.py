"""One long text out of files, folders or a ``datasets`` id."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from pydoc_data.topics import topics

from sparse_attn.evals.formats import MAX_TEXT_BYTES, records_in
from sparse_attn.evals.records import documents_in
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN, EmptyFile, NotText, standard_library_text

DATASET_CHARACTERS = 32 << 20  # a data set is streamed, and only its start is read

_LITTER = (".", "~$", "__MACOSX", "__pycache__", "desktop.ini", "Thumbs.db")
_DATASET_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_BESIDE_A_DESCRIPTION = ("state.json", "cache-*.arrow")  # from save_to_disk, and from maps over what it saved

_OnSkip = Callable[[str], object]


def _log_skip(reason: str) -> None:
    logging.getLogger(__name__).warning("skipped: %s", reason)


def read_files(
    paths: Sequence[Path],
    *,
    field: str | None = None,
    encoding: str | None = None,
    on_skip: _OnSkip = _log_skip,
) -> str:
    """Return the documents in these files and folders, joined by blank lines.

    Args:
        paths: Files, and folders to read with their subfolders.
        field: The field of a record that holds its text. Some file must have records.
        encoding: Of the files that are not Unicode.
        on_skip: Is told why a file was left out: it is empty, or it is in a folder and holds no text.

    Returns:
        The text, of up to ``MAX_TEXT_BYTES`` as UTF-8.
    """
    source = " and ".join(map(str, paths))
    return _join(_file_documents(paths, field, encoding, on_skip), source)


def read_dataset(name: str, *, field: str | None = None) -> str:
    """Return the first documents of a data set, joined by blank lines.

    Args:
        name: ``ID[:CONFIG[:SPLIT]]``, for ``datasets.load_dataset``.
        field: The field of a row that holds its text.

    Returns:
        The text, up to the document that reaches ``DATASET_CHARACTERS``.
    """
    try:
        from datasets import load_dataset
    except ImportError:
        raise ValueError("reading a data set needs the datasets package: pip install datasets") from None
    path, config, split = [*name.split(":", 2), "", ""][:3]
    documents: list[str] = []
    size = 0
    try:
        for record in load_dataset(path, config or None, split=split or "train", streaming=True):
            found = documents_in(record, field, "each row")
            documents += found
            size += sum(map(len, found))
            if size >= DATASET_CHARACTERS:
                break
    except Exception as error:  # of many types, from the hub, the file formats and their libraries
        raise ValueError(f"cannot read the data set {name}: {error}") from error
    return _join(documents, name)


def held_out_size(text: str) -> int:
    """Return how many characters at the end of ``text`` no gate is trained on."""
    return len(text) // 20


def default_held_out_text() -> str:
    """Return the end of Python's standard library, which distilling on the default text holds out."""
    text = standard_library_text()
    return text[-held_out_size(text) :]


def other_kind_of_text(length: int, *, is_default: bool) -> tuple[str, str]:
    """Return text unlike the user's, since a gate may be good on only prose or only code.

    It is Python's standard library, or Python's manual if the user's text is the default: that library.
    The first part is to train on, and the second to calibrate on with a sample of ``length`` tokens.
    """
    text = "\n".join(topics.values()) if is_default else standard_library_text()
    size = length * CHARACTERS_PER_TOKEN
    return text[:-size], text[-size:]


def _join(documents: Iterable[str], source: str) -> str:
    text = bytearray()  # a list would take far more room for short documents
    for document in filter(None, map(str.strip, documents)):
        if text:
            text += b"\n\n"
        text += document.encode(errors="replace")  # JSON can hold half a surrogate pair; tokenizers cannot
        if len(text) > MAX_TEXT_BYTES:
            raise ValueError(f"{source} is over the limit of {MAX_TEXT_BYTES:,} bytes of text; pass a part")
    if not text:
        raise ValueError(f"there is no text in {source}")
    return text.decode()


def _file_documents(
    paths: Sequence[Path], field: str | None, encoding: str | None, on_skip: _OnSkip
) -> Iterator[str]:
    files = [file for path in paths for file in _files_in(path, on_skip) if not _describes_dataset(file)]
    named = set(paths)
    has_fields = False
    for file in files:
        try:
            for value, place in records_in(file, field, encoding):
                has_fields |= isinstance(value, dict)
                yield from documents_in(value, field, f"{place} of {file}")
        except NotText as error:
            if len(files) == 1 or (file in named and not isinstance(error, EmptyFile)):
                raise
            on_skip(str(error))
    if field and not has_fields:
        raise ValueError(f"--field is {field!r}, but no file has records with that field; mend it or drop it")


def _describes_dataset(file: Path) -> bool:
    if any(fnmatch(file.name, pattern) for pattern in _BESIDE_A_DESCRIPTION):
        return file.with_name("dataset_info.json").exists()
    return file.name in _DATASET_DESCRIPTIONS


def _files_in(path: Path, on_skip: _OnSkip) -> list[Path]:
    """Return a folder's files in order. Links are followed, but not upwards or to a folder already read."""
    if not path.is_dir():
        return [path]
    files = []
    seen = set(path.resolve().parents)
    for name, subfolders, names in os.walk(path, onerror=lambda error: on_skip(str(error)), followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:
            subfolders.clear()
            continue
        seen.add(folder.resolve())
        subfolders[:] = sorted(subfolder for subfolder in subfolders if not subfolder.startswith(_LITTER))
        for file in (folder / name for name in names if not name.startswith(_LITTER)):
            if file.is_file():
                files.append(file)
            else:
                on_skip(f"{file} is a broken link or no regular file")
    return sorted(files)
