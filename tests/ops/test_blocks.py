import math

import pytest
import torch

from sparse_attn import ops
from sparse_attn.ops.blocks import store_mlp_codes
from sparse_attn.ops.dispatch import kernel_for

FP8 = torch.float8_e4m3fn
SCRATCH_BYTES = "sparse_attn.tilelang_kernels.runtime.launch.SCRATCH_BYTES"
HEADS = [(8, 8), (14, 2), (24, 4), (32, 1)]
PARTIAL_TILES = [  # widths of heads that fill only part of a kernel's tile, with a dtype and a block size
    pytest.param(96, torch.bfloat16, 64, id="width96"),
    pytest.param(80, torch.float16, 16, id="width80"),
    pytest.param(48, torch.bfloat16, 16, id="width48"),
    pytest.param(16, torch.bfloat16, 16, id="width16"),
    pytest.param(160, torch.bfloat16, 16, id="width160"),
]


def documents(boundaries, device, last=None):
    """Causal windows for packed documents, of all their tokens or the ``last`` few."""
    starts = torch.tensor(boundaries[:-1]).repeat_interleave(torch.tensor(boundaries).diff())
    rows = slice(-last, None) if last else slice(None)
    return {
        "starts": starts[rows].int().to(device),
        "ends": torch.arange(1, len(starts) + 1)[rows].int().to(device),
    }


