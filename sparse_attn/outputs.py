"""Writing files so that they appear whole or not at all, and never in the place of someone else's.

Every file that the package saves goes through ``staging``. A command adds ``RunFolder``, which knows the
files that its run wrote.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

MANIFEST = "sparse-attn-files.json"
INHERITED_SUFFIX = ".v1"
_LONGEST_LINE = 1 << 24  # bytes; more of a file's first line is not read
_LOCK = ".sparse-attn.lock"
_SCRATCH_PREFIX = ".sparse-attn-partial-"


@contextmanager
def staging(folder: Path, *, supersedes: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty scratch folder, whose files move into ``folder`` if the block ends without an error.

    An error leaves the old files as they were. Not even a kill leaves old files beside new ones.

    Args:
        folder: Where the files belong. It is made if it is missing.
        supersedes: Glob patterns of files that belong together, such as shards. If a new file matches one,
            all the old ones go.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _scratch(folder) as scratch, _scratch(folder) as old:
        yield scratch
        arrivals = _arrivals(scratch, folder)
        for file, target in arrivals:
            if target.is_dir():
                raise ValueError(f"{target} must be free for a file, got a folder there; move it away")
            with file.open("r+b") as written:
                os.fsync(written.fileno())
            target.parent.mkdir(parents=True, exist_ok=True)
        leaving = _superseded(scratch, folder, supersedes)
        if len(arrivals) > 1:  # a single file replaces its target in one step
            leaving |= {target for _, target in arrivals if os.path.lexists(target)}
        _move_all([(file, old / str(number)) for number, file in enumerate(leaving)] + arrivals)


@dataclass
class _Entry:
    """What the manifest knows of one file."""

    run: str
    sha256: list[str] = field(default_factory=list)  # before and after a write, as a kill may leave either
    inherited: bool = False


class RunFolder:
    """The folder of one run, which replaces only the files that it wrote and that nobody has changed.

    A manifest in the folder holds each file's run and digest. Runs may share a folder if their files differ.
    Paths and glob patterns are relative to the folder, and a subfolder stands for the files in it.

    Args:
        path: The folder.
        run: A name that is the same whenever this run is repeated or resumed, and no other run's.
    """

    def __init__(self, path: Path, run: str) -> None:
        self.path = path
        self.run = run

    def check(self, patterns: Iterable[str]) -> None:
        """Raise ``ValueError`` if a file that matches is not this run's to replace."""
        self._check(_files_in(self.path, patterns))

    def check_unchanged(self, subfolder: str) -> None:
        """Raise ``ValueError`` if a file that this run recorded in ``subfolder`` has changed."""
        entries = self._read()
        self._check(file for file in _files_in(self.path, [subfolder]) if self._name(file) in entries)

    @contextmanager
    def write(self, subfolder: str = "", *, supersedes: Sequence[str] = ()) -> Iterator[Path]:
        """Like ``staging``, but refuse to replace what ``check`` would, and record the new files."""
        folder = self.path / subfolder
        with staging(folder, supersedes=supersedes) as scratch:
            yield scratch
            arrivals = _arrivals(scratch, folder)
            old = {target for _, target in arrivals if os.path.lexists(target)}
            before = self._release(old | _superseded(scratch, folder, supersedes))
            self._update(
                {
                    self._name(target): _Entry(self.run, [*before.get(target, ()), digest(file)])
                    for file, target in arrivals
                }
            )

    def record(self, subfolder: str) -> None:
        """Record the files that another library has just written into ``subfolder`` for this run."""
        written = _files_in(self.path, [subfolder])
        self._update({self._name(file): _Entry(self.run, [digest(file)]) for file in written})

    def inherit(self, patterns: Iterable[str]) -> None:
        """Take on the files of a run from before manifests.

        Nobody can tell whether they have been changed, so each is renamed and kept when its successor comes.
        """
        names = {self._name(file) for file in _files_in(self.path, patterns)} - self._read().keys()
        self._update({name: _Entry(self.run, inherited=True) for name in names})

    def remove(self, subfolder: str) -> None:
        """Remove this run's unchanged files from ``subfolder``, and the folders that this leaves empty."""
        entries = self._read()
        for file in _files_in(self.path, [subfolder]):
            entry = entries.get(self._name(file))
            if entry is not None and entry.run == self.run and digest(file) in entry.sha256:
                file.unlink()
        for folder, _, _ in os.walk(self.path / subfolder, topdown=False):
            if not os.listdir(folder):
                os.rmdir(folder)

    def _check(self, files: Iterable[Path]) -> dict[Path, list[str]]:
        """Raise unless all ``files`` are this run's. Return each one's digest, or none if it is inherited."""
        entries = self._read()
        digests = {}
        for file in files:
            entry = entries.get(self._name(file))
            if entry is None or entry.run != self.run or not file.is_file():
                raise _in_the_way(file, "would be replaced, and this run did not write it")
            if entry.inherited and os.path.lexists(_kept(file)):
                raise _in_the_way(_kept(file), "would be replaced, and this run did not write it")
            digests[file] = [] if entry.inherited else [digest(file)]
            if not set(digests[file]) <= set(entry.sha256):
                raise _in_the_way(file, "has been changed since this run wrote it")
        return digests

    def _release(self, files: Iterable[Path]) -> dict[Path, list[str]]:
        """Like ``_check``, and then rename the inherited files, so that none is lost if ``files`` go."""
        digests = self._check(files)
        for file, known in digests.items():
            if not known:
                file.rename(_kept(file))
        return digests

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def _read(self) -> dict[str, _Entry]:
        file = self.path / MANIFEST
        if not file.exists():
            return {}
        try:
            return {name: _Entry(**entry) for name, entry in json.loads(file.read_bytes())["files"].items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"{file} is damaged, or not a list of a run's files; move it away") from None

    def _update(self, changes: dict[str, _Entry]) -> None:
        entries = self._read()
        present = {name: entry for name, entry in entries.items() if (self.path / name).exists()}
        files = {name: asdict(entry) for name, entry in (present | changes).items()}
        with staging(self.path) as scratch:
            (scratch / MANIFEST).write_text(json.dumps({"files": files}, indent=1) + "\n", encoding="utf-8")


