import pytest
import torch

from sparse_attn import ops

SCALE = 192**-0.5
PAGE = 20


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def halves(*shape, device):
    return torch.randn(shape).bfloat16().to(device)


def assert_attention(found, q, keys_of_each, cap=0.0):
    """The oracle: one query at a time, in float64, within the rounding of probabilities and output."""
    for out, lse, query, keys in zip(*(t.cpu() for t in (*found, q)), keys_of_each, strict=True):
        keys = keys.cpu().double()
        logits = query.double() @ keys.T * SCALE
        logits = cap * torch.tanh(logits / cap) if cap else logits
        weights, values = logits.softmax(-1), keys[:, :512]
        assert ((out - weights @ values).abs() <= 2**-7 * (weights @ values.abs())).all()
        torch.testing.assert_close(lse.double(), logits.logsumexp(-1), rtol=2e-5, atol=2e-5)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("heads", "splits"), [(3, 1), (3, 3), (96, 1), (96, 2), (96, 3)])
def test_each_query_sees_its_window_of_its_pages(device, heads, splits):
    """The windows hold 0 to 7 tiles of 64 keys, and some bounds lie outside the table."""
    windows = [(0, 0), (0, 1), (7, 71), (0, 65), (-5, 192), (1, 200), (30, 10), (3, 10**6), (100, 400)]
    q, kv = halves(9, heads, 576, device=device), halves(70, PAGE + 2, 576, device=device)[:, :PAGE]
    table = torch.randperm(70)[:66].int().view(3, 22).to(device)
    kv[table[0, 4:]] = torch.nan  # past every window of that sequence
    starts, ends = ints(windows, device).T
    found = ops.dense_mla(q, kv, SCALE, starts=starts, ends=ends, page_table=table, splits=splits)
    keys = [kv[table[t // 3]].flatten(0, 1)[max(start, 0) : end] for t, (start, end) in enumerate(windows)]
    assert_attention(found, q, keys)


def test_a_page_that_does_not_exist_is_skipped(device):
    q, kv = halves(1, 3, 576, device=device), halves(4, PAGE, 576, device=device)
    found = ops.dense_mla(q, kv, SCALE, page_table=ints([2, -1, 4, 2**30, 0], device), splits=1)
    assert_attention(found, q, [kv[[2, 0]].flatten(0, 1)])


def test_extend_is_causal_over_a_list_of_slots_or_a_plain_cache(device):
    q, kv = halves(5, 3, 576, device=device), halves(300, 576, device=device)
    slots, ends = torch.randperm(300)[:105].int().to(device), ints(range(101, 106), device)
    keys = [kv[slots[:end]] for end in range(101, 106)]
    assert_attention(ops.dense_mla(q, kv[:, None], SCALE, ends=ends, page_table=slots, splits=1), q, keys)
    assert_attention(ops.dense_mla(q, kv[slots], SCALE, ends=ends, splits=1), q, keys)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_rope_turns_the_query_and_stores_the_newest_key_turned(device, interleaved, packed):
    q, kv = halves(3, 3, 576, device=device), halves(9, PAGE, 576, device=device)
    kv, table, lengths = (
        ops.pack_kv(kv) if packed else kv,
        ints([[4, 0, 8], [1, 2, 3], [7, 6, 5]], device),
        [41, 0, 20],
    )
    read, angles = ops.unpack_kv if packed else torch.clone, 6 * torch.rand(3, 32).to(device)
    pairs = torch.arange(512, 576).view(32, 2).T if interleaved else torch.arange(512, 576).view(2, 32)

    def turn(x, t):
        turned = torch.complex(x[..., pairs[0]].float(), x[..., pairs[1]].float()) * (1j * angles[t]).exp()
        x[..., pairs[0]], x[..., pairs[1]] = turned.real.bfloat16(), turned.imag.bfloat16()

    before, turned_q, turned_kv = q.clone(), q.clone(), read(kv)
    for t, key in ((0, turned_kv[8, 0]), (2, turned_kv[7, 19])):
        turn(turned_q[t], t)
        turn(key, t)
    cap = 1.5 * packed
    rope = {"rope": (angles.cos(), angles.sin()), "interleaved": interleaved}
    out, lse = ops.dense_mla(
        q, kv, SCALE, ends=ints(lengths, device), page_table=table, logit_cap=cap, splits=1, **rope
    )
    assert torch.equal(q, before)
    torch.testing.assert_close(
        read(kv), turned_kv, rtol=2**-7, atol=1e-6
    )  # a fused multiply-add may round apart
    expected = ops.dense_mla(
        turned_q.cpu(),
        turned_kv.cpu(),
        SCALE,
        ends=ints(lengths, "cpu"),
        page_table=table.cpu(),
        logit_cap=cap,
    )
    torch.testing.assert_close((out.cpu(), lse.cpu()), expected, rtol=2**-6, atol=2**-7)


def test_the_cap_bounds_the_logits(device):
    q, kv = halves(2, 3, 576, device=device), ops.pack_kv(halves(50, 576, device=device))
    assert_attention(ops.dense_mla(q, kv, SCALE, logit_cap=1.5, splits=1), q, [ops.unpack_kv(kv)] * 2, 1.5)


def test_empty_inputs(device):
    q, kv, table = (
        halves(2, 3, 576, device=device),
        halves(4, PAGE, 576, device=device),
        ints([[0], [1]], device),
    )
    assert ops.dense_mla(q[:0], kv, SCALE, page_table=table[:0])[0].shape == (0, 3, 512)
    for pages, own in [(kv[:0], table), (kv, table[:, :0])]:
        out, lse = ops.dense_mla(
            q, pages, SCALE, page_table=own, rope=torch.ones(2, 2, 32, device=device).unbind()
        )
        assert not out.any() and lse.isneginf().all()


@pytest.mark.gpu
def test_sequences_whose_lists_outgrow_the_scratch_go_in_turns(monkeypatch):
    monkeypatch.setattr("sparse_attn.tilelang_kernels.runtime.launch.SCRATCH_BYTES", 2 * 4 * 2 * PAGE)
    q, kv = halves(10, 3, 576, device="cuda"), halves(10, PAGE, 576, device="cuda")
    table, ends = ints(range(10), "cuda").view(5, 2), ints(range(31, 41), "cuda")
    found = ops.dense_mla(q, kv, SCALE, ends=ends, page_table=table, splits=1)
    assert_attention(found, q, [kv.view(5, -1, 576)[t // 2, : 31 + t] for t in range(10)])
