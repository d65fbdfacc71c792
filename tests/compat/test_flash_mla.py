import math

import pytest
import torch

from sparse_attn import ops
from sparse_attn.compat import flash_mla
from tests.v4_pages import v4_pages

SCALE = 192**-0.5
SINKS = [-math.inf, 5.0, math.inf]


def halves(*shape):
    return torch.randn(shape).bfloat16()


def assert_query(out, lse, expected, sinks=None):
    """The weights, the output and its share after a sink are each rounded to bfloat16."""
    values, sums, _ = expected
    if sums.isinf().all():
        assert not out.any() and lse.isposinf().all()
        return
    share = 1 if sinks is None else (sums.exp() / (sums.exp() + sinks.exp()))[:, None]
    torch.testing.assert_close(out.double(), values * share, rtol=2**-6, atol=2**-7)
    torch.testing.assert_close(lse.double(), sums, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("options", [False, True])
def test_sparse_prefill(on, exact, options):
    q, kv, indices = halves(4, 3, 576), halves(90, 1, 576), torch.randint(-9, 99, (4, 1, 200)).int()
    indices[1] = -1
    sinks, lengths = (torch.tensor(SINKS), torch.tensor([70, 9, 0, 200]).int()) if options else (None, None)
    out, peaks, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, SCALE, 512, sinks, lengths)
    for t in range(4):
        picks = indices[t, 0, : lengths[t] if options else None]
        expected = exact(q[t], kv[picks[(picks >= 0) & (picks < 90)], 0], SCALE)
        assert_query(out[t], lse[t], expected, sinks)
        torch.testing.assert_close(peaks[t].double(), expected[2], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("topk", [20, 200])  # one split, and several
def test_sparse_decode(on, exact, topk):
    q, cache = halves(3, 2, 3, 576), ops.pack_kv(halves(5, 17, 1, 576)).view(torch.float8_e4m3fn)[:, :16]
    indices, lengths, sinks = (
        torch.randint(-1, 80, (3, 2, topk)).int(),
        torch.tensor([topk, 0, 7]).int(),
        torch.tensor(SINKS),
    )
    options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": sinks, "topk_length": lengths}
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, *flash_mla.get_mla_metadata(), **options
    )
    assert (out.shape, lse.shape) == ((3, 2, 3, 512), (3, 3, 2))
    keys = ops.unpack_kv(cache).view(-1, 576)
    for b in range(3):
        for s in range(2):
            picks = indices[b, s, : lengths[b]]
            assert_query(out[b, s], lse[b, :, s], exact(q[b, s], keys[picks[picks >= 0]], 576**-0.5), sinks)


@pytest.mark.parametrize("heads", [3, 66])
def test_sparse_decode_over_deepseek_v4s_two_caches(on, exact, heads):
    q, sinks = halves(3, 2, heads, 512), torch.tensor(SINKS).repeat(heads // 3)
    caches, rows = zip(v4_pages(5, 17), v4_pages(40, 2), strict=True)
    lists = torch.randint(-1, 80, (3, 2, 20)).int(), torch.randint(-1, 80, (3, 2, 200)).int()
    lengths = torch.tensor([20, 0, 0]).int(), torch.tensor([200, 0, 70]).int()
    plan, _ = flash_mla.get_mla_metadata()
    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q, caches[0][:, :, None], None, None, 512, plan, None, SCALE, False, True, lists[0], sinks),
        *(caches[1][:, :, None], lists[1], *lengths),
    )
    for b in range(3):
        for s in range(2):
            picks = [listed[b, s, : length[b]] for listed, length in zip(lists, lengths, strict=True)]
            keys = [held.flatten(0, 1)[own[own >= 0]] for held, own in zip(rows, picks, strict=True)]
            assert_query(out[b, s], lse[b, :, s], exact(q[b, s], torch.cat(keys), SCALE), sinks)
    assert plan.have_initialized
    assert plan.config == flash_mla.FlashMLASchedMeta.Config(3, 2, heads, 17, 1, False, True, 20, 2, 200)


@pytest.mark.parametrize(("steps", "causal"), [(1, True), (3, True), (3, False)])
def test_dense_decode(on, exact, steps, causal):
    q, cache = halves(4, steps, 3, 576), halves(12, 64, 1, 576)
    table, lengths = torch.randperm(12).int().view(4, 3), torch.tensor([192, 2, 0, 65]).int()
    plan = flash_mla.get_mla_metadata(lengths, steps * 3, 1)
    assert plan[1].shape == (5,)
    out, lse = flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan, SCALE, causal)
    for b, length in enumerate(lengths.tolist()):
        for s in range(steps):
            seen = max(0, length - steps + s + 1) if causal else length
            assert_query(out[b, s], lse[b, :, s], exact(q[b, s], cache[table[b]].view(-1, 576)[:seen], SCALE))


ONE = torch.ones(1)
INDICES = torch.zeros(2, 1, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({name: ONE}, f"{name} must be None") for name in ("descale_q", "descale_k")),
        ({"indices": INDICES, "extra_topk_length": ONE}, "needs both extra_k_cache and"),
        ({"extra_k_cache": halves(2, 64, 1, 576), "extra_indices_in_kvcache": INDICES}, "needs indices"),
        ({"k_cache": halves(2, 64, 2, 576)}, "k_cache must have one KV head"),
        ({"is_fp8_kvcache": True}, "is_fp8_kvcache must be False"),
        ({"is_fp8_kvcache": None}, "by keyword"),
        ({"indices": INDICES, "causal": True}, "causal must be False"),
        ({"topk_length": INDICES[:, 0, 0]}, "topk_length needs indices"),
        ({"block_table": None}, "must both be tensors"),
        ({"num_splits": ONE}, "must be the pair"),
        ({"attn_sink": ONE}, r"attn_sink must have shape \[3\]"),
    ],
)
def test_what_is_not_served_is_refused(change, message):
    good = {
        "q": halves(2, 1, 3, 576),
        "k_cache": halves(2, 64, 1, 576),
        "block_table": INDICES[:, 0],
        "cache_seqlens": INDICES[:, 0, 0],
        "head_dim_v": 512,
        "tile_scheduler_metadata": flash_mla.FlashMLASchedMeta(),
    }
    flash_mla.flash_mla_with_kvcache(**good)
    with pytest.raises(ValueError, match=message):
        flash_mla.flash_mla_with_kvcache(**good | change)


@pytest.mark.gpu
def test_float16_is_refused_on_a_gpu():
    with torch.device("cuda"), pytest.raises(ValueError, match=r"q must be bfloat16.*cast the inputs"):
        flash_mla.flash_mla_sparse_fwd(
            halves(2, 3, 576).half(), halves(4, 1, 576).half(), INDICES.cuda(), SCALE
        )
