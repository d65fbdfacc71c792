"""Index scores and top-k. Small integers make every sum exact, and many scores tie."""

import math

import pytest
import torch

from sparse_attn.ops import compat
from tests.triton.cases import FNUZ, FP8, assert_same_bits, both, integers, ints, spaced

SCRATCH_BYTES = "sparse_attn.triton_kernels.runtime.SCRATCH_BYTES"


def indexer(tokens, fp8=FP8):
    q, keys = integers(-2, 3, tokens, 13, 32).to(fp8), integers(-2, 3, 5, 48, 32).to(fp8)
    inputs = q, spaced(keys), spaced(integers(1, 3, 5, 48).float()), integers(-2, 3, tokens, 13).float()
    windows = {"starts": integers(-9, 140, tokens), "ends": integers(60, 220, tokens)}
    return inputs, windows | {"page_table": ints([3, -1, 0, 4], [1, 2, 5, 1])}


@pytest.mark.parametrize(("tokens", "fp8"), [(2, FP8), (10, FP8), (10, FNUZ)])
def test_index_scores(any_gpu, tokens, fp8):
    inputs, windows = indexer(tokens, fp8)
    torch.testing.assert_close(*both("index_scores", *inputs, **windows), rtol=0, atol=0)


def test_causal_scores_of_more_than_one_run_of_queries():
    (q, keys, scale, weights), _ = indexer(67)
    inputs, ends = (q, keys.flatten(0, 1), scale.flatten(), weights), torch.arange(90, 157).int()
    torch.testing.assert_close(*both("index_scores", *inputs, ends=ends), rtol=0, atol=0)


@pytest.mark.parametrize(("columns", "k"), [(1, 3), (300, 40), (1500, 1), (4500, 700), (17_001, 5000)])
def test_topk_is_exact(columns, k):
    scores = torch.randn(5, columns)
    scores[0, ::2] = -scores[0, ::2].abs()
    scores[0, 1::2] *= 1e-42  # subnormal
    scores[1], scores[2] = scores[1].round(), 0.0
    scores[2, ::2], scores[3, ::3], scores[3, 1::3], scores[3, 5::300] = -0.0, math.nan, -math.inf, math.inf
    windows = {"starts": ints(-5, 7, 0, 0, 9), "ends": ints(columns + 9, columns - 3, columns, k + 9, 3)}
    assert_same_bits(*both("topk", scores, k, **windows))


def test_mapped_topk(monkeypatch):
    inputs, sides = (torch.randn(3, 50), 9, ints(0, 4, 45), ints(50, 30, 50), ints(0, -9, 12)), []
    table = integers(-2, 999, 3, 60)
    for backend in ("triton", "reference"):
        monkeypatch.setattr(compat, "resolve_backend", lambda *_, own=backend: own)
        sides.append([compat.mapped_topk(*inputs, own) for own in (table, table[:1], None)])
    assert_same_bits(*sides)


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("candidates", [False, True])
def test_select_tokens_in_chunks(monkeypatch, slots, candidates):
    monkeypatch.setattr(SCRATCH_BYTES, 1400 if candidates else 3500)
    inputs, options = indexer(6)
    if candidates:
        options |= {"blocks": ints(0, 2, 4, 9, -1).repeat(6, 1), "block_size": 16}
    assert_same_bits(*both("select_tokens", *inputs, 20, slots=slots, **options))
