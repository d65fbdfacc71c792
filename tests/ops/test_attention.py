import math

import pytest
import torch

from sparse_attn import ops, reference
from sparse_attn.ops.cache import block_slots

SCALE = 192**-0.5


def make(tokens, heads, k, keys=300, device="cpu"):
    q, kv = torch.randn(tokens, heads, 576).bfloat16(), torch.randn(keys, 576).bfloat16()
    return q.to(device), kv.to(device), torch.randint(keys, (tokens, k), dtype=torch.int32).to(device)


def assert_attention(found, q, kv, indices, scale=SCALE, cap=0.0):
    """The oracle: one query at a time, in float64."""
    rows = (ops.unpack_kv(kv.cpu()) if kv.dtype == torch.uint8 else kv.cpu()).flatten(0, -2).double()
    for out, lse, query, picks in zip(*(t.cpu() for t in (*found, q, indices)), strict=True):
        keys = rows[picks[(picks >= 0) & (picks < len(rows))]]
        logits = query.double() @ keys.T * scale
        logits = cap * torch.tanh(logits / cap) if cap else logits
        weights, values = logits.softmax(-1), keys[:, :512]
        # Kernels round each probability to bfloat16, then the output: 2^-8 of the terms, twice at worst.
        assert ((out - weights @ values).abs() <= 2**-7 * (weights @ values.abs()) + 1e-30).all()
        assert (out - weights @ values).norm() <= 2**-8 * (weights @ values).norm()
        torch.testing.assert_close(lse.double(), logits.logsumexp(-1), rtol=2e-5, atol=2e-5)


@pytest.fixture(params=[False, True], ids=["bfloat16", "fp8"])
def store(request):
    return ops.pack_kv if request.param else torch.clone


@pytest.mark.parametrize("heads", [1, 3, 16, 24, 33, 96, 128])
def test_every_head(target, store, heads):
    q, kv, indices = make(3, heads, 330, device=target.device)
    indices[:, ::7] = torch.tensor([[-1], [300], [2**31 - 1]], dtype=torch.int32, device=target.device)
    indices[0, 60:200] = -(2**31)
    kv = store(kv)
    for splits in (None, 1, 2, 4, 11):
        assert_attention(
            ops.sparse_mla(q, kv, indices, SCALE, splits=splits, backend=target.backend), q, kv, indices
        )


@pytest.mark.timeout(300)
@pytest.mark.parametrize("k", [1, 63, 64, 65, 128, 192, 193, 2048])
def test_every_tile_count_repeats_bitwise(target, store, k):
    q, kv, indices = make(4, 64, k, device=target.device)
    kv = store(kv)
    for splits in (1, 3, 4):
        first = ops.sparse_mla(q, kv, indices, SCALE, splits=splits, backend=target.backend)
        assert_attention(first, q, kv, indices)
        for _ in range(50 if target.device == "cuda" else 1):
            again = ops.sparse_mla(q, kv, indices, SCALE, splits=splits, backend=target.backend)
            assert torch.equal(again[0], first[0]) and torch.equal(again[1], first[1])


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_a_full_card_repeats_bitwise(kernel, store, heads):
    q, kv, indices = make(600, heads, 1024, keys=20_000, device="cuda")
    kv = store(kv)
    out, lse = ops.sparse_mla(q, kv, indices, SCALE, backend=kernel)
    assert_attention((out[::100], lse[::100]), q[::100], kv, indices[::100])
    for _ in range(20):
        assert torch.equal(ops.sparse_mla(q, kv, indices, SCALE, backend=kernel)[0], out)


@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("k", [1, 130, 192, 256, 320, 384, 448, 512])  # every place that the ring can end in
def test_a_block_that_takes_several_queries_gives_each_its_own_result(store, k):
    q, kv, indices = make(450, 96, k, device="cuda")
    indices[::7] = -1
    kv = store(kv)
    out, lse = ops.sparse_mla(q, kv, indices, SCALE, splits=1)
    assert_attention((out[::31], lse[::31]), q[::31], kv, indices[::31])
    alone = [ops.sparse_mla(q[t : t + 9], kv, indices[t : t + 9], SCALE, splits=1) for t in range(0, 450, 9)]
    assert all(
        torch.equal(torch.cat(parts), whole)
        for parts, whole in zip(zip(*alone, strict=True), (out, lse), strict=True)
    )


def test_unselected_nan_rows_are_harmless(target, store):
    q, kv, _ = make(1, 64, 4, keys=4, device=target.device)
    kv = store(kv)
    kv.view(torch.uint8)[[0, 3]] = 0xFF  # NaN as bfloat16, as FP8 and as a scale
    indices = torch.tensor([[2, 1, -1, -1]], dtype=torch.int32, device=target.device)
    assert_attention(ops.sparse_mla(q, kv, indices, SCALE, backend=target.backend), q, kv, indices)


@pytest.mark.parametrize("splits", [1, 8, 40])
def test_a_row_without_keys(target, store, splits):
    q, kv, indices = make(3, 64, 256, device=target.device)
    indices[1] = -1
    kv = store(kv)
    out, lse = ops.sparse_mla(q, kv, indices, SCALE, splits=splits, backend=target.backend)
    assert not out[1].any() and lse[1].isneginf().all()
    assert_attention((out[::2], lse[::2]), q[::2], kv, indices[::2])


def test_equal_logits_give_the_mean_and_a_natural_log(target):
    q, kv, _ = make(1, 64, 4, keys=4, device=target.device)
    indices = torch.arange(4, dtype=torch.int32, device=target.device)[None]
    out, lse = ops.sparse_mla(q * 0, kv, indices, SCALE, backend=target.backend)
    torch.testing.assert_close(out[0], kv[:, :512].float().mean(0).bfloat16().expand(64, -1))
    assert lse.flatten().tolist() == pytest.approx([1.3863] * 64, abs=1e-4)


