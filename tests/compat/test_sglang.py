import itertools
from types import SimpleNamespace

import pytest
import torch

from sparse_attn.compat import sglang

FP8 = torch.float8_e4m3fn
SCALE = 192**-0.5


def halves(*shape):
    return torch.randn(shape).bfloat16()


def bounds(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)]).int()


def assert_output(found, expected):
    """Weights, the two parts of an extend and the result are each rounded to bfloat16."""
    torch.testing.assert_close(found.double(), expected[0], rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0", "any word"])
def test_act_quant(on, scale_fmt):
    x = halves(2, 3, 256)
    x[0, 0] = 0
    values, scales = sglang.act_quant(x, 128, scale_fmt)
    blocks = x.float().view(2, 3, 2, 128)
    expected = blocks.abs().amax(-1).clamp(min=1e-4) * (1 / 448)
    expected = expected.double().log2().ceil().exp2().float() if scale_fmt else expected
    assert torch.equal(scales, expected)
    assert torch.equal(
        values.float(), (blocks / expected[..., None]).clamp(-448, 448).to(FP8).float().flatten(2)
    )


def test_on_mi300_keys_are_quantized_and_scored_in_its_format(monkeypatch):
    properties = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    x = torch.randn(1, 9, 128, device="cpu")
    k, k_s = sglang.act_quant(x)
    assert torch.equal(k_s, x.abs().amax(-1, keepdim=True) * (1 / 224))
    assert torch.equal(k.view(torch.uint8), (x / k_s).to(torch.float8_e4m3fnuz).view(torch.uint8))
    found = sglang.fp8_index(k[:, :, None], k_s, k, k_s)
    torch.testing.assert_close(found, ((k.float() * k_s) @ (k.float() * k_s).mT).relu())
    properties.gcnArchName = "gfx950"
    assert sglang.act_quant(x)[0].dtype == FP8


@pytest.mark.parametrize(("batch", "last_axis"), [(1, ()), (3, (1,))])
def test_fp8_index(on, batch, last_axis):
    shapes = (batch, 5, 64, 128), (batch, 5, 64), (batch, 70, 128), (batch, 70)
    q, q_s, k, k_s = (torch.randint(-2, 3, shape).float() for shape in shapes)  # whose sums are exact
    found = sglang.fp8_index(
        q.to(FP8), q_s.view(*q_s.shape, *last_axis), k.to(FP8), k_s.view(*k_s.shape, *last_axis)
    )
    dots = torch.einsum("bmhd,bnd->bmhn", q, k).relu()
    assert torch.equal(found, torch.einsum("bmhn,bmh,bn->bmn", dots, q_s, k_s))


def test_sparse_forward(on, exact):
    q, kv, indices = halves(2, 3, 576), halves(50, 1, 576), torch.randint(-5, 50, (2, 1, 30)).int()
    out = sglang.tilelang_sparse_fwd(q, kv, indices, SCALE)
    assert out.shape == (1, 2, 3, 512)
    for t, picks in enumerate(indices[:, 0]):
        assert_output(out[0, t], exact(q[t], kv[picks[picks >= 0], 0], SCALE))


def test_the_fp8_cache_has_flashmlas_bytes(on):
    kv = halves(2, 5, 1, 576)
    cache = sglang.quantize_k_cache(kv)
    assert (cache.shape, cache.dtype) == ((2, 5, 1, 656), FP8)
    scales = cache[..., 512:528].view(torch.float32)
    torch.testing.assert_close(scales, kv[..., :512].float().unflatten(-1, (4, 128)).abs().amax(-1) / 448)
    latents = (cache[..., :512].float() * scales.repeat_interleave(128, -1)).bfloat16()
    torch.testing.assert_close(latents, kv[..., :512], rtol=2**-4 + 2**-8, atol=1e-4)
    assert torch.equal(cache[..., 528:].view(torch.bfloat16), kv[..., 512:])
    assert torch.equal(sglang.dequantize_k_cache(cache, 512), torch.cat([latents, kv[..., 512:]], -1))
    rounded = sglang.quantize_k_cache(kv, dv=512, scale_ue8m0=True)[..., 512:528].view(torch.float32)
    assert torch.equal(rounded.log2(), scales.log2().ceil())
    with pytest.raises(ValueError, match="dv must be 512 or None, got 256"):
        sglang.quantize_k_cache(kv, dv=256)


@pytest.mark.parametrize("starts", [None, [0, 700, 5, 9, 2999]])
@pytest.mark.parametrize("rows_of_each", [[1] * 5, [5], [2, 0, 3]])
def test_top_k_counts_from_each_start_and_looks_up_each_request(on, starts, rows_of_each):
    score = 10 + torch.randperm(5 * 6000).view(5, 6000) * 2.0**-20  # distinct, and all alike as float16
    lengths, table = (
        [3000, 2049, 2048, 0, 77],
        torch.randperm(5 * 3100).int().view(5, -1)[: len(rows_of_each), :3000],
    )
    row_starts, row_lengths = starts and torch.tensor(starts).int(), torch.tensor(lengths).int()
    picks = sglang.fast_topk_v2(score, row_lengths, 2048, row_starts)
    slots = sglang.fast_topk_transform_fused(
        score, row_lengths, table, bounds(rows_of_each), 2048, row_starts
    )
    offsets = torch.tensor([0, 9, 100_000, 7, 3]).int()
    ragged = sglang.fast_topk_transform_ragged_fused(score, row_lengths, offsets, 2048, row_starts)
    requests = [request for request, rows in enumerate(rows_of_each) for _ in range(rows)]
    for row, (start, length) in enumerate(zip(starts or [0] * 5, lengths, strict=True)):
        best = score[row, start : start + length].topk(min(2048, length)).indices.sort().values
        padding = [-1] * (2048 - len(best))
        assert picks[row].tolist() == best.tolist() + padding
        assert ragged[row].tolist() == (best + offsets[row]).tolist() + padding
        assert slots[row].tolist() == table[requests[row], best].tolist() + padding


@pytest.mark.parametrize("mask", ["causal", "tree", "tree and prefix"])
def test_extend(on, exact, mask):
    prefixes, news, cap = [70, 0, 3, 9], [4, 3, 0, 1], 1.5 * (on.type == "cpu")
    q, k, cache, slots = halves(9, 3, 576), halves(9, 1, 576), halves(99, 1, 576), torch.randperm(99).int()
    flags = [torch.rand(new, old + new) < 0.5 for old, new in zip(prefixes, news, strict=True)]
    masking = None, None
    if mask != "causal":
        masking = torch.cat([own.flatten() for own in flags]), bounds(own.numel() for own in flags).long()
    o, rows, lists = torch.full((9, 3, 512), torch.nan).bfloat16(), bounds(news), bounds(prefixes)
    tensors = q, k, k[..., :512].clone(), o, cache, cache[..., :512], rows, lists, slots
    sglang.extend_attention_fwd(*tensors, *masking, 4, None, cap, mask != "tree and prefix")
    for i, (old, new) in enumerate(zip(prefixes, news, strict=True)):
        keys = torch.cat([cache[slots[lists[i] : lists[i + 1]], 0], k[rows[i] : rows[i + 1], 0]])
        seen = torch.ones_like(flags[i]).tril(old) if mask == "causal" else flags[i]
        seen[:, :old] |= mask == "tree"
        for j in range(new):
            assert_output(o[rows[i] + j], exact(q[rows[i] + j], keys[seen[j]], 576**-0.5, cap))
    assert not o[8].any()  # a row of padding


def test_values_that_are_not_the_keys_never_pass_unnoticed(on):
    q, k, cache, o = halves(2, 3, 576), halves(2, 1, 576), halves(4, 1, 576), halves(2, 3, 512)
    tensors = q, k, halves(2, 1, 512), o, cache, cache[..., :512], bounds([2]), bounds([1]), bounds([])
    if on.type == "cpu":
        with pytest.raises(ValueError, match="v_extend must equal"):
            sglang.extend_attention_fwd(*tensors, None, None, 2)
    else:
        sglang.extend_attention_fwd(*tensors, None, None, 2)
        assert o.isnan().all()


def decode_arguments():
    cache = halves(200, 1, 576)
    return {
        "q": halves(3, 3, 576),
        "k_buffer": cache,
        "v_buffer": cache[..., :512],
        "o": halves(3, 3, 512),
        "kv_indptr": bounds([130, 0, 1, 50]),
        "kv_indices": torch.randperm(200),
        "attn_logits": torch.empty(3, 3, 8, 513),
        "num_kv_splits": 8,
        "sm_scale": SCALE,
        "logit_cap": 1.5 * cache.is_cpu,
    }


def rope_arguments(angles):
    return {
        "k_pe_tokens": halves(3, 1, 64),
        "kv_lora_rank": 512,
        "rotary_dim": 64,
        "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1),
        "positions": torch.tensor([4, 0, 2]),
        "use_rope": True,
    }


@pytest.mark.parametrize("style", ["plain", "off", "neox", "interleaved"])
def test_decode(on, exact, style):
    given, angles = decode_arguments(), 6 * torch.rand(5, 32)
    rope, before = rope_arguments(angles) | {"use_rope": style != "off"}, given["k_buffer"].clone()
    if style == "plain":
        sglang.decode_attention_fwd(**given)
    else:
        sglang.decode_attention_fwd_grouped_rope(**given, **rope, is_neox_style=style == "neox")
    assert torch.equal(given["k_buffer"], before)
    assert not given["o"][1].any()
    first, second = (
        (slice(512, 544), slice(544, 576)) if style == "neox" else (slice(512, None, 2), slice(513, None, 2))
    )
    for i, own in ((0, slice(0, 130)), (2, slice(130, 131))):
        query, keys = given["q"][i].double(), before[given["kv_indices"][own], 0].double()
        if style in ("neox", "interleaved"):
            for x in (query, keys[-1]):
                turned = (
                    torch.complex(x[..., first], x[..., second]) * (1j * angles[rope["positions"][i]]).exp()
                )
                x[..., first], x[..., second] = turned.real, turned.imag
            torch.testing.assert_close(
                rope["k_pe_tokens"][i, 0].double(), keys[-1, 512:], rtol=2**-7, atol=1e-5
            )
        assert_output(given["o"][i], exact(query, keys, SCALE, given["logit_cap"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_buffer": halves(200, 1, 512)}, "v_buffer must be the view"),
        ({"k_buffer": halves(200, 3, 576)}, "one KV head"),
        ({"num_kv_splits": torch.ones(3).int()}, "num_kv_splits must be an integer"),
        ({"kv_indptr": bounds([1, 1])}, "kv_indptr must have 4 entries"),
        ({"rotary_dim": 32}, "rotary_dim must cover the 64"),
        ({"kv_lora_rank": 256}, "kv_lora_rank must be the width of o"),
        ({"o": halves(2, 3, 512)}, "o must have shape"),
    ],
)
def test_what_is_not_served_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        sglang.decode_attention_fwd_grouped_rope(
            **decode_arguments() | rope_arguments(torch.rand(5, 32)) | change
        )


@pytest.mark.gpu
def test_the_ragged_adapters_replay_from_a_cuda_graph():
    """A capture fails if anything in it waits for the GPU."""
    with torch.device("cuda"):
        given, rope, lengths = (
            decode_arguments(),
            rope_arguments(torch.rand(5, 32)),
            torch.tensor([9, 70, 3]).int(),
        )
        k, rows, flags, score = halves(3, 1, 576), bounds([2, 1]), torch.rand(300) < 0.5, torch.randn(3, 6000)
        cached, table = (
            [given[name] for name in ("k_buffer", "v_buffer")],
            torch.randperm(200).int().view(2, -1),
        )
        lists, mask_bounds, extended = (
            (given["kv_indptr"], given["kv_indices"]),
            bounds([264, 1]),
            halves(3, 3, 512),
        )

    def call():
        sglang.decode_attention_fwd_grouped_rope(**given, **rope)
        sglang.extend_attention_fwd(
            given["q"], k, k[..., :512], extended, *cached, rows, *lists, flags, mask_bounds, 2
        )
        return given["o"], extended, sglang.fast_topk_transform_fused(score, lengths, table, rows, 8, lengths)

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = call()
    given["q"].normal_()
    score.normal_()
    given["kv_indptr"][1:] -= 60
    graph.replay()
    replayed = [result.clone() for result in replayed]
    assert all(map(torch.equal, replayed, call()))
