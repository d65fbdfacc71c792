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


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kernel_names():
    from sparse_attn import triton_kernels
    from sparse_attn.triton_kernels.runtime import Kernel

    found = pkgutil.iter_modules(triton_kernels.__path__, f"{triton_kernels.__name__}.")
    names = [module.name for module in found if ".nsa_" not in module.name]  # tests/nsa compiles those
    members = (vars(importlib.import_module(name)).items() for name in names)
    return {name for items in members for name, value in items if isinstance(value, Kernel)}


@pytest.mark.parametrize("arch", SHARED_KB)
def test_every_kernel_compiles_and_fits(arch):
    needs = json.loads(python("tests.triton.compile_for", arch).splitlines()[-1])
    assert {name for name, _, _ in needs} == kernel_names()
    assert not [need for need in needs if need[1] > SHARED_KB[arch] << 10 or need[2] > TENSOR_MEMORY_COLUMNS]


def test_precompile_fills_tritons_cache_with_training_kernels_too(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
    LlamaConfig(num_hidden_layers=2, max_position_embeddings=200, **sizes).save_pretrained(tmp_path)
    flags = "--model", str(tmp_path), "--arch", "sm_120a", "--training"
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "CUDA_HOME": str(tmp_path)}  # without nvcc
    said = python("sparse_attn.cli", "precompile", *flags, **variables)
    built = [path.stem.removesuffix("_kernel") for path in tmp_path.glob("cache/*/*.cubin")]
    assert said.startswith(f"{len(built)} kernels are ready")
    assert {"key_codes", "block_scores", "topk", "block_attention", "block_attention_backward"} <= set(built)
