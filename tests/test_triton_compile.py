"""The kernels compile for GPUs that no test runs on, and fit them. This needs no GPU, and no toolkit."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import LlamaConfig

ROOT = Path(__file__).parents[1]
# What a thread block may have, from NVIDIA's programming guide and AMD's CDNA 3 reference.
SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100a": 227, "sm_120a": 99, "gfx942": 64}
TENSOR_MEMORY_COLUMNS = 512

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def python(*arguments, how="-m", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, how, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kernel_names(nsa=False):
    from sparse_attn import triton_kernels
    from sparse_attn.triton_kernels.runtime import Kernel

    found = pkgutil.iter_modules(triton_kernels.__path__, f"{triton_kernels.__name__}.")
    names = [module.name for module in found if (".nsa_" in module.name) == nsa]
    members = (vars(importlib.import_module(name)).items() for name in names)
    return {name for items in members for name, value in items if isinstance(value, Kernel)}


@pytest.mark.parametrize("arch", SHARED_KB)
def test_every_kernel_compiles_and_fits(arch):
    needs = json.loads(python("tests.triton.compile_for", arch).splitlines()[-1])
    assert {name for name, _, _ in needs} == kernel_names()
    assert not [need for need in needs if need[1] > SHARED_KB[arch] << 10 or need[2] > TENSOR_MEMORY_COLUMNS]


def test_a_dry_run_finds_the_kernels_of_any_later_call():
    said = python("tests.triton.launched", "gemma2", "deepseek_v4")
    for name, found in json.loads(said.splitlines()[-1]).items():
        assert found["later"] >= 10 and not found["missing"], name


def test_precompile_takes_an_nsa_layer(tmp_path):
    pytest.importorskip("tilelang")
    sizes = {"hidden_size": 64, "num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 32}
    (tmp_path / "nsa.json").write_text(json.dumps(sizes))
    # Without TileLang's compiler, which has tests of its own.
    start = "import sys, sparse_attn.cli as cli, sparse_attn.tilelang_kernels.runtime.precompile as tilelang"
    script = f"{start}; tilelang.build = lambda own: print(*(one.name for one in own)); sys.exit(cli.main())"
    flags = "--model", str(tmp_path / "nsa.json"), "--arch", "sm_120a", "--training"
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "SPARSE_ATTN_BACKEND": "portable"}
    said = python(script, "precompile", *flags, how="-c", **variables)
    assert {"block_attention_portable", "block_attention_backward", "topk"} <= set(said.split())
    built = {path.stem for path in tmp_path.glob("cache/*/*.cubin")}
    assert built == kernel_names(nsa=True)


def test_precompile_fills_tritons_cache_with_training_kernels_too(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
    LlamaConfig(num_hidden_layers=2, max_position_embeddings=200, **sizes).save_pretrained(tmp_path)
    flags = "--model", str(tmp_path), "--arch", "sm_120a", "--training"
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "CUDA_HOME": str(tmp_path)}  # without nvcc
    said = python("sparse_attn.cli", "precompile", *flags, **variables)
    built = [path.stem.removesuffix("_kernel") for path in tmp_path.glob("cache/*/*.cubin")]
    assert said.startswith(f"{len(built)} kernels are ready")
    assert {"key_codes", "block_scores", "topk", "block_attention", "block_attention_backward"} <= set(built)
