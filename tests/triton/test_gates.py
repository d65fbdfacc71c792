import math

import pytest
import torch

from sparse_attn import ops
from sparse_attn.ops.blocks import store_mlp_codes
from sparse_attn.ops.dispatch import kernel_for
from sparse_attn.ops.keys import store_key_codes
from tests.triton.cases import FNUZ, FP8, assert_same_bits, both, integers, ints, normal, spaced

SLOTS = [11, -1, 0, 4, 3]


def windows(queries):
    """Two sequences in pages of 48, of which one is missing. The second holds two documents."""
    ends = torch.cat([torch.arange(last - queries, last) + 1 for last in (288, 100)]).int()
    starts = torch.where(torch.arange(2 * queries) < queries * 3 // 2, 3, 21).int()
    return {"starts": starts, "ends": ends, "page_table": ints([3, -1, 0, 4, 2, 1], [1, 2, 0, 9, 9, 9])}


def heads_first(pages):
    return pages.transpose(1, 2).contiguous().transpose(1, 2)


@pytest.mark.parametrize(
    ("queries", "heads", "width", "block_size", "fp8"),
    [(1, 6, 16, 16, FP8), (45, 6, 32, 128, FNUZ), (90, 12, 32, 16, FP8)],
)
def test_block_scores(any_gpu, queries, heads, width, block_size, fp8):
    q, codes = integers(-3, 4, 2 * queries, heads, width).to(fp8), integers(-3, 4, 5, 48, 2, width).to(fp8)
    found, expected = both("block_scores", q, heads_first(codes), block_size, **windows(queries))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_every_code_scores_its_value(any_gpu):
    codes = torch.zeros(257 * 16, 1, 16, dtype=torch.uint8)
    codes[:, 0, 3] = torch.arange(len(codes)) // 16 % 256
    values = codes[:-16:16, 0, 3].view(FP8).float()
    q = torch.eye(16)[None, 3:4].to(FP8)
    found = ops.block_scores(q, codes.view(FP8), 16, backend="triton")[0, 0, :256].float()
    assert torch.equal(found[~values.isnan()], values[~values.isnan()])


def test_a_group_of_more_heads_than_a_tile():
    q, codes = integers(-3, 4, 2, 130, 64).to(FP8), integers(-3, 4, 200, 1, 64).to(FP8)
    torch.testing.assert_close(*both("block_scores", q, codes, 64), rtol=0, atol=0)


@pytest.mark.parametrize("width", [16, 80, 128, 576])
def test_key_codes(width):
    keys = normal(2, 5, width).transpose(0, 1) * torch.logspace(-3, 2, 5)[:, None, None].bfloat16()
    (found,), (expected,) = both("key_codes", keys)
    assert (found != expected).float().mean() < 0.01  # a tie may round the other way
    pages = heads_first(found.new_full((3, 4, *found.shape[1:]), 7))
    stored, slots = pages.flatten(0, 1).clone(), torch.tensor(SLOTS)
    stored[slots[slots >= 0]] = found[slots >= 0]
    store_key_codes(keys, slots, pages, "triton")
    assert torch.equal(pages.flatten(0, 1), stored)


@pytest.mark.parametrize(("queries", "width"), [(1, 80), (9, 64)])
def test_key_scores(any_gpu, monkeypatch, queries, width):
    monkeypatch.setattr("sparse_attn.triton_kernels.block_scores.MANY_ROWS", 20)
    codes = ops.key_codes(normal(240, 2, width), backend="reference").unflatten(0, (5, 48))
    q = normal(2 * queries, 6, width)
    q[:, 1] *= 50  # which is shrunk
    found, expected = both("key_scores", q, spaced(codes), 32, 0.1, **windows(queries))
    # A channel of a query may round to the neighbouring FP8.
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize(("width", "hidden", "code"), [(72, 5, 16), (32, 70, 64)])
def test_mlp_codes(width, hidden, code):
    encoder = [normal(3, *size) / 6 for size in [(width, code), (width, hidden), (hidden, code)]]
    x = normal(3, 37, width).transpose(0, 1)
    for weights in (torch.rand(37, 3), None):
        (found,), (expected,) = both("mlp_codes", x, *encoder, weights=weights)
        torch.testing.assert_close(found.float(), expected.float(), rtol=2**-3, atol=2**-6)  # a step of FP8
    pages = heads_first(torch.zeros(3, 4, 3, code, dtype=FP8))
    kernel_for("triton", store_mlp_codes)(x[:5], *encoder, torch.tensor(SLOTS), pages)
    assert torch.equal(pages.float().flatten(0, 1)[[11, 0, 4, 3]], found.float()[[0, 2, 3, 4]])
    assert not pages.float()[1, 1:].any()
    assert ops.mlp_codes(1000 * x, *encoder, backend="triton").float().abs().max() == 448


def block_scores(heads, blocks):
    scores = 3 * normal(5, heads, blocks, dtype=torch.float16)
    scores[1, :, 9:12] = torch.tensor([math.inf, math.nan, -math.inf])
    starts = ints(0, 11, -5, 9, 3)
    return scores, {"starts": starts, "ends": starts + 16 * ints(blocks, blocks // 2, 23, 1, 0)}


@pytest.mark.parametrize(("heads", "groups", "blocks"), [(6, 2, 600), (2, 2, 45)])
def test_ranks_and_the_best_blocks(heads, groups, blocks):
    scores, bounds = block_scores(heads, blocks)
    torch.testing.assert_close(
        *both("rank_blocks", scores, 16, groups=groups, **bounds), rtol=1e-4, atol=1e-30
    )
    assert_same_bits(*both("best_blocks", scores, 15, 16, groups=groups, **bounds))


@pytest.mark.parametrize(("threshold", "at_least"), [(0.3, 0), (0.9, 25), (0.0, 0)])
def test_threshold_blocks(threshold, at_least):
    scores, bounds = block_scores(6, 45)
    assert_same_bits(*both("threshold_blocks", scores, threshold, 16, groups=2, at_least=at_least, **bounds))


@pytest.mark.parametrize(("share", "blocks"), [(0.0, 40), (0.02, 40), (0.05, 1100)])
def test_sample_blocks(share, blocks):
    scores, ends = 2 * normal(5, 6, blocks).half(), ints(0, 1, 500, 16 * blocks - 20, 16 * blocks)
    found, expected = both(
        "sample_blocks", scores, share, 16, groups=2, ends=ends, starts=ints(0, 0, 0, 7, 0)
    )
    torch.testing.assert_close(found, expected)
