"""Files of gates and indexers: safetensors, whose metadata say what they hold and which models it fits."""

import json
import os
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sparse_attn.gates.spec import GateSpec

GATE_FILE = "gate.safetensors"
VERSION = 1


@dataclass(frozen=True)
class Format:
    noun: str
    article: str
    source: str  # how to come by such a file

    def __str__(self) -> str:
        return f"{self.article} {self.noun}"

    @property
    def name(self) -> str:
        return f"sparse_attn.{self.noun}"


GATE = Format(
    "gate", "a", "make one with `sparse-attn distill`, or read PLAS's weights with PlasGate.load_plas"
)


def write_gate(
    path: str | os.PathLike[str],
    kind: str,
    spec: GateSpec,
    options: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
) -> Path:
    metadata = {"kind": kind, "spec": json.dumps(asdict(spec)), "options": json.dumps(options)}
    return write_file(file_in(path, GATE_FILE), tensors, metadata, GATE)


def write_file(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], form: Format) -> Path:
    stamp = {"format": form.name, "version": str(VERSION), "crc32": _checksum(tensors)}
    return write_tensors(file, tensors, stamp | metadata, form)


def read_file(file: Path, form: Format) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and metadata of an intact file, in a version of ``form`` that this release knows."""
    tensors, metadata = read_tensors(file, form)
    if metadata.get("format") != form.name:
        raise ValueError(
            f"{file} must be {form} file, got safetensors of format {metadata.get('format')!r}; {form.source}"
        )
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"{file} must have format version {VERSION}, got the newer {version}; upgrade sparse-attn"
        )
    if version != str(VERSION):
        raise damaged(file, f"its format version is {version!r}", form)
    if metadata.get("crc32") != _checksum(tensors):
        raise damaged(file, "its weights do not match their checksum", form)
    return tensors, metadata


def write_tensors(
    file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None, form: Format = GATE
) -> Path:
    """Write ``tensors`` in bfloat16, so that ``file`` is at all times the whole old or the whole new one."""
    stored = {name: _as_stored(tensor) for name, tensor in tensors.items()}
    if name := _first_not_finite(stored):
        raise ValueError(f"{form}'s weights must be finite, got NaN or inf in {name}; train it again")
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{file.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as stream:
            stream.write(save(stored, metadata))
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
    return file


def read_tensors(file: Path, form: Format = GATE) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not file.is_file():
        raise ValueError(f"{form} must be a .safetensors file or its folder, got no file at {file}")
    try:
        with safe_open(file, "pt") as opened:
            names, metadata = opened.keys(), opened.metadata() or {}
            tensors = {name: opened.get_tensor(name).to(torch.float32, copy=True) for name in names}
    except SafetensorError as error:
        raise damaged(file, str(error), form) from error
    if name := _first_not_finite(tensors):
        raise damaged(file, f"{name} is not finite", form)
    return tensors, metadata


def file_in(path: str | os.PathLike[str], name: str) -> Path:
    """Return ``path`` if it names a file, and else ``name`` in that folder."""
    path = Path(path)
    return path if path.suffix == ".safetensors" or path.is_file() else path / name


def damaged(file: Path, how: str, form: Format = GATE) -> ValueError:
    return ValueError(f"the {form.noun} file {file} is damaged: {how}; download or distil it again")


def _as_stored(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.bfloat16).contiguous()


def _first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(_as_stored(tensors[name]).view(torch.int16).numpy().data, crc)
    return f"{crc:08x}"
