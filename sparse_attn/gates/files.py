"""The gate file: safetensors, whose metadata say what the gate is and which models it fits."""

import json
import os
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sparse_attn.gates.spec import GateSpec

GATE_FILE = "gate.safetensors"
FORMAT = "sparse_attn.gate"
VERSION = 1


def write_gate(
    path: str | os.PathLike[str],
    kind: str,
    spec: GateSpec,
    options: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
) -> Path:
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "kind": kind,
        "spec": json.dumps(asdict(spec)),
        "options": json.dumps(options),
        "crc32": _checksum(tensors),
    }
    return write_tensors(file_in(path, GATE_FILE), tensors, metadata)


def read_gate(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and metadata of an intact gate file in a format that this release knows."""
    tensors, metadata = read_tensors(file)
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{file} must be a gate file, got safetensors of format {metadata.get('format')!r}; "
            "make one with `sparse-attn distill`, or read PLAS's weights with PlasGate.load_plas"
        )
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"{file} must have format version {VERSION}, got the newer {version}; upgrade sparse-attn"
        )
    if version != str(VERSION):
        raise damaged(file, f"its format version is {version!r}")
    if metadata.get("crc32") != _checksum(tensors):
        raise damaged(file, "its weights do not match their checksum")
    return tensors, metadata


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> Path:
    """Write ``tensors`` in bfloat16, so that ``file`` is at all times the whole old or the whole new one."""
    stored = {name: _as_stored(tensor) for name, tensor in tensors.items()}
    if name := _first_not_finite(stored):
        raise ValueError(f"a gate's weights must be finite, got NaN or inf in {name}; train it again")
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


def read_tensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not file.is_file():
        raise ValueError(f"a gate must be a .safetensors file or its folder, got no file at {file}")
    try:
        with safe_open(file, "pt") as opened:
            names, metadata = opened.keys(), opened.metadata() or {}
            tensors = {name: opened.get_tensor(name).to(torch.float32, copy=True) for name in names}
    except SafetensorError as error:
        raise damaged(file, str(error)) from error
    if name := _first_not_finite(tensors):
        raise damaged(file, f"{name} is not finite")
    return tensors, metadata


def file_in(path: str | os.PathLike[str], name: str) -> Path:
    """Return ``path`` if it names a file, and else ``name`` in that folder."""
    path = Path(path)
    return path if path.suffix == ".safetensors" or path.is_file() else path / name


def damaged(file: Path, how: str) -> ValueError:
    return ValueError(f"the gate file {file} is damaged: {how}; download or distil it again")


def _as_stored(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.bfloat16).contiguous()


def _first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(_as_stored(tensors[name]).view(torch.int16).numpy().data, crc)
    return f"{crc:08x}"
