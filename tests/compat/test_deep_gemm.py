import pytest
import torch

from sparse_attn.compat import deep_gemm

FP8 = torch.float8_e4m3fn


def small(*shape):
    """Small integers, whose sums are exact in every backend."""
    return torch.randint(-2, 3, shape).float()


def scores(q, keys, scales, weights):
    return (weights[:, None] * (q @ keys.T).relu()).sum(0) * scales


@pytest.mark.parametrize("max_seqlen_k", [0, 50])
def test_ragged_logits(on, monkeypatch, max_seqlen_k):
    monkeypatch.setattr(deep_gemm, "SCORES_AT_ONCE", 4 * 100)
    q, keys, scales, weights = small(5, 64, 128), small(100, 128), small(100), small(5, 64)
    windows = [(0, 50), (3, 40), (60, 60), (60, 100), (99, 100)]
    starts, ends = torch.tensor(windows).int().T
    found = deep_gemm.fp8_mqa_logits(
        q.to(FP8), (keys.to(FP8), scales), weights, starts, ends, True, max_seqlen_k
    )
    expected = torch.full((5, max_seqlen_k or 100), -torch.inf)
    for t, (start, end) in enumerate(windows):
        at = 0 if max_seqlen_k else start
        expected[t, at : at + end - start] = scores(q[t], keys, scales, weights[t])[start:end]
    assert torch.equal(found, expected)
    inputs = (q.to(FP8), None), (keys.to(FP8), scales), weights, starts, ends, True, max_seqlen_k
    assert torch.equal(deep_gemm.fp8_fp4_mqa_logits(*inputs), expected)
    assert torch.equal(deep_gemm.fp8_fp4_mqa_logits(*inputs, torch.bfloat16), expected.bfloat16())


@pytest.mark.parametrize("columns", [100, 192, 300])  # fewer than the table has, as many, and more
@pytest.mark.parametrize("lengths", [[[99, 100], [0, 1]], [100, 1]])
def test_paged_logits(on, lengths, columns):
    q, keys, scales, weights = small(2, 2, 64, 128), small(6, 64, 128), small(6, 64), small(4, 64)
    padded = torch.cat([part.view(torch.uint8).flatten(1) for part in (keys.to(FP8), scales, scales)], dim=1)
    cache, table = padded[:, : 64 * 132].unflatten(1, (64, 1, 132)), torch.randperm(6).int().view(2, 3)
    lengths = torch.tensor(lengths).int()
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
    assert plan.shape == (133, 2)
    found = deep_gemm.fp8_paged_mqa_logits(q.to(FP8), cache, weights, lengths, table, plan, columns)
    expected = torch.full((4, columns), -torch.inf)
    for t, length in enumerate([99, 100, 0, 1]):
        own = keys[table[t // 2]].flatten(0, 1), scales[table[t // 2]].flatten()
        expected[t, :length] = scores(q.flatten(0, 1)[t], *own, weights[t])[:length]
    assert torch.equal(found, expected)
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    inputs = (q.to(FP8), None), cache, weights, lengths, table, plan, columns, False
    assert torch.equal(deep_gemm.fp8_fp4_paged_mqa_logits(*inputs, torch.bfloat16), expected.bfloat16())


def test_what_is_not_served_is_refused():
    q, cache, ones = small(1, 1, 2, 128).to(FP8), torch.zeros(1, 64, 1, 264).byte(), torch.ones(1, 1).int()
    rest = small(1, 2), ones, ones, deep_gemm.get_paged_mqa_logits_metadata(ones, 64, 4), 64
    with pytest.raises(ValueError, match="indices must be None"):
        deep_gemm.get_paged_mqa_logits_metadata(ones, 64, 4, ones)
    with pytest.raises(ValueError, match="indices must be None"):
        deep_gemm.fp8_paged_mqa_logits(q, cache[..., :132].clone(), *rest, indices=ones)
    with pytest.raises(ValueError, match="kv_cache must have contiguous"):
        deep_gemm.fp8_paged_mqa_logits(q, cache[..., :132], *rest)
    with pytest.raises(ValueError, match="FP4 is not served"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, ones), cache[..., :132].clone(), *rest)
    with pytest.raises(ValueError, match="logits_dtype must be"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache[..., :132].clone(), *rest, False, torch.float16)
    with pytest.raises(ValueError, match="kv must be a pair"):
        deep_gemm.fp8_mqa_logits(q[0], q[0, 0], small(1, 2), ones[0], ones[0])
