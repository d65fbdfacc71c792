import math

import pytest
import torch

from sparse_attn import ops, reference
from sparse_attn.tilelang_kernels.runtime import launch

FP8 = torch.float8_e4m3fn
# Hopper's FP8 GEMM cuts each term to about 13 bits of the largest, or of the sum so far. Those errors
# add up, so they are judged against the terms' magnitudes. Small integers lose nothing, and must be exact.
FP8_GEMM_ERROR = 2**-11


def make(tokens, heads, keys, width=128, device="cpu"):
    """``keys`` is a count, or pages and page size."""
    keys = (keys,) if isinstance(keys, int) else keys
    tensors = torch.randn(tokens, heads, width).to(FP8), torch.randn(*keys, width).to(FP8)
    return [t.to(device) for t in (*tensors, torch.rand(keys) + 0.5, torch.randn(tokens, heads))]


def random_windows(tokens, columns, device):
    starts = torch.randint(-5, columns // 2 + 1, (tokens,), dtype=torch.int32)
    ends = torch.randint(0, columns + 9, (tokens,), dtype=torch.int32)
    return {"starts": starts.to(device), "ends": ends.to(device)}


def assert_scores(found, q, keys, key_scale, weights, starts=None, ends=None):
    """The oracle, in float64. ``keys`` is [N, D], or [T, N, D] with each query's own."""
    dots = q.double() @ keys.double().mT
    expected = (dots.relu() * weights.double()[..., None]).sum(1) * key_scale
    terms = q.double().abs() @ keys.double().abs().mT
    slack = (terms * weights.abs()[..., None]).sum(1) * key_scale * FP8_GEMM_ERROR
    if starts is not None:
        column = torch.arange(expected.shape[1], device=q.device)
        expected.masked_fill_((column < starts[:, None]) | (column >= ends[:, None]), -math.inf)
    assert found.shape == expected.shape
    assert ((found == expected) | ((found - expected).abs() <= slack)).all()


def test_relu_comes_before_the_weights(target):
    q, keys = torch.zeros(2, 2, 128), torch.zeros(2, 128)
    q[:, 0, 0] = q[:, 1, 1] = 1
    keys[:, :2] = torch.tensor([[3, -4], [1, 1]])
    inputs = q.to(FP8), keys.to(FP8), torch.ones(2), torch.tensor([[1.0, 1], [-1, 1]])
    scores = ops.index_scores(*(t.to(target.device) for t in inputs), backend=target.backend)
    assert scores.tolist() == [[3, 2], [-3, 0]]


@pytest.mark.parametrize(
    ("heads", "width"), [(1, 128), (16, 128), (24, 128), (64, 128), (128, 128), (16, 64), (16, 32)]
)
def test_scores_inside_windows_and_minus_infinity_outside(target, heads, width):
    for tokens, keys in [(1, 1), (3, 64), (37, 65), (70, 2500)]:
        inputs = make(tokens, heads, keys, width, target.device)
        assert_scores(ops.index_scores(*inputs, backend=target.backend), *inputs)
        windows = random_windows(tokens, keys, target.device)
        assert_scores(ops.index_scores(*inputs, **windows, backend=target.backend), *inputs, **windows)


@pytest.mark.parametrize("heads", [1, 64])
@pytest.mark.parametrize("tokens", [1, 70])
def test_small_integers_score_exactly(target, heads, tokens):
    q, keys, key_scale, weights = (
        torch.randint(-3, 4, t.shape).to(t) for t in make(tokens, heads, 2500, device=target.device)
    )
    expected = ((q.double() @ keys.double().T).relu() * weights[..., None]).sum(1) * key_scale
    assert torch.equal(
        ops.index_scores(q, keys, key_scale, weights, backend=target.backend).double(), expected
    )


def shared_pages(keys, key_scale):
    """Views into one buffer whose pages hold keys, then scales, then a gap."""
    pages, page_size, width = keys.shape
    buffer = keys.new_full((pages, page_size * width + 16 * page_size), 255, dtype=torch.uint8)
    key_view = buffer[:, : page_size * width].view(FP8).unflatten(1, (page_size, width))
    scale_view = buffer[:, page_size * width : page_size * (width + 4)].view(torch.float32)
    return key_view.copy_(keys), scale_view.copy_(key_scale)


@pytest.mark.parametrize("page_size", [1, 16, 64, 128])
@pytest.mark.parametrize(("sequences", "group"), [(1, 1), (5, 1), (3, 2), (2, 19), (1, 40)])
def test_paged_scores_and_slots(target, page_size, sequences, group):
    tokens, width = sequences * group, 640 // page_size
    q, keys, key_scale, weights = make(tokens, 64, (sequences * width + 3, page_size), device=target.device)
    table = torch.randperm(len(keys))[: sequences * width].view(sequences, -1).int().to(target.device)
    windows = random_windows(tokens, 640, target.device)
    inputs = q, *shared_pages(keys, key_scale), weights
    options = {**windows, "page_table": table, "backend": target.backend}
    own = table.long().repeat_interleave(group, dim=0)
    scores = ops.index_scores(*inputs, **options)
    assert_scores(scores, q, keys.float()[own].flatten(1, 2), key_scale[own].flatten(1), weights, **windows)

    columns = ops.select_tokens(*inputs, 100, **options)
    assert torch.equal(columns, reference.topk(scores, 100, **windows))
    slots = own.gather(1, columns.long().clamp(min=0) // page_size) * page_size + columns % page_size
    assert (
        ops.select_tokens(*inputs, 100, slots=True, **options).tolist()
        == slots.where(columns >= 0, -1).tolist()
    )


@pytest.mark.parametrize("tokens", [1, 9])
def test_pages_that_do_not_exist_are_not_read(target, tokens):
    inputs = make(tokens, 16, (2, 64), device=target.device)
    options = {
        "page_table": torch.tensor([1, -1, 2**30], dtype=torch.int32, device=target.device),
        "backend": target.backend,
    }
    assert not ops.index_scores(*inputs, **options)[:, 64:].any()
    slots = ops.select_tokens(*inputs, 192, slots=True, **options)
    assert slots.tolist() == [list(range(64, 128)) + [-1] * 128] * tokens


@pytest.mark.parametrize("tokens", [1, 9])
def test_nan_keys_matter_only_inside_a_window(target, tokens):
    q, keys, key_scale, weights = make(tokens, 16, 200, device=target.device)
    keys.view(torch.uint8)[[3, 150]] = 0x7F
    key_scale[151] = math.nan
    ends = torch.full((tokens,), 150, dtype=torch.int32, device=target.device)
    scores = ops.index_scores(q, keys, key_scale, weights, ends=ends, backend=target.backend)
    assert scores.isnan().any(0).nonzero().flatten().tolist() == [3]
    assert scores[:, 150:].isneginf().all()


def test_pages_without_a_table_are_read_in_order(target):
    q, keys, key_scale, weights = make(9, 16, (3, 64), device=target.device)
    scores = ops.index_scores(q, *shared_pages(keys, key_scale), weights, backend=target.backend)
    assert_scores(scores, q, keys.flatten(0, 1), key_scale.flatten(), weights)


def test_empty_inputs(target):
    for tokens, keys in [(0, 5), (2, 0)]:
        inputs = make(tokens, 16, keys, device=target.device)
        assert ops.index_scores(*inputs, backend=target.backend).shape == (tokens, keys)
        assert ops.select_tokens(*inputs, 3, backend=target.backend).tolist() == [[-1] * 3] * tokens


@pytest.mark.gpu
def test_a_query_scores_the_same_alone_and_in_a_prefill(kernel):
    q, keys, key_scale, weights = make(50, 64, 5000, device="cuda")
    together = ops.index_scores(q, keys, key_scale, weights, backend=kernel)
    for _ in range(20):
        assert torch.equal(ops.index_scores(q, keys, key_scale, weights, backend=kernel), together)
    for t in (0, 13, 49):
        alone = ops.index_scores(q[t : t + 1], keys, key_scale, weights[t : t + 1], backend=kernel)
        assert torch.equal(alone[0], together[t])


@pytest.mark.gpu
@pytest.mark.parametrize("rows_held", [1, 7, 25])
def test_picks_do_not_depend_on_the_chunk_size(kernel, rows_held, monkeypatch):
    inputs = make(50, 16, (80, 64), device="cuda")
    table = torch.randperm(80).view(5, 16).int().cuda()
    options = {**random_windows(50, 1024, "cuda"), "page_table": table, "slots": True, "backend": kernel}
    whole = ops.select_tokens(*inputs, 64, **options)
    monkeypatch.setattr(launch, "SCRATCH_BYTES", rows_held * 1024 * 4)
    assert torch.equal(ops.select_tokens(*inputs, 64, **options), whole)


@pytest.mark.parametrize("block_size", [16, 128])
@pytest.mark.parametrize("paged", [False, True])
def test_only_candidate_blocks_are_picked_from(target, block_size, paged):
    inputs = make(12, 64, (60, 64) if paged else 1280, device=target.device)
    table = torch.randperm(60).view(3, 20).int().to(target.device) if paged else None
    windows = random_windows(12, 1280, target.device)
    options = {**windows, "page_table": table, "backend": target.backend}
    blocks = torch.rand(12, 1280 // block_size).topk(7).indices.sort().values.int().to(target.device)
    blocks[::3, 4:] = -1
    scores = ops.index_scores(*inputs, **options).cpu()
    picks = ops.select_tokens(*inputs, 90, blocks=blocks, block_size=block_size, **options)
    for row, own, start, found in zip(
        scores, blocks.tolist(), windows["starts"].clamp(min=0).tolist(), picks.tolist(), strict=True
    ):
        candidates = [s for s in row.isfinite().nonzero()[:, 0].tolist() if (s - start) // block_size in own]
        best = sorted(sorted(candidates, key=lambda s, row=row: -row[s])[:90])
        assert found == best + [-1] * (90 - len(best))
    if paged:
        slots = table.repeat_interleave(4, dim=0).gather(1, picks.long().clamp(min=0) // 64) * 64 + picks % 64
        found = ops.select_tokens(*inputs, 90, blocks=blocks, block_size=block_size, slots=True, **options)
        assert torch.equal(found, slots.where(picks >= 0, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("paged", [False, True])
def test_filtering_while_scoring_picks_the_same(heads, paged, monkeypatch):
    """Ordinary rows settle from their lists. Rows of ties or NaN cannot, and are scored again."""
    from sparse_attn.tilelang_kernels.topk import select_tokens

    if ops.resolve_backend("cuda") != "hopper":
        pytest.skip("only the hopper backend filters")
    tokens, length = 2 * 301, 1100 * 64
    q, keys, key_scale, weights = make(tokens, heads, (2200, 64) if paged else length - 9, device="cuda")
    weights[5], weights[400, 0] = 0, math.nan
    keys[1::2], key_scale[1::2] = keys[:-1:2], key_scale[:-1:2]  # twins, of which a cut can part some
    ends = torch.randint(length - 3000, length + 9, (tokens,), dtype=torch.int32).cuda()
    ends[10:20] = torch.tensor([0, 1, 63, 64, 65, 2047, 2048, 2049, 4000, 9000])
    windows = {"starts": torch.randint(2, (tokens,), dtype=torch.int32).cuda() * 777, "ends": ends}
    table = torch.randperm(2200).view(2, -1).int().cuda() if paged else None
    monkeypatch.setattr(select_tokens, "FILTER_COLUMNS", 1 << 16)
    rescored, select_unsettled = [], select_tokens.select_unsettled
    monkeypatch.setattr(
        select_tokens,
        "select_unsettled",
        lambda *a: rescored.append(a[1].ends.nonzero()) or select_unsettled(*a),
    )
    inputs = q, keys, key_scale, weights
    expected = reference.topk(ops.index_scores(*inputs, **windows, page_table=table), 2047, **windows)
    assert torch.equal(ops.select_tokens(*inputs, 2047, **windows, page_table=table), expected)
    assert torch.cat(rescored).flatten().tolist() == [5, 400]
    if paged:
        pages = table.repeat_interleave(301, dim=0).gather(1, expected.long().clamp(min=0) // 64)
        slots = ops.select_tokens(*inputs, 2047, **windows, page_table=table, slots=True)
        assert torch.equal(slots, (pages * 64 + expected % 64).where(expected >= 0, -1))
