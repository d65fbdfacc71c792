import subprocess
import sys
from pathlib import Path

import pytest

import sparse_attn
from sparse_attn import SparseMLAConfig

PLAIN = {"rope_type": "default", "rope_theta": 10000.0}


def test_importing_the_package_loads_no_compiler_and_no_transformers():
    script = "import sys, sparse_attn; print({'tilelang', 'triton', 'transformers'} & set(sys.modules))"
    root = Path(sparse_attn.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr


def test_softmax_scale_has_the_yarn_correction():
    assert SparseMLAConfig().softmax_scale == pytest.approx(0.135234, abs=1e-6)
    assert SparseMLAConfig(rope_parameters=PLAIN).softmax_scale == 192**-0.5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"index_topk": 0}, "index_topk must be a positive integer, got 0"),
        ({"hidden_size": 64.0}, "hidden_size must be a positive integer"),
        ({"qk_rope_head_dim": 63}, "must be even"),
        ({"index_head_dim": 96}, "power of two"),
        ({"index_head_dim": 32}, "at least qk_rope_head_dim"),
        ({"rope_parameters": PLAIN | {"rope_type": "llama3"}}, "rope_type.*llama3"),
        ({"rope_parameters": PLAIN | {"rope_type": "yarn"}}, "factor"),
        ({"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        SparseMLAConfig(**fields)