def test_more_queries_than_a_grid_has_rows(target):
    q, kv, indices = make(65537, 1, 1, device=target.device)
    out, _ = ops.sparse_mla(q, kv, indices, SCALE, backend=target.backend)
    assert torch.equal(out[:, 0], kv[indices[:, 0], :512])


@pytest.mark.parametrize(("scale", "cap"), [(SCALE, 1.5), (1.0, 50.0), (2.0, 0.0), (-SCALE, 0.0), (0.0, 0.0)])
def test_scales_and_caps(target, scale, cap):
    q, kv, indices = make(2, 64, 200, device=target.device)
    indices[:, 5] = -1
    found = ops.sparse_mla(q, kv, indices, scale, logit_cap=cap, splits=1, backend=target.backend)
    assert_attention(found, q, kv, indices, scale, cap)


def test_padded_pages_and_strided_queries_are_read_in_place(target, store):
    q, kv, indices = make(5, 64, 200, keys=15 * 20, device=target.device)
    kv = store(kv)
    pages = kv.new_zeros(15, 23, kv.shape[1])[:, 1:21].copy_(kv.view(15, 20, -1))
    by_head = q.transpose(0, 1).contiguous().transpose(0, 1)
    unaligned = q.new_empty(5, 64, 577)[..., 1:].copy_(q)
    for view in (by_head, unaligned):
        assert_attention(ops.sparse_mla(view, pages, indices, SCALE, backend=target.backend), q, kv, indices)


def test_empty_inputs(target):
    q, kv, indices = make(2, 3, 4, device=target.device)
    assert ops.sparse_mla(q[:0], kv, indices[:0], SCALE, backend=target.backend)[0].shape == (0, 3, 512)
    for keys, picks in [(kv[:0], indices), (kv, indices[:, :0])]:
        out, lse = ops.sparse_mla(q, keys, picks, SCALE, backend=target.backend)
        assert not out.any() and lse.isneginf().all()


def test_merge_weights_parts_by_their_lse(device):
    outs = torch.tensor([[1.0, 0, 7], [5, 0, math.nan]], device=device).view(2, 3, 1, 1)
    lses = torch.tensor([[0, -math.inf, 2], [math.log(3), -math.inf, -math.inf]], device=device).view(2, 3, 1)
    out, lse = ops.merge_attention(outs, lses)
    assert out.flatten().tolist() == pytest.approx([4, 0, 7])
    assert lse.flatten().tolist() == pytest.approx([math.log(4), -math.inf, 2])


@pytest.mark.parametrize("parts", [1, 2, 37])
def test_merged_parts_equal_attention_over_all_their_keys(device, parts):
    q, kv, indices = make(3, 5, parts * 6, device=device)
    pieces = [ops.sparse_mla(q, kv, piece, SCALE) for piece in indices.chunk(parts, dim=1)]
    assert_attention(ops.merge_attention(*map(torch.stack, zip(*pieces, strict=True))), q, kv, indices)


@pytest.mark.parametrize("parts", [2, 37])
@pytest.mark.parametrize("width", [80, 96], ids="width{}".format)
def test_merge_serves_the_widths_of_gqa_heads(device, parts, width):
    outs, lses = torch.randn(parts, 5, 3, width), 3 * torch.randn(parts, 5, 3)
    out, lse = ops.merge_attention(outs.to(device), lses.to(device))
    expected = (lses.double().softmax(0)[..., None] * outs).sum(0)
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(lse.cpu(), lses.logsumexp(0), rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 70])
@pytest.mark.parametrize("tokens", [5, 300])
def test_long_lists_are_read_to_their_last_entry(kernel, tokens, heads):
    q, kv = (torch.randn(shape).to("cuda", torch.bfloat16) for shape in [(tokens, heads, 576), (900, 576)])
    held = torch.randint(300, (tokens, 1))
    indices = torch.randint(900, (tokens, 20_001), dtype=torch.int32)
    indices[torch.arange(20_001) >= held] = -1
    indices[0], indices[1, -1], indices[2, 17_000] = -1, 7, 8
    out, lse = ops.sparse_mla(q, kv, indices.cuda(), 0.07, backend=kernel)
    short = indices.sort(descending=True).values[:, :301].cuda()
    expected, expected_lse = reference.sparse_mla(q.float(), kv.float(), short, 0.07)
    torch.testing.assert_close(out.float(), expected, rtol=2**-7, atol=2**-6)
    torch.testing.assert_close(lse, expected_lse, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("block_size", "room"), [(16, 2560), (128, 1100)])
def test_blocks_are_spelled_out_as_slots(target, block_size, room):
    table, blocks = torch.randperm(80).view(2, 40).int(), torch.randint(-1, 20, (6, 11)).int()
    starts, ends = torch.tensor([0, 5, 70, 0, 9, 0]).int(), torch.tensor([2560, 300, 2000, 0, 77, 1]).int()
    inputs = [tensor.to(target.device) for tensor in (blocks, starts, ends, table)]
    found = block_slots(inputs[0], block_size, *inputs[1:], 64, room, target.backend)
    for row, (listed, start, end) in enumerate(zip(blocks.tolist(), starts.tolist(), ends, strict=True)):
        pages = table[row // 3].tolist()
        columns = [start + b * block_size + i if b >= 0 else end for b in listed for i in range(block_size)]
        assert (
            found[row].tolist() == [pages[c // 64] * 64 + c % 64 if c < end else -1 for c in columns][:room]
        )
