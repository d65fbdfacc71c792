"""Every kernel compiles, which needs nvcc and no GPU. TileLang's cache makes a rerun quick."""

import importlib
import pkgutil
import shutil

import pytest
import torch

tilelang = pytest.importorskip("tilelang")

from sparse_attn import tilelang_kernels  # noqa: E402

BF16 = torch.bfloat16
KERNELS = {
    "act_quant_kernel": [(BF16, 128, True)],
    "block_attention_hopper_kernel": [(128, BF16, 64)],
    "block_attention_portable_kernel": [(64, torch.float16, 16, 1, True)],
    "block_scores_hopper_kernel": [(32, 64, 512)],
    "block_scores_portable_kernel": [(16, 16)],
    "block_union_kernel": [()],
    "index_scores_hopper_kernel": [(128, 64, 2, 4), (128, 32, 1, 1)],
    "index_scores_portable_kernel": [(128, 64)],
    "merge_attention_kernel": [(512, torch.float32, BF16, True)],
    "mlp_codes_kernel": [(128, 32, 32, BF16)],
    "pack_kv_kernel": [(BF16, False)],
    "rank_blocks_kernel": [(torch.float16,)],
    "sparse_mla_hopper_kernel": [(False, False, False), (True, True, True)],
    "sparse_mla_portable_kernel": [(False, False, False), (True, True, True)],
    "topk_kernel": [(512, 32)],
    "topk_short_kernel": [(32,)],
    "unpack_kv_kernel": [()],
}
HOPPER_ONLY = ("wgmma", "tma_", "stmatrix_m8n8", "mbarrier", "warpgroup_")


def factories():
    modules = (
        f"{tilelang_kernels.__name__}.{m.name}" for m in pkgutil.iter_modules(tilelang_kernels.__path__)
    )
    members = (vars(importlib.import_module(module)).items() for module in modules)
    return {name: value for items in members for name, value in items if name.endswith("_kernel")}


def test_no_kernel_is_left_out():
    assert set(factories()) == set(KERNELS)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("name", "arguments"), [(name, a) for name, cases in KERNELS.items() for a in cases])
def test_compiles_for_sm_90a(name, arguments):
    factory = factories()[name]
    kernel = tilelang.compile(
        factory.get_tir(*arguments),
        target={"kind": "cuda", "arch": "sm_90a"},
        pass_configs=factory.pass_configs,
    )
    body = kernel.get_kernel_source().partition("__launch_bounds__")[2]
    assert body
    if "hopper" in name:
        assert "wgmma" in body
    if "portable" in name:
        assert not [word for word in HOPPER_ONLY if word in body]
