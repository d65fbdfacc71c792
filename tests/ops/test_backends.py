"""Which backend a card gets, with and without SPARSE_ATTN_BACKEND."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from sparse_attn import ops
from sparse_attn.ops import dispatch


@pytest.mark.parametrize(
    ("major", "switch", "backend", "expected"),
    [
        (8, "auto", "auto", "portable"),
        (9, "auto", "auto", "hopper"),
        (10, "auto", "auto", "portable"),
        (9, "auto", "portable", "portable"),
        (9, "portable", "auto", "portable"),
        (9, "portable", "hopper", "hopper"),
        (9, "portable", "reference", "reference"),
    ],
)
def test_the_switch_changes_only_what_auto_means_on_a_card(monkeypatch, major, switch, backend, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(dispatch, "_SWITCH", switch)
    assert ops.resolve_backend("cuda", backend) == expected
    assert ops.resolve_backend("cpu") == "reference"


def test_a_bad_value_in_the_environment_is_named_by_the_first_op():
    script = "import torch; from sparse_attn import ops; print('imported'); ops.topk(torch.ones(1, 2), 1)"
    environment = os.environ | {"SPARSE_ATTN_BACKEND": "ampere"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert """SPARSE_ATTN_BACKEND must be "auto" or "portable", got 'ampere'; unset it""" in done.stderr


@pytest.mark.parametrize("major", [9, 11])  # MI300X and Radeon RX 7900
@pytest.mark.parametrize("backend", ["auto", "hopper", "portable"])
def test_an_amd_gpu_is_refused_with_the_way_out(monkeypatch, major, backend):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    with pytest.raises(ValueError, match=r'needs an NVIDIA GPU, got a ROCm build.*backend="reference"'):
        ops.resolve_backend("cuda", backend)
    assert ops.resolve_backend("cuda", "reference") == ops.resolve_backend("cpu") == "reference"
