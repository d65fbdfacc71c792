"""Sizes at which memory matters, and offsets pass 2^31."""

import pytest
import torch

from sparse_attn import ops, reference

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    with torch.device("cuda"):
        yield
    torch.cuda.empty_cache()


def indexer_inputs(tokens, heads, keys):
    q, k = torch.randn(tokens, heads, 128).to(FP8), torch.randn(keys, 128).to(FP8)
    return q, k, torch.rand(keys) + 0.5, torch.randn(tokens, heads)


def assert_near(found, expected):
    """Within bfloat16's rounding, which also covers the FP8 GEMM's."""
    assert (found.float() - expected.float()).norm() < 2**-7 * expected.float().norm()


def test_selection_never_holds_the_score_matrix(kernel):
    q, keys, key_scale, weights = indexer_inputs(8192, 64, 131072)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    picks = ops.select_tokens(q, keys, key_scale, weights, 2048, backend=kernel)
    assert torch.cuda.max_memory_allocated() - before < 0.7 * 2**30  # of 4 GiB
    scores = ops.index_scores(q[::501], keys, key_scale, weights[::501], backend=kernel)
    assert torch.equal(picks[::501], reference.topk(scores, 2048))


def test_scores_past_2_31(kernel):
    q, keys, key_scale, weights = indexer_inputs(2056, 16, 2**20)
    scores = ops.index_scores(q, keys, key_scale, weights, backend=kernel)
    assert_near(scores[-8:], reference.index_scores(q[-8:], keys, key_scale, weights[-8:]))
    assert torch.equal(ops.topk(scores, 2048)[-8:], reference.topk(scores[-8:], 2048))


def test_index_pages_past_2_31(kernel):
    q, keys, key_scale, weights = indexer_inputs(1, 16, 64)
    pool, pool_scale = torch.empty(270_000, 64, 128, dtype=FP8), torch.empty(270_000, 64)
    pool[-1], pool_scale[-1] = keys, key_scale
    table = torch.tensor([269_999], dtype=torch.int32)
    scores = ops.index_scores(q, pool, pool_scale, weights, page_table=table, backend=kernel)
    assert_near(scores, reference.index_scores(q, keys, key_scale, weights))


def test_cache_slots_past_2_31(kernel):
    kv = torch.randn(3_300_032, 576, dtype=torch.bfloat16)
    packed = ops.pack_kv(kv)
    assert torch.equal(packed[-32:].cpu(), reference.pack_kv(kv[-32:].cpu()))
    del kv
    assert torch.equal(ops.unpack_kv(packed)[-32:], reference.unpack_kv(packed[-32:]))
    q, indices = torch.randn(1, 64, 576).bfloat16(), torch.arange(3_299_968, 3_300_032).int()[None]
    out, _ = ops.sparse_mla(q, packed.view(-1, 64, 656), indices, 0.1, backend=kernel)
    assert_near(out, reference.sparse_mla(q, packed, indices, 0.1)[0])


def test_queries_past_2_31(kernel):
    q, kv = torch.randn(29200, 128, 576, dtype=torch.bfloat16), torch.randn(500, 576).bfloat16()
    indices = torch.randint(500, (29200, 64), dtype=torch.int32)
    out, lse = ops.sparse_mla(q, kv, indices, 0.1, backend=kernel)
    expected_out, expected_lse = reference.sparse_mla(q[-8:], kv, indices[-8:], 0.1)
    assert_near(out[-8:], expected_out)
    torch.testing.assert_close(lse[-8:], expected_lse, rtol=1e-4, atol=1e-4)
    del out
    assert torch.equal(
        ops.act_quant(q.view(-1, 1152))[1][-8:], reference.act_quant(q[-1].view(-1, 1152))[1][-8:]
    )
