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
        (9, "triton", "auto", "triton"),
        (8, "auto", "triton", "triton"),
    ],
)
def test_the_switch_changes_only_what_auto_means_on_a_card(monkeypatch, major, switch, backend, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(dispatch, "_SWITCH", switch)
    monkeypatch.setattr(dispatch, "_HAS_NVCC", True)
    assert ops.resolve_backend("cuda", backend) == expected
    assert ops.resolve_backend("cpu") == "reference"


def test_a_bad_value_in_the_environment_is_named_by_the_first_op():
    script = "import torch; from sparse_attn import ops; print('imported'); ops.topk(torch.ones(1, 2), 1)"
    environment = os.environ | {"SPARSE_ATTN_BACKEND": "ampere"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert """SPARSE_ATTN_BACKEND must be "auto", "portable" or "triton", got 'ampere'""" in done.stderr


@pytest.mark.parametrize("major", [8, 9, 12])
def test_without_nvcc_auto_is_triton(monkeypatch, major):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(dispatch, "_SWITCH", "auto")
    monkeypatch.setattr(dispatch, "_HAS_NVCC", False)
    assert ops.resolve_backend("cuda") == "triton"


@pytest.mark.parametrize(
    ("switch", "backend"), [("auto", "hopper"), ("auto", "portable"), ("portable", "auto")]
)
def test_without_nvcc_tilelangs_backends_are_refused(monkeypatch, switch, backend):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9))
    monkeypatch.setattr(dispatch, "_SWITCH", switch)
    monkeypatch.setattr(dispatch, "_HAS_NVCC", False)
    with pytest.raises(ValueError, match="needs TileLang and nvcc"):
        ops.resolve_backend("cuda", backend)


@pytest.mark.parametrize("where", ["CUDA_HOME", "CUDA_PATH", "PATH", "an empty CUDA_HOME", "nowhere"])
def test_nvcc_is_found_where_tilelang_finds_it(monkeypatch, tmp_path, where):
    find_cuda_home = pytest.importorskip("tilelang.env", exc_type=ImportError)._find_cuda_home
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "" if where == "nowhere" else str(tmp_path / "bin"))
    if "CUDA" in where:
        monkeypatch.setenv(where.split()[-1], str(tmp_path / "bin" if "empty" in where else tmp_path))
    home = find_cuda_home()
    assert dispatch.has_nvcc() == bool(home and os.path.exists(f"{home}/bin/nvcc"))
    assert where == "nowhere" or dispatch.has_nvcc() == ("empty" not in where)


@pytest.mark.parametrize("major", [9, 11])  # MI300X and Radeon RX 7900
def test_an_amd_gpu_gets_triton(monkeypatch, major):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(dispatch, "_SWITCH", "auto")
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    assert ops.resolve_backend("cuda") == ops.resolve_backend("cuda", "triton") == "triton"
    for backend in ("hopper", "portable"):
        with pytest.raises(ValueError, match=r'needs an NVIDIA GPU, got a ROCm build.*backend="triton"'):
            ops.resolve_backend("cuda", backend)
    assert ops.resolve_backend("cuda", "reference") == ops.resolve_backend("cpu") == "reference"


def test_tilelangs_kernels_refuse_amds_fp8(monkeypatch):
    monkeypatch.setattr(ops.quantization, "resolve_backend", lambda *_: "portable")
    with pytest.raises(
        ValueError, match=r'does not serve results in torch\.float8_e4m3fnuz; pass backend="triton"'
    ):
        ops.act_quant(torch.ones(2, 128), dtype=torch.float8_e4m3fnuz)
