import math

import pytest
import torch

from sparse_attn import ops
from sparse_attn.ops import compat, dispatch
from tests.triton.cases import (
    FNUZ,
    FP8,
    assert_attention,
    assert_gradients,
    assert_same_bits,
    both,
    gradients,
    integers,
    ints,
    normal,
    spaced,
)


def listing(heads, k, width=576):
    """Wild indices, a query without keys, and NaN in the row that none lists."""
    q, kv, indices = normal(heads, 3, width).transpose(0, 1), normal(48, width), integers(-9, 57, 3, k)
    kv[0], indices[1] = math.nan, -1
    indices[0, :2] = ints(2**31 - 1, -(2**31))
    return q, kv, indices.where(indices != 0, 1)


@pytest.mark.parametrize("fp8", [None, FP8, FNUZ])
def test_sparse_mla(any_gpu, fp8):
    q, kv, indices = listing(70, 75)
    kv = spaced(
        (kv if fp8 is None else ops.pack_kv(kv, dtype=fp8, backend="reference")).unflatten(0, (4, 12))
    )
    assert_attention(*both("sparse_mla", q, kv, indices, 0.07, splits=1))


@pytest.mark.parametrize(("splits", "scale", "logit_cap"), [(None, 0.07, 0.0), (5, -0.2, 3.0), (1, 0.0, 0.0)])
def test_splits_scales_and_caps(splits, scale, logit_cap):
    assert_attention(*both("sparse_mla", *listing(5, 130), scale, logit_cap=logit_cap, splits=splits))


@pytest.mark.parametrize("second_source", [False, True])
def test_logits_that_lie_far_from_the_first_ones(any_gpu, second_source):
    """By head, the last key is far below, within the headroom, just past it, and past float32's range."""
    q, kv = normal(3, 40, 160) / 8, normal(130, 160)
    q[..., 0], kv[:, 0], kv[-1, 0] = 0, 0, 1
    q[..., 1], kv[:, 1] = torch.tensor([-200, 200]).repeat(20), 1
    q[0, :2, 0], q[1, :3, 0] = torch.tensor([-300, 35]), torch.tensor([35, 45, 300])
    indices = torch.arange(130, dtype=torch.int32).repeat(3, 1)
    indices[2, :70] = -1
    extra = {"extra_kv": kv, "extra_indices": indices[:, 64:]} if second_source else {}
    own = indices[:, :64] if second_source else indices
    assert_attention(*both("sparse_mla", q, kv, own, 1.0, value_dim=128, splits=1, **extra))


@pytest.mark.parametrize(("width", "value_dim", "splits"), [(160, 128, 1), (256, 256, 3), (1088, 1024, 1)])
def test_other_widths_with_sinks_and_a_second_source(any_gpu, width, value_dim, splits):
    (q, kv, indices), (_, extra_kv, extra_indices) = listing(5, 20, width), listing(5, 70, width)
    options = {"sinks": torch.tensor([-math.inf, -3, 0, 3, 60]), "value_dim": value_dim, "splits": splits}
    options |= {"extra_kv": spaced(extra_kv), "extra_indices": extra_indices}
    assert_attention(*both("sparse_mla", q, kv, indices, 0.07, **options))


def test_deepseek_v4s_pages(any_gpu):
    rows = [normal(4, 12, 448).to(FP8), normal(4, 12, 64)]
    rows = torch.cat([part.view(torch.uint8) for part in rows], 2)
    exponents = integers(125, 128, 4, 12 * 8).to(torch.uint8)
    pages = spaced(torch.cat([rows.flatten(1), exponents], 1).view(4, 12, 584))
    q, _, indices = listing(70, 75, 512)
    assert_attention(*both("sparse_mla", q, pages, indices, 0.07))


def test_the_gradients_of_sinks():
    q, kv, indices = listing(5, 20, 160)
    for own in (indices, indices[:, :0]):
        sides = []
        for backend in ("triton", "reference"):
            sinks = torch.linspace(-2, 2, 5).requires_grad_()
            out, lse = ops.sparse_mla(q, kv, own, 0.07, value_dim=128, sinks=sinks, backend=backend)
            sides.append(torch.autograd.grad(out.sum() + lse.sum(), sinks))
        assert_gradients(*sides)


