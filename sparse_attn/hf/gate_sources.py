"""What ``sparsify`` takes as a gate: an object, a path, a hub id, ``"keys"`` or ``"mean"``."""

import os
import re
from pathlib import Path

from transformers.utils import cached_file

from sparse_attn.gates import Gate, GateSpec, KeysGate, MeanGate, PlasGate, load_gate
from sparse_attn.gates.files import GATE_FILE, file_in
from sparse_attn.gates.pooled import PLAS_FILE

GateSource = Gate | str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def open_gate(source: GateSource, spec: GateSpec, default_budget: int) -> Gate:
    """Return the gate that ``source`` names, which fits ``spec``. Only our own files bring a budget."""
    if isinstance(source, Gate):
        gate = source
    elif not isinstance(source, str | os.PathLike):
        raise ValueError(
            f'gate must be a path, a hub id, a Gate, "keys" or "mean", got {type(source).__name__}'
        )
    elif source == "keys":
        gate = KeysGate(spec)
    elif source == "mean":
        gate = MeanGate(spec, budget=default_budget)
    elif _has_only_plas_weights(source):
        gate = PlasGate.load_plas(source, spec, budget=default_budget)
    else:
        gate = load_gate(_download(source) if isinstance(source, str) and _is_hub_id(source) else source)
    gate.check_fits(spec)
    return gate


def _has_only_plas_weights(path: str | os.PathLike[str]) -> bool:
    file = file_in(path, PLAS_FILE)
    return file.name == PLAS_FILE and file.is_file() and not (Path(path) / GATE_FILE).exists()


def _is_hub_id(source: str) -> bool:
    """``owner/name`` is one, unless ``owner`` is a folder here: then it is a path, perhaps mistyped."""
    path = Path(source)
    return bool(_HUB_ID.fullmatch(source)) and path.suffix != ".safetensors" and not path.parent.is_dir()


def _download(hub_id: str) -> str:
    try:
        return str(cached_file(hub_id, GATE_FILE))
    except OSError as error:
        raise ValueError(
            f"gate must be a path, or a hub repository that holds {GATE_FILE}, got {hub_id!r} ({error})"
        ) from error
