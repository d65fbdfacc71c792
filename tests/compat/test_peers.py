"""Each adapter beside the binary that it replaces, within the tolerances of that project's own tests."""

import math

import pytest
import torch

from bench import inputs, peers
from bench.accuracy import gap
from bench.inputs import SCALE, TOPK
from sparse_attn import ops
from sparse_attn.compat import deep_gemm, flash_mla, sglang
from tests.ops.conftest import needs_nvcc

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


def tenths(*shape):
    return (torch.randn(shape) / 10).bfloat16()


def assert_agree(ours, theirs, absolute, relative, cosine):
    """FlashMLA's rule: equal infinities, each element within either bound, and the whole within a third.

    That third is for one kernel against exact values, and the rounding errors of two kernels add.
    """
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    finite = theirs.isfinite()
    assert torch.equal(ours[~finite], theirs[~finite])
    ours, theirs = ours[finite].double(), theirs[finite].double()
    error = (ours - theirs).abs()
    assert ((error < absolute) | (error / (theirs.abs() + 1e-6) < relative)).all()
    assert gap(ours[None], theirs[None]) <= 2 * cosine


@pytest.mark.parametrize("options", [False, True])
def test_sparse_prefill(binary, options):
    sgl, indices = binary(peers.sgl_kernel), torch.randint(-50, 1050, (150, 1, 256)).int()
    indices[3] = -1
    extras = (3 * torch.randn(128), torch.randint(257, (150,)).int()) if options else (None, None)
    arguments = tenths(150, 128, 576), tenths(1000, 1, 576), indices, 0.5, 512, *extras
    (out, *ours), (their_out, *theirs) = (
        flash_mla.flash_mla_sparse_fwd(*arguments),
        sgl.sparse_prefill_fwd(*arguments),
    )
    assert_agree(out, their_out, 8e-4, 3.01 / 128, 7e-6)
    # Some builds return base 2, which 256 equal logits give away.
    probe = sgl.sparse_prefill_fwd(0 * arguments[0], arguments[1], 0 * indices, 0.5, 512, None, None)[2]
    to_natural, has_keys = math.log(256) / probe[0, 0].item(), ours[1].isfinite()
    assert to_natural == pytest.approx(1, rel=1e-5) or to_natural == pytest.approx(math.log(2), rel=1e-5)
    for own, other in zip(ours, theirs, strict=True):
        assert torch.equal(other.isfinite(), has_keys)
        assert_agree(own[has_keys], other[has_keys] * to_natural, 1e-6, 2.01 / 65536, 1e-7)


@pytest.mark.parametrize("sinks", [False, True])
def test_sparse_decode(binary, sinks):
    sgl, indices = binary(peers.sgl_kernel), torch.randint(-1, 1280, (2, 2, TOPK)).int()
    indices[1, 0] = -1
    q = torch.randn(2, 2, 128, 576).clamp(-1, 1).bfloat16()
    # FlashMLA rounds the scales to bfloat16, so its tests use powers of two.
    cache = ops.pack_kv(tenths(20, 64, 1, 576), scale_fmt="ue8m0").view(torch.float8_e4m3fn)
    sink = 7 + torch.randn(128) if sinks else None
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": indices, "attn_sink": sink}
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, *flash_mla.get_mla_metadata(), **options
    )
    theirs = sgl.sparse_decode_fwd(q, cache, indices, None, sink, None, None, None, None, None, 512, SCALE)
    assert_agree(out, theirs[0], 1e-3, 2.01 / 128, 5e-6)
    assert_agree(lse, theirs[1], 1e-6, 8.01 / 65536, 1e-7)


@pytest.mark.parametrize(("heads", "steps"), [(16, 1), (128, 2)])
def test_dense_decode(binary, heads, steps):
    sgl, q, cache = binary(peers.sgl_kernel), tenths(3, steps, heads, 576), tenths(96, 64, 1, 576)
    table, lengths = torch.randperm(96).int().view(3, 32), torch.tensor([2048, 65, 700]).int()
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, *flash_mla.get_mla_metadata(), SCALE, True
    )
    theirs = sgl.dense_decode_fwd(q, cache, 512, lengths, table, SCALE, True, None, None)
    assert_agree(out, theirs[0], 8e-4, 2.01 / 128, 5e-6)
    assert_agree(lse, theirs[1], 1e-6, 8.01 / 65536, 1e-7)


@needs_nvcc  # for DeepGEMM
def test_ragged_logits(binary):
    theirs, given = binary(peers.deep_gemm), inputs.windowed_indexer(128, 1024)
    arguments = given.q, (given.keys, given.key_scale), given.weights, given.ends // 3, given.ends, False
    assert_logits(
        deep_gemm.fp8_mqa_logits(*arguments), theirs.fp8_mqa_logits(*arguments), given.ends - given.ends // 3
    )


@needs_nvcc
def test_paged_logits(binary):
    theirs, given = binary(peers.deep_gemm), inputs.paged_indexer(3, 1024)
    lengths = torch.tensor([[1024], [65], [700]]).int()
    plans = [
        own.get_paged_mqa_logits_metadata(lengths, 64, theirs.get_num_sms()) for own in (deep_gemm, theirs)
    ]
    assert (plans[0].shape, plans[0].dtype) == (plans[1].shape, plans[1].dtype)
    arguments = given.q[:, None], given.pages, given.weights, lengths, given.page_table
    found = deep_gemm.fp8_paged_mqa_logits(*arguments, plans[0], 1024, False)
    assert_logits(found, theirs.fp8_paged_mqa_logits(*arguments, plans[1], 1024, False), lengths[:, 0])


def assert_logits(ours, theirs, lengths):
    inside = ours.isfinite()
    assert ours.shape == theirs.shape and inside.sum(1).tolist() == lengths.tolist()
    assert gap(ours[inside][None], theirs[inside][None]) <= 5e-6


@pytest.mark.parametrize("ragged", [False, True])
def test_top_k(binary, ragged):
    """SGLang's is exact on short rows of spread scores, so it shows the conventions."""
    sgl, score = binary(peers.sgl_kernel), (torch.randperm(4 * 6000).view(4, 6000) - 12000) / 100
    lengths, starts = (
        torch.tensor([5000, 2049, 2048, 9]).int(),
        torch.tensor([1000, 3, 0, 70]).int() if ragged else None,
    )
    requests = torch.tensor([0, 3, 4] if ragged else range(5)).int()
    table, (picks, slots) = (
        torch.randperm(20000).int().view(4, -1)[: len(requests) - 1],
        lengths.new_empty(2, 4, TOPK),
    )
    sgl.fast_topk(score, picks, lengths, starts)
    sgl.fast_topk_transform_fused(score, lengths, slots, table, requests, starts)
    assert torch.equal(sglang.fast_topk_v2(score, lengths, TOPK, starts).sort().values, picks.sort().values)
    ours = sglang.fast_topk_transform_fused(score, lengths, table, requests, TOPK, starts)
    assert torch.equal(ours.sort().values, slots.sort().values)


def test_act_quant(binary):
    """The binary is SGLang's CUDA quantiser, which multiplies by a reciprocal and may round a tie apart."""
    x = torch.randn(64, 512).bfloat16()
    (values, scales), theirs = sglang.act_quant(x), binary(lambda: peers.sglang_quant(x))()
    torch.testing.assert_close(scales, theirs[1], rtol=1e-6, atol=0)
    torch.testing.assert_close(values.float(), theirs[0].float(), rtol=2**-3, atol=2**-9)
    assert (values.float() != theirs[0].float()).float().mean() < 0.01
