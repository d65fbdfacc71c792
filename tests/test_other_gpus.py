"""The portable backend's kernels compile for GPUs that no test runs on, and fit them. This needs no GPU."""

import json
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

tilelang = pytest.importorskip("tilelang")

import tilelang.language as T  # noqa: E402
from tilelang.contrib import nvcc  # noqa: E402

from tests.kernel_variants import samples  # noqa: E402

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SHARED_BYTES = {"sm_80": 163 << 10, "sm_89": 99 << 10, "sm_100a": 227 << 10}  # that a thread block may have
SAMPLES = samples(hopper=False).values()
# Shared memory does not depend on the GPU, so only the one with the least gets both samples of a kernel.
CASES = [
    *((own[0], "sm_80") for own in SAMPLES),
    *((variant, "sm_89") for own in SAMPLES for variant in own),
    *((own[-1], "sm_100a") for own in SAMPLES),
]

# ptxas refuses an instruction that the GPU lacks, but TileLang's headers put a trap in its place.
TRAP = re.compile(r"\b(?:trap|brkpt|__assertfail|vprintf)\b")
# The launchers align tensors to 16 bytes only.
ACCESS_OF_32_BYTES = re.compile(r"\b(?:ld|st)\.\S*(?:v8\.[a-z]32|v4\.[a-z]64)")


class Built(NamedTuple):
    ptx: str
    shared_bytes: int


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Compile as TileLang does, but keep the PTX and ptxas's report, which its cache does not hold."""

    def run(factory, arguments, arch):
        target = {"kind": "cuda", "arch": arch}
        monkeypatch.setenv("TILELANG_DEFAULT_TARGET", json.dumps(target))
        program = factory.func.orig_func(*arguments)  # get_tir would return a trace for another GPU
        configs = {**program.attrs.get("tilelang_pass_configs", {}), **factory.pass_configs}
        with tilelang.transform.PassContext(opt_level=3, config=configs), tilelang.tvm.target.Target(target):
            lowered = tilelang.lower(program, target)
        (tmp_path / "kernel.cu").write_text(lowered.kernel_source)
        flags = f"-arch={arch}", "--cubin", "--keep", "--resource-usage", *nvcc.default_compile_options()
        command = [nvcc.get_nvcc_compiler(), *flags, "kernel.cu"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        (kernel,) = lowered.device_mod.functions.values()
        static = sum(map(int, re.findall(r"(\d+) bytes smem", done.stderr)))
        dynamic = int(kernel.attrs.get("dyn_shared_memory_buf", 0))
        return Built((tmp_path / "kernel.ptx").read_text(), static + dynamic)

    return run


@pytest.mark.parametrize(("variant", "arch"), CASES, ids=str)
def test_a_portable_kernel_suits_the_gpu(build, variant, arch):
    built = build(variant.factory.jit, variant.constants, arch)
    assert built.shared_bytes <= SHARED_BYTES[arch]
    assert not TRAP.findall(built.ptx)
    assert not ACCESS_OF_32_BYTES.findall(built.ptx)


def unfit():
    @T.prim_func
    def main(x: T.Tensor((32, 8), T.float32), y: T.Tensor((32, 8), T.float32)):
        with T.Kernel(1, threads=32):
            fixed = T.alloc_shared((512,), T.float32, scope="shared")
            dynamic = T.alloc_shared((1024,), T.float32)
            codes, own = T.alloc_local((16,), T.float8_e4m3fn), T.alloc_local((8,), T.float32)
            lane = T.get_thread_binding()
            for i in T.vectorized(8):
                own[i] = x[lane, i]
            T.fill(codes, 1)
            operands = codes.data, 0, codes.data, 0, own.data, 0
            T.ptx_mma(T.float32, "m16n8k32", "row", "col", "e4m3", "e4m3", "fp32", *operands, T.bool(False))
            fixed[lane], dynamic[lane] = own[0], own[7]
            T.sync_threads()
            y[lane, 0] = fixed[31 - lane] + dynamic[31 - lane]

    return main


def test_the_checks_see_both_kinds_of_shared_memory_an_fp8_gemm_and_a_wide_load(build):
    factory = tilelang.jit(pass_configs={})(unfit)
    ampere, blackwell = (build(factory, (), arch) for arch in ("sm_80", "sm_100a"))
    assert ampere.shared_bytes == 4 * (512 + 1024)
    assert TRAP.search(ampere.ptx) and not TRAP.search(blackwell.ptx)
    assert ACCESS_OF_32_BYTES.search(blackwell.ptx)