@contextmanager
def locked(folder: Path, subfolders: Sequence[str] = ()) -> Iterator[None]:
    """Keep other runs out of ``folder``, and clear what killed ones left in it and its ``subfolders``."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another run is writing to {folder}; wait, or choose another folder") from None
    pattern = f"{_SCRATCH_PREFIX}*"
    with lock:
        for abandoned in [path for name in ("", *subfolders) for path in (folder / name).glob(pattern)]:
            shutil.rmtree(abandoned)
        yield


def append_json_lines(path: Path) -> TextIO:
    """Open a JSON Lines file to append to. Any other file is refused, as more lines would spoil it."""
    if path.is_file() and path.stat().st_size:
        with path.open("a+b") as file:
            file.seek(0)
            if not _is_json_line(file.readline(_LONGEST_LINE)):
                raise ValueError(f"{path} must be a new file or JSON Lines, got another kind of file")
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # an editor may leave it out
                file.write(b"\n")
    return path.open("a", encoding="utf-8")


def digest(file: Path) -> str:
    """Return the SHA-256 of a file's contents."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _is_json_line(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder in ``folder``, and so on its file system. Its name ends like that folder's."""
    with tempfile.TemporaryDirectory(f"-{folder.name[-32:]}", _SCRATCH_PREFIX, folder) as name:
        yield Path(name)


def _arrivals(scratch: Path, folder: Path) -> list[tuple[Path, Path]]:
    """Return each file in ``scratch`` with its place in ``folder``."""
    return [(file, folder / file.relative_to(scratch)) for file in _files_in(scratch, ["*"])]


def _superseded(scratch: Path, folder: Path, patterns: Sequence[str]) -> set[Path]:
    return set(_files_in(folder, patterns)) if _files_in(scratch, patterns) else set()


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    done = []
    try:
        for source, target in moves:
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise


def _files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the files and links that match, or that lie in a subfolder that does."""
    matches = {match for pattern in patterns for match in folder.glob(pattern)}
    inside = {path for match in matches if match.is_dir() for path in match.rglob("*")}
    return sorted(path for path in matches | inside if not path.is_dir())


def _kept(inherited: Path) -> Path:
    return inherited.with_name(inherited.name + INHERITED_SUFFIX)


def _in_the_way(file: Path, reason: str) -> ValueError:
    return ValueError(f"{file} {reason}; move it away, or choose another folder")