def test_a_long_list_is_read_to_its_last_entry():
    q, kv, indices = listing(5, 70)
    padded = torch.nn.functional.pad(indices, (0, 4100), value=-1)
    assert_attention(*both("sparse_mla", q, kv, padded, 0.07, splits=1))


def test_flashmlas_results(monkeypatch):
    inputs, sides = listing(5, 70), []
    for backend in ("triton", "reference"):
        monkeypatch.setattr("sparse_attn.ops.attention.resolve_backend", lambda *_, own=backend: own)
        sides.append(compat.marked_sparse_mla(*inputs, 0.07, 512, with_max_logits=True))
    assert_attention(*sides)
    torch.testing.assert_close(sides[0][2], sides[1][2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("packed", "interleaved"), [(False, True), (True, False)])
def test_dense_mla_rotates_the_newest_key(packed, interleaved):
    q, kv, angles = normal(4, 19, 576), normal(5, 12, 576), torch.rand(4, 32)
    kv = ops.pack_kv(kv, backend="reference") if packed else kv
    options = {"starts": ints(-3, 7, 20, 2), "ends": ints(99, 30, 9, 15), "interleaved": interleaved}
    options |= {"page_table": ints([3, -1, 0, 4], [1, 2, 5, 1]), "rope": (angles.cos(), angles.sin())}
    caches = kv.clone(), kv.clone()
    sides = zip(caches, ("triton", "reference"), strict=True)
    found, expected = (ops.dense_mla(q, own, 0.07, **options, backend=backend) for own, backend in sides)
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-6)
    torch.testing.assert_close(*(own.view(torch.bfloat16)[..., -64:] for own in caches))
    assert torch.equal(caches[0][..., :512], kv[..., :512])


def test_a_merge_skips_empty_parts():
    outs, lses = normal(37, 2, 3, 40), 30 * torch.randn(37, 2, 3)
    outs[::2], lses[::2], lses[:, 1, 1] = math.nan, -math.inf, -math.inf
    assert_attention(*both("merge_attention", outs, lses))


@pytest.mark.parametrize("logit_cap", [0.0, 2.0])
def test_gradients(any_gpu, logit_cap):
    q, kv, indices = listing(35, 40)
    arguments = (q, kv.unflatten(0, (4, 12))), indices, 0.07
    sides = (
        gradients("sparse_mla", side, *arguments, logit_cap=logit_cap) for side in ("triton", "reference")
    )
    assert_gradients(*sides)


def test_a_backward_pass_that_does_not_fit_the_gpu_is_refused():
    from sparse_attn.triton_kernels import runtime, sparse_mla_bwd

    with pytest.raises(
        NotImplementedError, match="width 1024 needs 136 KB of shared memory, and this GPU has 99"
    ):
        sparse_mla_bwd.choose_tiles(runtime.GPUS["sm_89"], 16, 1024)


def test_repeatable_gradients():
    q, kv, indices = listing(35, 40)
    expected = gradients("sparse_mla", "reference", (q, kv), indices, 0.07)
    torch.use_deterministic_algorithms(True)
    first, second = (gradients("sparse_mla", "triton", (q, kv), indices, 0.07) for _ in range(2))
    assert_gradients(first, expected)
    assert_same_bits(first, second)


@pytest.mark.parametrize("listed", [False, True])
def test_the_indexers_loss(listed):
    q, kv, indices = listing(19, 40)
    learners = normal(3, 70, 32), normal(48, 32), torch.randn(3, 70) / 40
    seen = {"indices": indices} if listed else {"starts": ints(1, 9, 30), "ends": ints(48, 9, 41)}
    sides = []
    for backend in ("triton", "reference"):
        leaves = [leaf.clone().requires_grad_() for leaf in learners]
        loss = ops.indexer_loss(*leaves, q, kv, 0.07, **seen, backend=backend)
        sides.append([loss, *torch.autograd.grad(loss, leaves)])
    assert_gradients(*sides)


def test_every_op_of_tilelangs_has_a_launcher():
    """But for the fused preprocessing, in whose place the layers run their PyTorch code, and NSA's."""
    from sparse_attn.triton_kernels import launchers

    theirs = {name for name, op in dispatch.KERNEL_OPS.items() if op.module.startswith("tilelang_kernels")}
    assert theirs - set(launchers.__all__) == {"store_latents", "store_index_keys", "backward_by_key"}