def scatter_pages(caches, page_size):
    """Return ``caches`` [B, N, ...] as shuffled pages, with NaN past their ends, and the table."""
    batch, length = caches[0].shape[:2]
    width = -(-length // page_size)
    table = torch.randperm(batch * width + 2)[2:].view(batch, width).to(caches[0].device)
    pools = []
    for cache in caches:
        padded = torch.full((batch, width * page_size, *cache.shape[2:]), math.nan, device=cache.device)
        padded[:, :length] = cache.float()
        pool = padded.new_full((batch * width + 2, page_size, *cache.shape[2:]), math.nan)
        pool[table] = padded.unflatten(1, (width, page_size))
        pools.append(pool.to(cache.dtype))
    return pools, table.int()


def assert_block_scores(found, q, codes, block_size, starts, ends):
    """The oracle: every token's score in float64, pooled one query at a time."""
    codes = codes.double().repeat_interleave(q.shape[1] // codes.shape[1], dim=1)
    expected = torch.full(found.shape, -math.inf, dtype=torch.float64, device=q.device)
    for t, (query, start, end) in enumerate(zip(q.double(), starts.tolist(), ends.tolist(), strict=True)):
        if (count := (end - start - 1) // block_size) > 0:
            dots = (codes[start : start + count * block_size] * query).sum(-1)
            expected[t, :, :count] = dots.view(count, block_size, -1).amax(1).T
    # float16 keeps 11 bits, of the result and of the partial sums behind it.
    torch.testing.assert_close(found.double(), expected, rtol=2**-9, atol=2**-6)


@pytest.mark.parametrize(
    ("heads", "groups", "width", "block_size"),
    [(1, 1, 32, 16), (9, 3, 16, 16), (8, 2, 32, 128), (14, 2, 32, 64), (160, 1, 64, 32)],
)
def test_block_scores_of_packed_documents(target, heads, groups, width, block_size):
    for boundaries, last in [
        ([0, 1], None),
        ([0, 3, 40, 171, 400], None),
        ([0, 7, 2900], 3),
        ([0, 2900], 70),
    ]:
        windows = documents(boundaries, target.device, last)
        q = torch.randn(len(windows["ends"]), heads, width).to(target.device, FP8)
        codes = torch.randn(boundaries[-1], groups, width).to(target.device, FP8)
        found = ops.block_scores(q, codes, block_size, **windows, backend=target.backend)
        assert_block_scores(found, q, codes, block_size, **windows)


@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize("queries", [1, 45])
def test_paged_block_scores(target, page_size, queries):
    q, codes = (torch.randn(3, n, h, 32).to(target.device, FP8) for n, h in [(queries, 8), (700, 2)])
    (pool,), table = scatter_pages([codes], page_size)
    windows = [
        documents([0, start, end], target.device, queries) for start, end in [(5, 700), (1, 300), (256, 640)]
    ]
    joined = {name: torch.cat([w[name] for w in windows]) for name in ("starts", "ends")}
    found = ops.block_scores(q.flatten(0, 1), pool, 128, **joined, page_table=table, backend=target.backend)
    for part, own_q, own_codes, window in zip(found.chunk(3), q, codes, windows, strict=True):
        assert_block_scores(part, own_q, own_codes, 128, **window)


def best_blocks(scores, count, block_size, end, backend):
    ends = torch.tensor([end], dtype=torch.int32, device=scores.device)
    ranks = ops.rank_blocks(scores, block_size, groups=1, ends=ends, backend=backend)
    best = ops.topk(ranks[0], count, ends=(ends - 1) // block_size + 1, backend=backend)
    assert torch.equal(ops.best_blocks(scores.half(), count, block_size, ends=ends, backend=backend)[0], best)
    return best[0].tolist()


def test_forced_blocks_come_first_in_their_priority(target):
    scores = torch.zeros(1, 1, 40, device=target.device)
    scores[..., 9], scores[..., 30:] = 5, 1e4  # the query is in block 25
    order = [25, 24, 0, 1, 2, 3, 23, 22, 21, 20, 9]
    for count in range(1, 12):
        assert best_blocks(scores, count, 16, 25 * 16 + 3, target.backend) == sorted(order[:count])
    assert best_blocks(scores, 4, 128, 25 * 128 + 128, target.backend) == [0, 9, 24, 25]
    assert best_blocks(scores, 3, 64, 65, target.backend) == [0, 1, -1]


@pytest.mark.parametrize("blocks", [1000, 2041, 8192, 20_001, 131_072, 140_000])
def test_one_heads_best_blocks_are_the_forced_and_then_the_highest(target, blocks):
    scores = (200 * torch.randn(6, 2, blocks)).round().half()  # with ties, and too far apart for a softmax
    scores[:, :, 50:53] = torch.tensor([math.inf, math.nan, -math.inf])
    scores[:, 1, 200:900] = 2000  # the best lie side by side, and all tie
    owns = [blocks - 1, blocks // 1024 * 1024 - 1023 if blocks > 1024 else 700, blocks // 2, 60, 0, -1]
    starts = torch.tensor([0, 11, 5, 9, 0, 3], dtype=torch.int32)
    windows = {"starts": starts, "ends": starts + torch.tensor(owns).int() * 16 + 16}
    windows = {name: bound.to(target.device) for name, bound in windows.items()}
    found = ops.best_blocks(scores.to(target.device), 300, 16, **windows, backend=target.backend)
    for n in (4, 10) if target.device == "cuda" else ():  # the kernels for more rows
        repeated = {name: bound.repeat(n) for name, bound in windows.items()}
        more = ops.best_blocks(scores.cuda().repeat(n, 1, 1), 300, 16, **repeated, backend=target.backend)
        assert torch.equal(more, found.repeat(n, 1, 1))
    for lists, heads, own in zip(found.tolist(), scores.double(), owns, strict=True):
        for listed, row in zip(lists, heads, strict=True):
            row = row[: own + 1].nan_to_num(-1e5, 1e5, -1e5)
            row[:4] = row[max(0, own // 4 * 4 - 4) :] = 1e6
            best = sorted(row.argsort(descending=True, stable=True)[:300].tolist())
            assert listed == best + [-1] * (300 - len(best))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("heads", "groups", "blocks"), [(1, 1, 33), (14, 2, 300), (8, 2, 1024), (128, 1, 2500)]
)
def test_ranks_are_the_groups_mean_softmax(target, dtype, heads, groups, blocks):
    scores = (3 * torch.randn(4, heads, blocks)).to(dtype)
    owns = [blocks - 1, blocks // 2, 0, -1]
    for row, own in zip(scores, owns, strict=True):
        row[:, max(own, 0) :] = math.nan
    starts = torch.tensor([0, 11, 5, 9], dtype=torch.int32)
    ends = starts + torch.tensor(owns).int() * 64 + 64
    found = ops.rank_blocks(
        scores.to(target.device),
        64,
        groups=groups,
        starts=starts.to(target.device),
        ends=ends.to(target.device),
        backend=target.backend,
    ).cpu()
    for ranks, row, own in zip(found, scores.double(), owns, strict=True):
        assert ranks[:, own + 1 :].isneginf().all() and ranks[:, : own + 1].isfinite().all()
        if own > 0:
            expected = row[:, :own].softmax(-1).view(groups, -1, own).mean(1)
            torch.testing.assert_close(ranks[:, 1 : own - 1].double(), expected[:, 1:-1], rtol=1e-4, atol=0)


def assert_attention(
    found, q, keys, values, blocks, block_size, starts, ends, scale=None, logit_cap=0.0, roundings=2
):
    """The oracle: dense attention in float64 under a mask."""
    keys, values, blocks = (
        t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (keys, values, blocks)
    )
    column = torch.arange(len(keys), device=q.device)
    block_of = ((column - starts[:, None]) // block_size)[:, None, :, None]
    seen = (block_of == blocks[:, :, None]).any(-1) & (
        (column >= starts[:, None]) & (column < ends[:, None])
    )[:, None]
    logits = torch.einsum("thd,shd->ths", q.double(), keys.double()) * (scale or q.shape[2] ** -0.5)
    if logit_cap:
        logits = logit_cap * torch.tanh(logits / logit_cap)
    logits = logits.masked_fill(~seen, -math.inf)
    weights = logits.softmax(-1).nan_to_num(0)
    expected, bound = (
        torch.einsum("ths,shd->thd", weights, v) for v in (values.double(), values.double().abs())
    )
    # Kernels round each probability to the dtype, then any partial results, then the output.
    assert ((found[0] - expected).abs() <= roundings / 2 * torch.finfo(q.dtype).eps * bound + 1e-6).all()
    torch.testing.assert_close(found[1].double(), logits.logsumexp(-1), rtol=2e-5, atol=2e-5)


def make(tokens, length, heads, groups, device, width=128, dtype=torch.bfloat16):
    shapes = (tokens, heads, width), (length, groups, width), (length, groups, width)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def random_blocks(tokens, lists, count, block_size, length, device):
    """In any order, with repeats, -1 and blocks past the window."""
    return torch.randint(-1, length // block_size + 3, (tokens, lists, count), dtype=torch.int32).to(device)


@pytest.mark.parametrize(("heads", "groups"), [*HEADS, (160, 1)])
@pytest.mark.parametrize("queries", [1, 2, 150])
def test_every_group_size(target, heads, groups, queries):
    inputs, windows = (
        make(queries, 400, heads, groups, target.device),
        documents([0, 400], target.device, queries),
    )
    for lists in (groups, heads):
        blocks = random_blocks(queries, lists, 7, 16, 400, target.device)
        found = ops.block_sparse_attention(*inputs, blocks, 16, backend=target.backend)
        assert_attention(found, *inputs, blocks, 16, **windows)


@pytest.mark.parametrize(
    ("width", "dtype", "block_size"),
    [
        (128, torch.bfloat16, 128),
        (128, torch.float16, 32),
        (64, torch.bfloat16, 64),
        (64, torch.float16, 16),
        (32, torch.bfloat16, 16),
        (256, torch.bfloat16, 16),
        *PARTIAL_TILES,
    ],
)
def test_packed_documents_in_every_format(target, width, dtype, block_size):
    for boundaries, last in [
        ([0, 1], None),
        ([0, 1, 2, 40, 171, 500], None),
        ([0, 9, 3000], 1),
        ([0, 9, 3000], 70),
    ]:
        windows = documents(boundaries, target.device, last)
        tokens, length = len(windows["ends"]), boundaries[-1]
        inputs = make(tokens, length, 4, 2, target.device, width, dtype)
        blocks = random_blocks(tokens, 2, 20, block_size, length, target.device)
        found = ops.block_sparse_attention(
            *inputs, blocks, block_size, **windows, scale=0.2, backend=target.backend
        )
        assert_attention(found, *inputs, blocks, block_size, **windows, scale=0.2)


@pytest.mark.parametrize(("scale", "logit_cap"), [(0.3, 2.0), (-0.3, 2.0), (1.0, 50.0)])
@pytest.mark.parametrize("queries", [1, 150])
def test_a_soft_cap_bounds_the_scaled_logits(target, scale, logit_cap, queries):
    inputs = make(queries, 700, 8, 2, target.device)
    blocks = random_blocks(queries, 2, 9, 64, 700, target.device)
    options = documents([0, 5, 700], target.device, queries) | {"scale": scale, "logit_cap": logit_cap}
    found = ops.block_sparse_attention(*inputs, blocks, 64, **options, backend=target.backend)
    assert_attention(found, *inputs, blocks, 64, **options)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 200])
def test_all_blocks_give_dense_causal_attention(target, length):
    inputs = make(length, length, 8, 2, target.device)
    blocks = torch.arange(100, dtype=torch.int32, device=target.device).expand(length, 2, -1)
    out, _ = ops.block_sparse_attention(*inputs, blocks, 16, backend=target.backend)
    heads_first = [t.double().transpose(0, 1) for t in inputs]
    dense = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(out.double(), dense.transpose(0, 1), rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize("queries", [1, 45])
def test_paged_attention_ignores_nan_past_the_windows(target, page_size, queries):
    parts = [make(queries, 700, 8, 2, target.device) for _ in range(3)]
    q, keys, values = (torch.stack(t) for t in zip(*parts, strict=True))
    pools, table = scatter_pages([keys, values], page_size)
    windows = [
        documents([0, start, end], target.device, queries) for start, end in [(5, 700), (1, 300), (690, 700)]
    ]
    joined = {name: torch.cat([w[name] for w in windows]) for name in ("starts", "ends")}
    blocks = random_blocks(3 * queries, 2, 9, 128, 700, target.device)
    out, lse = ops.block_sparse_attention(
        q.flatten(0, 1), *pools, blocks, 128, **joined, page_table=table, backend=target.backend
    )
    for i, rows in enumerate(torch.arange(3 * queries).chunk(3)):
        assert_attention((out[rows], lse[rows]), *parts[i], blocks[rows], 128, **windows[i])


@pytest.mark.parametrize(
    ("width", "dtype", "block_size"),
    [
        (128, torch.bfloat16, 64),
        (64, torch.float16, 16),
        (32, torch.bfloat16, 16),
        (256, torch.bfloat16, 16),
        *PARTIAL_TILES,
    ],
)
@pytest.mark.parametrize("queries", [1, 45])
def test_an_fp8_cache_is_its_rows_times_their_scales(target, width, dtype, block_size, queries):
    q, *rows = make(queries, 700, 8, 2, target.device, width, dtype)
    rows = [(100 * part.float()).clamp(-448, 448).to(torch.float8_e4m3fn) for part in rows]
    scales = [(torch.rand(700, 2) / 50).to(target.device) for _ in rows]
    widened = [(part.float() * scale[..., None]).to(dtype) for part, scale in zip(rows, scales, strict=True)]
    windows, blocks = (
        documents([0, 5, 700], target.device, queries),
        random_blocks(queries, 2, 9, block_size, 700, target.device),
    )
    pools, table = scatter_pages([part[None] for part in (*rows, *scales)], 64)
    for (keys, values, key_scale, value_scale), page_table in [(rows + scales, None), (pools, table)]:
        options = {"key_scale": key_scale, "value_scale": value_scale, "page_table": page_table} | windows
        found = ops.block_sparse_attention(
            q, keys, values, blocks, block_size, **options, backend=target.backend
        )
        assert_attention(found, q, *widened, blocks, block_size, **windows)


@pytest.mark.parametrize("queries", [1, 3, 70])
def test_lists_with_trailing_padding_are_read_to_their_last_block(target, queries):
    inputs, windows = (
        make(queries, 2200, 4, 2, target.device),
        documents([0, 7, 2200], target.device, queries),
    )
    held = torch.tensor([137, 0, 1, 127, 128, 129])[torch.arange(2 * queries) % 6].view(queries, 2, 1)
    blocks = torch.nn.functional.pad(torch.rand(queries, 2, 137).argsort(), (0, 163))
    blocks = blocks.masked_fill(torch.arange(300) >= held, -1).int().to(target.device)
    found = ops.block_sparse_attention(
        *inputs, blocks, 16, **windows, trailing_padding=True, backend=target.backend
    )
    assert_attention(found, *inputs, blocks, 16, **windows, roundings=3)


def test_a_decode_step_with_lists_of_very_different_lengths(target):
    inputs, windows = make(64, 8192, 8, 8, target.device), documents([0, 8192], target.device, 64)
    held = (2 ** (9 * torch.rand(64, 8, 1))).int()
    blocks = (
        torch.rand(64, 8, 512).argsort().masked_fill(torch.arange(512) >= held, -1).int().to(target.device)
    )
    (keys, values), table = scatter_pages([cache[None] for cache in inputs[1:]], 64)
    paged = {"page_table": table.repeat(64, 1), "trailing_padding": True, "backend": target.backend}
    found = ops.block_sparse_attention(inputs[0], keys, values, blocks, 16, **windows, **paged)
    assert_attention(found, *inputs, blocks, 16, **windows, roundings=3)


def awkward_windows(kind, queries, length):
    ends = torch.arange(length - queries, length) + 1
    if kind == "scattered":  # in no order, and some empty
        return torch.randint(-9, length, (queries,)), torch.randint(-9, length, (queries,))
    starts = (ends - kind).clamp(min=0)
    return starts.where(ends % 50 > 3, 0), ends.where(ends % 50 > 3, 0)  # sliding, with some padding


@pytest.mark.parametrize("kind", [1, 200, 10**6, "scattered"])
@pytest.mark.parametrize(("queries", "heads", "length"), [(1, 8, 710), (150, 2, 300), (90, 8, 4500)])
def test_without_lists_a_query_sees_its_whole_window(target, kind, queries, heads, length):
    inputs = make(queries, length, heads, 2, target.device)
    starts, ends = (bound.int().to(target.device) for bound in awkward_windows(kind, queries, length))
    found = ops.block_sparse_attention(*inputs, None, 16, starts=starts, ends=ends, backend=target.backend)
    one_block = starts.new_zeros(queries, 1, 1)
    assert_attention(found, *inputs, one_block, length, starts.clamp(min=0), ends, roundings=3)


@pytest.fixture
def by_key(monkeypatch):
    """Send rare blocks to buckets even in small calls. The result collects how many each plan sent."""
    from sparse_attn.tilelang_kernels.block_attention import launch, planning

    counts, attend = [], launch._attend_buckets

    def counting(plan, *arguments):
        counts.append(int(plan.buckets.sizes.sum()))
        attend(plan, *arguments)

    monkeypatch.setattr(planning, "SPAN_COST", 0)
    monkeypatch.setattr(launch, "_attend_buckets", counting)
    return counts


def rare_lists(tokens, lists, count, block_size, length):
    """Random lists with a few popular blocks, of which no query lists those from 5 to 7 of every 8."""
    blocks = random_blocks(tokens, lists, count, block_size, length, "cuda")
    blocks[..., 3], blocks[::3, :, 4] = 2, 9
    return blocks.where(blocks % 8 < 5, -1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "dtype", "block_size", "heads", "lists", "count", "length"),
    [
        (128, torch.bfloat16, 16, 8, 2, 40, 20_000),
        (128, torch.bfloat16, 16, 2, 2, 300, 140_000),  # more than a query's slots, and than one bitmap
        (128, torch.bfloat16, 64, 14, 2, 20, 9000),
        (128, torch.bfloat16, 64, 6, 6, 20, 9000),
        (128, torch.bfloat16, 128, 24, 1, 9, 9000),
        (64, torch.float16, 16, 6, 2, 20, 9000),
        (80, torch.float16, 16, 6, 2, 20, 9000),
    ],
)
def test_blocks_that_few_neighbours_list(
    kernel, by_key, monkeypatch, width, dtype, block_size, heads, lists, count, length
):
    monkeypatch.setattr(SCRATCH_BYTES, 12 << 20)
    queries, groups = 301, min(lists, 2)
    parts = [make(queries, length, heads, groups, "cuda", width, dtype) for _ in range(2)]
    q, keys, values = (torch.stack(t) for t in zip(*parts, strict=True))
    windows = [documents(cuts, "cuda", queries) for cuts in ([0, 5, length], [0, length - 200, length - 30])]
    unlisted = (torch.arange(length, device="cuda") - 5) // block_size % 8 >= 5
    values[0, unlisted] = math.nan
    pools, table = scatter_pages([keys, values], 64)
    options = {name: torch.cat([w[name] for w in windows]) for name in ("starts", "ends")}
    options |= {"page_table": table, "backend": kernel}
    blocks = rare_lists(2 * queries, lists, count, block_size, length)
    out, lse = ops.block_sparse_attention(q.flatten(0, 1), *pools, blocks, block_size, **options)
    for i, window in enumerate(windows):
        for rows in torch.arange(queries).split(64 if count < 100 else 8):
            own, bounds = rows + i * queries, {name: bound[rows] for name, bound in window.items()}
            inputs = q[i, rows], *parts[i][1:], blocks[own]
            assert_attention((out[own], lse[own]), *inputs, block_size, **bounds, roundings=4)
    for _ in range(5):
        again, _ = ops.block_sparse_attention(q.flatten(0, 1), *pools, blocks, block_size, **options)
        assert torch.equal(again, out)
    assert any(by_key) == (ops.resolve_backend("cuda", kernel) == "hopper")


@pytest.mark.gpu
@pytest.mark.usefixtures("by_key")
def test_starts_that_alternate_make_no_block_rare_twice(kernel):
    inputs, ends = make(256, 9000, 8, 2, "cuda"), documents([0, 9000], "cuda", 256)["ends"]
    starts, blocks = ends % 2 * 3, torch.arange(9, dtype=torch.int32, device="cuda").repeat(256, 2, 1)
    found = ops.block_sparse_attention(*inputs, blocks, 64, starts=starts, backend=kernel)
    assert_attention(found, *inputs, blocks, 64, starts, ends, roundings=3)


@pytest.mark.gpu
@pytest.mark.usefixtures("by_key")
@pytest.mark.parametrize("megabytes", [10, 16, 576])  # room for a copy of two groups, one sequence, or all
@pytest.mark.parametrize(("block_size", "logit_cap"), [(16, 0.0), (128, 2.0), (None, 0.0)])
def test_many_queries_over_an_fp8_cache(kernel, monkeypatch, megabytes, block_size, logit_cap):
    monkeypatch.setattr(SCRATCH_BYTES, megabytes << 20)
    parts = [make(260, 9000, 6, 3, "cuda") for _ in range(2)]
    q, *caches = (torch.stack(t) for t in zip(*parts, strict=True))
    rows, scales = ops.act_quant(torch.stack(caches), backend="reference")
    (keys, values, key_scale, value_scale), table = scatter_pages([*rows, *scales[..., 0]], 24)
    ends = torch.arange(8741, 9001, dtype=torch.int32, device="cuda")
    starts = torch.full_like(ends, 5) if block_size else ends - 700
    blocks = rare_lists(520, 3, 20, block_size, 9000) if block_size else None
    torch.full((64 << 20,), math.nan, device="cuda")  # for the copy to be allocated from
    out, lse = ops.block_sparse_attention(
        q.flatten(0, 1),
        keys,
        values,
        blocks,
        block_size or 16,
        starts=starts.repeat(2),
        ends=ends.repeat(2),
        logit_cap=logit_cap,
        page_table=table,
        key_scale=key_scale,
        value_scale=value_scale,
        backend=kernel,
    )
    widened = (rows.float() * scales).to(q.dtype)
    for i, own in enumerate(torch.arange(520).chunk(2)):
        lists = (blocks[own], block_size) if block_size else (starts.new_zeros(260, 1, 1), 9000)
        inputs = q[i], *widened[:, i], *lists, starts, ends
        assert_attention((out[own], lse[own]), *inputs, logit_cap=logit_cap, roundings=4)


def test_scales_go_with_an_fp8_cache_and_no_other():
    q, keys, _ = make(1, 5, 2, 2, "cpu")
    fp8, scale, blocks = keys.to(torch.float8_e4m3fn), torch.ones(5, 2), torch.zeros(1, 2, 1).int()
    for cache, scales, message in [
        (fp8, {}, "and neither;"),
        (fp8, {"key_scale": scale}, "and key_scale;"),
        (keys, {"key_scale": scale, "value_scale": scale}, "neither for others"),
        (fp8, {"key_scale": scale, "value_scale": scale[:4]}, "value_scale must"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.block_sparse_attention(q, cache, cache, blocks, 16, **scales)


def test_views_with_heads_first_are_read_in_place(target):
    inputs, windows = make(70, 300, 8, 2, target.device), documents([0, 300], target.device, 70)
    views = [t.transpose(0, 1).contiguous().transpose(0, 1) for t in inputs[:2]]
    blocks = random_blocks(70, 2, 7, 16, 300, target.device)
    found = ops.block_sparse_attention(*views, inputs[2], blocks, 16, backend=target.backend)
    assert_attention(found, *inputs, blocks, 16, **windows)


@pytest.mark.parametrize("queries", [1, 70])
def test_width96_reads_nothing_past_a_head(target, queries):
    q, *caches = make(queries, 300, 8, 2, target.device, 96)
    views = [torch.nn.functional.pad(part, (0, 32), value=math.nan)[..., :96] for part in (q, *caches)]
    blocks = random_blocks(queries, 2, 3, 64, 300, target.device)
    found = ops.block_sparse_attention(*views, blocks, 64, backend=target.backend)
    assert_attention(found, q, *caches, blocks, 64, **documents([0, 300], target.device, queries))


def test_empty_inputs(target):
    q, keys, values = make(2, 5, 4, 2, target.device)
    blocks = torch.zeros(2, 2, 1, dtype=torch.int32, device=target.device)
    assert ops.block_sparse_attention(q[:0], keys, values, blocks[:0], 16, backend=target.backend)[
        0
    ].shape == (0, 4, 128)
    for inputs in [
        (q, keys[:0], values[:0], blocks),
        (q, keys, values, blocks[..., :0]),
        (q, keys, values, blocks - 1),
    ]:
        out, lse = ops.block_sparse_attention(*inputs, 16, backend=target.backend)
        assert not out.any() and lse.isneginf().all()


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [16, 128])
def test_a_full_card_repeats_bitwise(kernel, block_size):
    length = 150_000
    inputs, windows = make(3000, length, 8, 2, "cuda"), documents([0, length], "cuda", 3000)
    blocks = random_blocks(3000, 2, 6, block_size, length, "cuda")
    out, lse = ops.block_sparse_attention(*inputs, blocks, block_size, backend=kernel)
    rows = slice(None, None, 499)
    sampled = {name: bound[rows] for name, bound in windows.items()}
    assert_attention(
        (out[rows], lse[rows]), inputs[0][rows], *inputs[1:], blocks[rows], block_size, **sampled, roundings=3
    )
    for _ in range(20):
        assert torch.equal(ops.block_sparse_attention(*inputs, blocks, block_size, backend=kernel)[0], out)


@pytest.mark.parametrize(
    ("head_dim", "hidden", "width", "dtype"),
    [
        (128, 32, 32, torch.bfloat16),
        (128, 128, 32, torch.bfloat16),
        pytest.param(96, 64, 16, torch.bfloat16, id="width96"),
        (576, 200, 16, torch.float16),
        (72, 5, 64, torch.float16),
    ],
)
def test_codes_are_the_saturated_mlp(target, head_dim, hidden, width, dtype):
    sizes = (head_dim, width), (head_dim, hidden), (hidden, width)
    weights = [(torch.randn(3, *size) * size[0] ** -0.5).to(target.device, dtype) for size in sizes]
    x = torch.randn(3, 131, head_dim).to(target.device, dtype).transpose(0, 1)
    x[7] *= 1000
    linear, up, down = (weight.double() for weight in weights)
    hidden_units = torch.nn.functional.silu(torch.einsum("thd,hdm->thm", x.double(), up))
    exact = torch.einsum("thd,hdc->thc", x.double(), linear) + torch.einsum(
        "thm,hmc->thc", hidden_units, down
    )
    codes = ops.mlp_codes(x, *weights, backend=target.backend)
    # Half a step of FP8, and the rounding of the hidden units to the dtype.
    slack = exact.abs() / 16 + 2**-10 + torch.einsum("thm,hmc->thc", hidden_units.abs(), down.abs()) * 2**-8
    assert ((codes.double() - exact.clamp(-448, 448)).abs() <= slack).all()
    assert codes.float().abs().max() == 448
    mix = torch.randn(131, 3, device=target.device)
    summed, total = (
        ops.mlp_codes(x, *weights, weights=mix, backend=target.backend),
        mix.double()[:, None] @ exact,
    )
    slack = total.abs() / 16 + 2**-10 + mix.abs().double()[:, None] @ (slack - exact.abs() / 16)
    assert ((summed.double() - total.clamp(-448, 448)).abs() <= slack).all()
    if target.device == "cuda":
        assert torch.equal(
            ops.mlp_codes(x[70:71], *weights, backend=target.backend).float(), codes[70:71].float()
        )


@pytest.mark.gpu
def test_mlp_codes_are_stored_at_their_slots():
    weights = [(torch.randn(2, *size) / 8).cuda().bfloat16() for size in [(128, 32), (128, 128), (128, 32)]]
    x, slots = torch.randn(70, 2, 128).cuda().bfloat16(), torch.randperm(192)[:70]
    slots[::9] = -1
    pages = torch.full((3, 2, 64, 32), 7, dtype=torch.uint8, device="cuda").transpose(1, 2)
    expected = pages.flatten(0, 1).clone()
    expected[slots[slots >= 0]] = ops.mlp_codes(x, *weights).view(torch.uint8)[slots >= 0]
    kernel_for(ops.resolve_backend("cuda"), store_mlp_codes)(x, *weights, slots.cuda(), pages.view(FP8))
    assert torch.equal(pages.flatten(0, 1), expected)
