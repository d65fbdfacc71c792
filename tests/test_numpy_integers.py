"""A NumPy integer serves wherever a size or count does, and is kept as a Python ``int``."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from sparse_attn import SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates import BlockRange, FixedBudget, GateSpec, MLPGate, Phases, load_gate

SPEC = {"target": "gqa", "layers": [0, 1], "heads": 4, "groups": 2, "head_dim": 32, "scale": 0.25}
YARN = {"rope_type": "yarn", "rope_theta": 10000, "factor": 4, "original_max_position_embeddings": 64}


def as_numpy(value):
    if isinstance(value, dict):
        return {name: as_numpy(each) for name, each in value.items()}
    return value if isinstance(value, str) else np.array(value)[()]


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        (SparseMLAConfig, {"index_topk": 64, "index_head_dim": 64, "rope_parameters": YARN}),
        (SparseGQAConfig, {"hidden_size": 64, "head_dim": 96}),
        (GateSpec, SPEC),
        (FixedBudget, {"tokens": 256}),
        (BlockRange, {"left": 2, "right": 3}),
        (Phases, {"prefill": 256, "decode": 128}),
    ],
)
def test_a_record_holds_python_ints(record, fields):
    assert json.dumps(asdict(record(**as_numpy(fields)))) == json.dumps(asdict(record(**fields)))


def test_a_gate_made_from_numpy_sizes_is_saved_and_loaded(tmp_path):
    options = {"block_size": 32, "budget": 256, "width": 16, "query_hidden": 8, "key_hidden": 24}
    gate = MLPGate(GateSpec(**SPEC), dense_layers=np.array([1]), **as_numpy(options))
    loaded = load_gate(gate.save(tmp_path))
    assert {name: getattr(loaded, name) for name in options} == options
    assert loaded.dense_layers == (1,)


@pytest.mark.parametrize("value", [True, np.True_, np.float64(64)])
def test_a_bool_or_a_float_is_no_count(value):
    with pytest.raises(ValueError, match="budget must be a positive integer"):
        FixedBudget(value)
