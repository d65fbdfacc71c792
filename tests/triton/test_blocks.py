import math

import pytest
import torch

from sparse_attn import ops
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

NAME = "block_sparse_attention"


def paged(queries, heads=6, width=48):
    """Two sequences in pages of 48. One lacks a page; the other has two documents, padding, and NaN."""
    q, keys, values = normal(2 * queries, heads, width), normal(8, 48, 2, width), normal(8, 48, 2, width)
    keys[7, 4:], values[7, 4:] = math.nan, math.nan
    ends = torch.cat([torch.arange(last - queries, last) + 1 for last in (288, 100)]).int()
    starts = torch.where(torch.arange(2 * queries) < queries * 3 // 2, 3, 21).int()
    starts[queries + 1 :: 7], ends[queries + 1 :: 7] = 0, 0
    table = ints([3, -1, 0, 4, 2, 1], [5, 6, 7, 7, 9, 9])
    return (q, keys, values), {"starts": starts, "ends": ends, "page_table": table}


@pytest.mark.parametrize(("queries", "block_size"), [(1, 16), (45, 128)])
def test_lists_in_any_order_with_repeats(any_gpu, queries, block_size):
    (q, keys, values), windows = paged(queries)
    blocks = integers(-1, 288 // block_size + 2, 2 * queries, 2, 5)
    assert_attention(*both(NAME, q, spaced(keys), values, blocks, block_size, **windows))


@pytest.mark.parametrize(("heads", "lists", "queries"), [(2, 2, 70), (4, 4, 3), (260, 2, 2)])
def test_groups_of_any_size(heads, lists, queries):
    inputs = normal(heads, queries, 16).transpose(0, 1), normal(150, 2, 16), normal(150, 2, 16)
    assert_attention(*both(NAME, *inputs, integers(-1, 4, queries, lists, 2), 64, scale=-0.3, logit_cap=2.0))


def test_a_long_context_is_split_and_its_lists_end_at_their_padding():
    inputs = [normal(size, 1, 16, dtype=torch.float16) for size in (1, 9000, 9000)]
    blocks = torch.cat([torch.arange(530, 563), torch.full((600,), -1)]).int().view(1, 1, -1)
    assert_attention(*both(NAME, *inputs, blocks, 16, trailing_padding=True))


@pytest.mark.parametrize("queries", [1, 45])
def test_without_lists_a_query_sees_its_whole_window(queries):
    inputs, windows = paged(queries)
    windows["starts"] = windows["ends"] - 200
    assert_attention(*both(NAME, *inputs, None, 16, **windows))


@pytest.mark.parametrize("fp8", [FP8, FNUZ])
def test_an_fp8_cache(any_gpu, fp8):
    (q, *caches), options = paged(2)
    rows, scales = ops.act_quant(torch.stack(caches), block_size=48, dtype=fp8, backend="reference")
    options |= {"key_scale": spaced(scales[0, ..., 0]), "value_scale": scales[1, ..., 0]}
    assert_attention(*both(NAME, q, *rows, integers(-1, 6, 4, 2, 3), 64, **options))


@pytest.mark.parametrize(("heads", "block_size", "scratch"), [(8, 16, 1 << 20), (2, 64, 1)])
def test_rare_blocks_are_attended_by_key(monkeypatch, heads, block_size, scratch):
    from sparse_attn.triton_kernels import block_attention, by_key

    for name, value in {"LEAST_QUERIES": 1, "LEAST_COLUMNS": 1, "ROOMS": (2, 2)}.items():
        monkeypatch.setattr(by_key, name, value)
    monkeypatch.setattr("sparse_attn.triton_kernels.runtime.SCRATCH_BYTES", scratch)
    taken = []
    monkeypatch.setattr(
        block_attention, "attend_buckets", lambda *a: taken.append(a[2].taken) or by_key.attend_buckets(*a)
    )
    inputs, windows = paged(45, heads)
    blocks = integers(-20, 288 // block_size, 90, 2, 5)
    blocks[:, :, 0], blocks[3] = (
        1,
        ints(0, 2, 3, 3, 4),
    )  # a common block; more rare ones than there is room for
    assert_attention(*both(NAME, *inputs, blocks, block_size, **windows, logit_cap=heads % 8))
    assert torch.cat(taken).unique().tolist() == [0, 1, 2]


def test_plans_in_chunks(monkeypatch):
    monkeypatch.setattr("sparse_attn.triton_kernels.runtime.SCRATCH_BYTES", 1)
    inputs, windows = paged(45)
    assert_attention(*both(NAME, *inputs, integers(-1, 4, 90, 2, 5), 128, **windows))


@pytest.mark.parametrize(("listed", "logit_cap"), [(True, 0.0), (False, 2.0)])
def test_gradients(any_gpu, listed, logit_cap):
    inputs, options = paged(23)
    arguments = inputs, integers(-1, 6, 46, 2, 2) if listed else None, 64
    options["logit_cap"] = logit_cap
    assert_gradients(*(gradients(NAME, side, *arguments, **options) for side in ("triton", "reference")))


def test_repeatable_gradients():
    inputs, windows = paged(3)
    arguments = inputs, integers(-1, 6, 6, 6, 2), 64
    expected = gradients(NAME, "reference", *arguments, **windows)
    torch.use_deterministic_algorithms(True)
    first, second = (gradients(NAME, "triton", *arguments, **windows) for _ in range(2))
    assert_gradients(first, expected)
    assert_same_bits(first, second)
