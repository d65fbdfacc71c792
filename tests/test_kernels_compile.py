"""Every kernel compiles, which needs nvcc and no GPU. TileLang's cache makes a rerun quick."""

import importlib
import json
import pkgutil
import shutil

import pytest
import torch

tilelang = pytest.importorskip("tilelang")

from sparse_attn import tilelang_kernels  # noqa: E402

BF16 = torch.bfloat16
KERNELS = {
    "act_quant_kernel": [(BF16, 128, True)],
    "advance_kernel": [()],
    "block_attention_backward_kernel": [(128, BF16, 64, True, False), (64, torch.float16, 16, False, True)],
    "block_attention_hopper_kernel": [(128, BF16, 64, False), (128, BF16, 64, True)],
    "block_attention_portable_kernel": [(64, torch.float16, 16, 1, True, fp8) for fp8 in (False, True)],
    "block_scores_hopper_kernel": [(32, 64, 512)],
    "block_scores_portable_kernel": [(16, 16)],
    "block_union_kernel": [()],
    "candidates_kernel": [()],
    "head_sums_kernel": [(576, True, True), (128, False, False)],
    "index_scores_backward_kernel": [(128, False, False)],
    "index_scores_hopper_kernel": [(128, 64, 2, 4, True), (128, 32, 1, 1, False)],
    "index_scores_portable_kernel": [(128, 64)],
    "list_slots_kernel": [()],
    "merge_attention_kernel": [(512, torch.float32, BF16, 4), (512, torch.float32, BF16, 4, True)],
    "mlp_codes_kernel": [(128, 32, 32, BF16, torch.float32)],
    "order_lists_kernel": [()],
    "pack_kv_kernel": [(BF16, False)],
    "rank_blocks_kernel": [(torch.float16,)],
    "rotate_newest_kernel": [()],
    "softmax_shifts_kernel": [(512, BF16)],
    "sparse_mla_backward_kernel": [(True, False, False), (False, True, True)],
    "sparse_mla_hopper_kernel": [
        (False, True, False, 1),
        (True, False, True, 4),
        (False, False, False, 1, True, True),
    ],
    "sparse_mla_portable_kernel": [
        (False, False, False),
        (True, True, True),
        (False, False, False, True, True),
    ],
    "store_index_keys_kernel": [(128, BF16, BF16, False)],
    "store_latents_kernel": [(BF16, True)],
    "sum_codes_kernel": [(32,)],
    "topk_kernel": [(32, 1, False, False), (256, 4, True, True)],
    "topk_lists_kernel": [()],
    "unpack_kv_kernel": [()],
}
HOPPER_ONLY = ("wgmma", "tma_", "stmatrix_m8n8", "mbarrier", "warpgroup_")


def factories():
    modules = (
        f"{tilelang_kernels.__name__}.{m.name}" for m in pkgutil.iter_modules(tilelang_kernels.__path__)
    )
    members = (vars(importlib.import_module(module)).items() for module in modules)
    return {name: value for items in members for name, value in items if name.endswith("_kernel")}


def compiled_body(name, arguments, arch, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", json.dumps({"kind": "cuda", "arch": arch}))
    return factories()[name].get_kernel_source(*arguments).partition("__launch_bounds__")[2]


def test_no_kernel_is_left_out():
    assert set(factories()) == set(KERNELS)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("name", "arguments"), [(name, a) for name, cases in KERNELS.items() for a in cases])
def test_compiles_for_sm_90a(name, arguments, monkeypatch):
    body = compiled_body(name, arguments, "sm_90a", monkeypatch)
    assert body
    if "hopper" in name:
        assert "wgmma" in body
    if "portable" in name:
        assert not [word for word in HOPPER_ONLY if word in body]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
def test_only_cards_that_have_dependent_launch_get_it(monkeypatch):
    assert "GridDependency" in compiled_body("sum_codes_kernel", (32,), "sm_90a", monkeypatch)
    assert "GridDependency" not in compiled_body("topk_kernel", (256, 1, True, False), "sm_80", monkeypatch)
