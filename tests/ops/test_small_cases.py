"""Each kernel on small, ragged inputs: quick enough to run under compute-sanitizer."""

import pytest
import torch

from sparse_attn import ops, reference

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("cuda", dtype)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32).cuda()


def check(op, backend, *arguments, **options):
    """Loosely: the other files judge precision."""
    found = getattr(ops, op)(*arguments, **options, backend=backend)
    expected = getattr(reference, op)(*arguments, **options)
    for a, b in zip(*(r if isinstance(r, tuple) else [r] for r in (found, expected)), strict=True):
        torch.testing.assert_close(a.float(), b.float(), rtol=2**-3 if a.dtype == FP8 else 0.01, atol=0.05)


def test_quantisation():
    check("act_quant", "auto", normal(3, 384))
    check("pack_kv", "auto", normal(5, 576))
    check("unpack_kv", "auto", ops.pack_kv(normal(5, 576)))


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 140_001), (20, 40_001), (150, 9001), (150, 1001), (150, 2047)]
)
def test_topk(rows, columns):
    for scores in (normal(rows, columns, dtype=torch.float32), torch.zeros(rows, columns).cuda()):
        assert torch.equal(ops.topk(scores, 99), reference.topk(scores, 99))


@pytest.mark.parametrize("tokens", [2, 18])
def test_indexer(kernel, tokens):
    q, keys = integers(-2, 3, tokens, 13, 128).to(FP8), integers(-2, 3, 5, 24, 128).to(FP8)
    inputs = q, keys, integers(1, 3, 5, 24).float(), integers(-2, 3, tokens, 13).float()
    options = {"ends": integers(-9, 99, tokens), "page_table": integers(-1, 7, 2, 3)}
    check("index_scores", kernel, *inputs, **options)
    blocks = torch.tensor([0, 2, 4, 9, -1], dtype=torch.int32).repeat(tokens, 1).cuda()
    for extra in ({}, {"blocks": blocks, "block_size": 16}):
        picks = ops.select_tokens(*inputs, 20, slots=True, **options, **extra, backend=kernel)
        assert torch.equal(picks, reference.select_tokens(*inputs, 20, slots=True, **options, **extra))


def test_filtered_selection(monkeypatch):
    from sparse_attn.tilelang_kernels.topk import select_tokens

    monkeypatch.setattr(select_tokens, "FILTER_COLUMNS", 1 << 14)
    q, keys = integers(-2, 3, 259, 13, 128).to(FP8), integers(-2, 3, 16_411, 128).to(FP8)
    inputs = q, keys, integers(1, 3, 16_411).float(), integers(-1, 2, 259, 13).float()
    inputs[3][7] = 0  # all ties, so scored again
    ends = integers(-9, 16_499, 259)
    assert torch.equal(*(side.select_tokens(*inputs, 99, ends=ends) for side in (ops, reference)))


@pytest.mark.parametrize("splits", [1, 4, 9])
def test_sparse_mla(kernel, splits):
    q, kv, indices = normal(2, 70, 576), normal(50, 576), integers(-9, 59, 2, 270)
    for cache in (kv, ops.pack_kv(kv)):
        check("sparse_mla", kernel, q, cache, indices, 0.07, splits=splits)


@pytest.mark.parametrize("tokens", [2, 74])
def test_blocks(kernel, tokens):
    windows = {"starts": integers(0, 2, tokens) * 7, "ends": integers(-9, 700, tokens)}
    options = windows | {"page_table": integers(-1, 30, 2, 27)}
    check("mlp_codes", kernel, normal(tokens, 2, 128), *(normal(2, n, 32) / 16 for n in (128, 128, 32)))
    check(
        "block_scores",
        kernel,
        normal(tokens, 6, 32, dtype=FP8),
        normal(29, 24, 2, 32, dtype=FP8),
        16,
        **options,
    )
    check("rank_blocks", kernel, normal(tokens, 6, 45, dtype=torch.float16), 16, groups=2, **windows)
    check("best_blocks", kernel, normal(tokens, 2, 45, dtype=torch.float16), 9, 16, **windows)
    check(
        "threshold_blocks", kernel, normal(tokens, 6, 45, dtype=torch.float16), 0.9, 16, groups=2, **windows
    )
    check("sample_blocks", kernel, normal(tokens, 6, 45, dtype=torch.float16), 0.2, 16, groups=2, **windows)
    codes = ops.key_codes(normal(29 * 24, 2, 128)).view(29, 24, 2, -1)
    check("key_scores", kernel, normal(tokens, 6, 128), codes, 64, 0.1, **options)
    caches = normal(29, 24, 2, 128), normal(29, 24, 2, 128)
    check(
        "block_sparse_attention",
        kernel,
        normal(tokens, 6, 128),
        *caches,
        integers(-1, 50, tokens, 2, 21),
        16,
        **options,
    )


@pytest.mark.parametrize("tokens", [2, 74])
def test_blocks_of_an_fp8_cache(kernel, tokens):
    options = {"ends": integers(-9, 700, tokens), "page_table": integers(-1, 30, 2, 27)}
    options |= {name: normal(29, 24, 2, dtype=torch.float32) for name in ("key_scale", "value_scale")}
    inputs = normal(tokens, 6, 128), normal(29, 24, 2, 128, dtype=FP8), normal(29, 24, 2, 128, dtype=FP8)
    check("block_sparse_attention", kernel, *inputs, integers(-1, 12, tokens, 2, 21), 64, **options)


def check_gradients(op, backend, leaves, *arguments, **options):
    found = []
    for side in (backend, "reference"):
        own = [leaf.detach().requires_grad_() for leaf in leaves]
        result = getattr(ops, op)(*own, *arguments, **options, backend=side)
        found.append(torch.autograd.grad((result if op == "indexer_loss" else result[0]).sum(), own))
    for actual, expected in zip(*found, strict=True):
        assert (actual - expected).float().norm() < 0.05 * expected.float().norm()


@pytest.mark.parametrize("tokens", [2, 74])
def test_blocks_of_width80_under_a_soft_cap(kernel, tokens):
    options = {"ends": integers(1, 700, tokens), "page_table": integers(-1, 30, 2, 27), "logit_cap": 2.0}
    q, caches, blocks = normal(tokens, 6, 80), normal(2, 29, 24, 2, 80), integers(-1, 50, tokens, 2, 21)
    check("block_sparse_attention", kernel, q, *caches, blocks, 16, **options)
    check_gradients("block_sparse_attention", kernel, (q, *caches), blocks, 16, **options)
    rows, scales = ops.act_quant(caches, block_size=80)
    options |= {"key_scale": scales[0, ..., 0], "value_scale": scales[1, ..., 0]}
    check("block_sparse_attention", kernel, q, *rows, blocks, 16, **options)


def test_backward(kernel):
    q, kv, indices = normal(2, 70, 576), normal(50, 576), integers(-9, 59, 2, 270)
    check_gradients("sparse_mla", kernel, (q, kv), indices, 0.07)
    indexer = normal(2, 70, 128), normal(50, 128), normal(2, 70, dtype=torch.float32) / 100
    check_gradients("indexer_loss", kernel, indexer, q, kv, 0.07, indices=indices)
    heads = normal(74, 6, 128), normal(29, 24, 2, 128), normal(29, 24, 2, 128)
    options = {"ends": integers(-9, 700, 74), "page_table": integers(-1, 30, 2, 27)}
    check_gradients("block_sparse_attention", kernel, heads, integers(-1, 50, 74, 2, 21), 16, **options)
