"""Files of gates, indexers and checkpoints: safetensors with a format, a version and a checksum.

Readers pass over metadata that they do not know, so a new entry needs no new version.
"""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sparse_attn.outputs import staging

GATE_FILE = "gate.safetensors"
VERSION = 2


@dataclass(frozen=True)
class Format:
    """A kind of file."""

    noun: str
    article: str
    source: str  # how to come by such a file
    remedy: str = "download or distil it again"  # for a damaged one

    def __str__(self) -> str:
        return f"{self.article} {self.noun}"

    @property
    def name(self) -> str:
        return f"sparse_attn.{self.noun}"

    def matches(self, header: "Header") -> bool:
        return header.metadata.get("format") == self.name


GATE = Format(
    "gate", "a", "make one with `sparse-attn distill`, or read PLAS's weights with PlasGate.load_plas"
)


@dataclass(frozen=True)
class Provenance:
    """What a gate or indexers were made for, and how.

    Attributes:
        model: The model's hub id, or the name of its folder.
        fingerprint: A sample of the model's weights, by which ``sparsify`` refuses an unrelated model.
        training: The ``length``, ``steps``, ``batch`` and ``seed`` of the distillation, if there was one.
        quality: The ``device``, ``dtype`` and ``results`` of an evaluation, as in ``results.json``.
    """

    model: str
    fingerprint: dict[str, Any] = field(repr=False)
    training: dict[str, Any] | None = None
    quality: dict[str, Any] | None = None


@dataclass(frozen=True)
class Header:
    """What a safetensors file says of itself."""

    metadata: dict[str, str]
    names: list[str]


def write_weights(
    file: Path,
    weights: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    form: Format,
    provenance: Provenance | None,
) -> Path:
    """Write the weights of a gate or of indexers in bfloat16, over nothing but an earlier such file."""
    check_replaceable(file, str(form), form.matches)
    origin = {} if provenance is None else {"provenance": json.dumps(asdict(provenance))}
    return write_file(file, finite_weights(weights, torch.bfloat16, form), {**metadata, **origin}, form)


def read_weights(file: Path, form: Format) -> tuple[dict[str, Tensor], dict[str, str], Provenance | None]:
    """Return the float32 weights, the metadata and the provenance that ``write_weights`` stored."""
    tensors, metadata = read_file(file, form)
    if "provenance" not in metadata:
        return as_float32(tensors, file, form), metadata, None
    try:
        stored = json.loads(metadata["provenance"])
        provenance = Provenance(**{each.name: stored[each.name] for each in fields(Provenance)})
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file, f"its provenance cannot be read ({error})", form) from error
    return as_float32(tensors, file, form), metadata, provenance


def write_file(file: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], form: Format) -> Path:
    """Write ``tensors`` as they are, stamped with ``form``, the version and a checksum of everything."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stamped = {**metadata, "format": form.name, "version": str(VERSION)}
    return write_tensors(file, stored, stamped | {"crc32": _checksum(stored, stamped)})


def read_file(file: Path, form: Format) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and metadata of an intact file, in a version of ``form`` that this release knows."""
    tensors, metadata = read_tensors(file, form)
    if metadata.get("format") != form.name:
        raise ValueError(
            f"{file} must be {form} file, got safetensors of format {metadata.get('format')!r}; {form.source}"
        )
    version = metadata.get("version", "")
    if not version.isdecimal() or not int(version):
        raise damaged(file, f"its format version is {version!r}", form)
    if int(version) > VERSION:
        raise ValueError(
            f"{file} must have format version {VERSION}, got the newer {version}; upgrade sparse-attn"
        )
    if metadata.pop("crc32", None) != _checksum(tensors, metadata):
        raise damaged(file, "its contents do not match their checksum", form)
    return tensors, metadata


def write_tensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> Path:
    """Write a plain safetensors file, which is at all times the whole old or the whole new one."""
    with staging(file.parent) as scratch:
        (scratch / file.name).write_bytes(save(tensors, metadata))
    return file


def read_tensors(file: Path, form: Format) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the contents of a plain safetensors file, as copies that outlive it."""
    if not file.is_file():
        raise ValueError(f"{form} must be a .safetensors file or its folder, got no file at {file}")
    try:
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name).clone() for name in names}, opened.metadata() or {}
    except SafetensorError as error:
        raise damaged(file, str(error), form) from error


def read_header(file: Path) -> Header | None:
    """Return the header of ``file``, or None if it is no safetensors file."""
    try:
        with safe_open(file, "pt") as opened:
            return Header(opened.metadata() or {}, list(opened.keys()))
    except SafetensorError:
        return None


def check_replaceable(file: Path, kind: str, is_of_kind: Callable[[Header], bool]) -> None:
    """Refuse a ``file`` that holds anything but what a save of this ``kind`` means to replace."""
    if file.is_file() and file.stat().st_size:
        header = read_header(file)
        if header is None or not is_of_kind(header):
            raise ValueError(
                f"{file} must be new or {kind} file, got another kind of file; "
                "remove it, or save under another name"
            )


def finite_weights(weights: Mapping[str, Tensor], dtype: torch.dtype, form: Format) -> dict[str, Tensor]:
    """Return ``weights`` ready to be written in ``dtype``, or refuse them."""
    stored = {name: weight.detach().to("cpu", dtype).contiguous() for name, weight in weights.items()}
    if name := _first_not_finite(stored):
        raise ValueError(f"{form}'s weights must be finite, got NaN or inf in {name}; train it again")
    return stored


def as_float32(tensors: Mapping[str, Tensor], file: Path, form: Format) -> dict[str, Tensor]:
    """Return the ``tensors`` of ``file`` ready to be loaded, or refuse them."""
    weights = {name: tensor.float() for name, tensor in tensors.items()}
    if name := _first_not_finite(weights):
        raise damaged(file, f"{name} is not finite", form)
    return weights


def file_in(path: str | os.PathLike[str], name: str) -> Path:
    """Return ``path`` if it names a file, and else ``name`` in that folder."""
    path = Path(path)
    return path if path.suffix == ".safetensors" or path.is_file() else path / name


def damaged(file: Path, how: str, form: Format) -> ValueError:
    return ValueError(f"the {form.noun} file {file} is damaged: {how}; {form.remedy}")


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Return the CRC-32 of the metadata, the tensors' names and shapes, and their bytes."""
    crc = 0
    if metadata["version"] != "1":  # which covered the bytes alone
        layout = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
        crc = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(bytes_of(tensors[name]), crc)
    return f"{crc:08x}"
