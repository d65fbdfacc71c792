"""Making a gate of any kind from its file."""

import json
import os

import torch

from sparse_attn.gates.base import Gate
from sparse_attn.gates.curve import Curve
from sparse_attn.gates.files import GATE, GATE_FILE, damaged, file_in, read_weights
from sparse_attn.gates.keys import KeysGate
from sparse_attn.gates.mlp import MLPGate
from sparse_attn.gates.pooled import MeanGate, PlasGate
from sparse_attn.gates.spec import GateSpec

KINDS: dict[str, type[Gate]] = {gate.kind: gate for gate in (MLPGate, KeysGate, PlasGate, MeanGate)}


def load_gate(path: str | os.PathLike[str]) -> Gate:
    """Read a gate that ``Gate.save`` wrote.

    Args:
        path: The file, or its folder.

    Returns:
        The gate, in float32 on the CPU.
    """
    file = file_in(path, GATE_FILE)
    tensors, metadata, provenance = read_weights(file, GATE)
    if (kind := metadata.get("kind")) not in KINDS:
        raise ValueError(
            f"{file} must hold a gate of a kind in {list(KINDS)}, got {kind!r}; upgrade sparse-attn"
        )
    try:
        with torch.device("meta"):  # so that wrong sizes in the metadata allocate nothing
            gate = KINDS[kind](GateSpec(**json.loads(metadata["spec"])), **json.loads(metadata["options"]))
        gate.load_state_dict(tensors, assign=True)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(file, f"its metadata do not describe its weights ({error})", GATE) from error
    try:
        gate.curve = Curve(**json.loads(metadata["curve"])) if "curve" in metadata else None
    except (TypeError, ValueError) as error:
        raise damaged(file, f"its curve cannot be read ({error})", GATE) from error
    gate.provenance = provenance
    return gate
