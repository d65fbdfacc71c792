"""Every kernel compiles, which needs nvcc and no GPU. TileLang's cache makes a rerun quick."""

import json
import shutil
from itertools import chain

import pytest

pytest.importorskip("tilelang")

from sparse_attn.tilelang_kernels.gate.sum_codes import sum_codes_kernel
from sparse_attn.tilelang_kernels.sparse_mla.list_slots import list_slots_kernel
from tests.kernel_variants import factories, listed, other_rows, samples

SAMPLES = samples(hopper=False) | samples(hopper=True)
# For each other format of rows, the first variant of each attention kernel.
OTHER_ROWS = {(v.name, v.constants[0]): v for v in [*other_rows(hopper=True)][::-1] if "sparse_mla" in v.name}
HOPPER_ONLY = ("wgmma", "tma_", "stmatrix_m8n8", "mbarrier", "warpgroup_")


def compiled_body(variant, arch, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", json.dumps({"kind": "cuda", "arch": arch}))
    return variant.factory.jit.get_kernel_source(*variant.constants).partition("__launch_bounds__")[2]


def test_every_kernel_is_in_a_launchers_list():
    assert {variant.factory for hopper in (False, True) for variant in listed(hopper)} == factories()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("variant", [*chain(*SAMPLES.values()), *OTHER_ROWS.values()], ids=repr)
def test_compiles_for_sm_90a(variant, monkeypatch):
    body = compiled_body(variant, "sm_90a", monkeypatch)
    assert body
    if "hopper" in variant.name:
        assert "wgmma" in body
    if "portable" in variant.name:
        assert not [word for word in HOPPER_ONLY if word in body]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
def test_only_gpus_that_have_dependent_launch_get_it(monkeypatch):
    assert "GridDependency" in compiled_body(sum_codes_kernel(32), "sm_90a", monkeypatch)
    assert "GridDependency" not in compiled_body(sum_codes_kernel(16), "sm_80", monkeypatch)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_kernel_keeps_its_test_for_an_absent_tensor(monkeypatch):
    assert "0 < start_count" in compiled_body(list_slots_kernel(), "sm_90a", monkeypatch)
