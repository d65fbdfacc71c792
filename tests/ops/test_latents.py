"""``sparse_mla`` with sinks, a second source of rows, and other widths, formats and strides."""

import pytest
import torch

from sparse_attn import ops
from tests.v4_pages import v4_pages

SCALE = 0.07
WIDTHS = [(512, 512), (160, 128), (1088, 1024)]


def make(tokens, heads, width, ks, device):
    """Return queries, sinks, and a cache and its indices for each of ``ks``. Query 0 has no keys."""
    inputs = [torch.randn(tokens, heads, width).bfloat16(), 3 + 2 * torch.randn(heads)]
    for keys, k in zip((300, 90), ks, strict=False):
        indices = torch.randint(-20, keys + 20, (tokens, k), dtype=torch.int32)
        indices[0] = -1
        inputs += [torch.randn(keys, width).bfloat16(), indices]
    return [tensor.to(device) for tensor in inputs]


def attend(q, sinks, kv, indices, extra_kv=None, extra_indices=None, **options):
    return ops.sparse_mla(
        q, kv, indices, SCALE, sinks=sinks, extra_kv=extra_kv, extra_indices=extra_indices, **options
    )


def oracle(q, sinks, *sources, value_dim=512):
    """Dense attention in float64, in which a key weighs as often as it is listed."""
    sources = [part.flatten(0, -2) for part in sources]
    keys = torch.cat(sources[::2]).double()
    pairs = zip(sources[::2], sources[1::2], strict=True)
    counts = [(listed[..., None] == torch.arange(len(kv), device=q.device)).sum(1) for kv, listed in pairs]
    weights = (q.double() @ keys.T * SCALE).exp() * torch.cat(counts, 1)[:, None]
    total = weights.sum(-1) + (0 if sinks is None else sinks.double().exp())
    return weights @ keys[:, :value_dim] / total.clamp(min=1e-300)[..., None], total.log()


def assert_near(found, expected):
    (out, lse), (exact, exact_lse) = found, expected
    # Kernels round each probability to bfloat16, then the output.
    assert ((out - exact).norm(dim=-1) <= 2**-7 * exact.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), exact_lse, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("heads", [5, 70])
@pytest.mark.parametrize("ks", [(130,), (70, 200), (0, 65), (65, 0), (0, 0)], ids=str)
def test_one_softmax_covers_both_sources_and_the_sink(target, heads, ks):
    q, sinks, *sources = make(4, heads, 512, ks, target.device)
    for own in (sinks, None):
        for splits in (1, 2, 3):
            found = attend(q, own, *sources, splits=splits, backend=target.backend)
            assert_near(found, oracle(q, own, *sources))


@pytest.mark.parametrize("heads", [5, 70])
@pytest.mark.parametrize(("width", "value_dim"), WIDTHS[1:])
def test_other_widths(target, heads, width, value_dim):
    inputs = make(4, heads, width, (330,), target.device)
    for splits in (1, 2, 3):
        found = attend(*inputs, value_dim=value_dim, splits=splits, backend=target.backend)
        assert_near(found, oracle(*inputs, value_dim=value_dim))


@pytest.mark.parametrize("heads", [5, 70])
def test_deepseek_v4s_fp8_pages_are_read_in_place(target, heads):
    q, sinks, _, indices, _, extra_indices = make(4, heads, 512, (130, 200), target.device)
    (kv, rows), (extra_kv, extra_rows) = v4_pages(5, 61, target.device), v4_pages(45, 2, target.device)
    for splits in (1, 2, 3):
        found = attend(q, sinks, kv, indices, extra_kv, extra_indices, splits=splits, backend=target.backend)
        assert_near(found, oracle(q, sinks, rows, indices, extra_rows, extra_indices))


@pytest.mark.parametrize("heads", [5, 70])
def test_strided_rows_are_read_in_place(target, heads):
    q, sinks, kv, indices, extra_kv, extra_indices = make(4, heads, 512, (70, 200), target.device)
    spaced = kv.new_full((300, 2, 520), torch.nan)[:, 1, 8:].copy_(kv)
    pages = kv.new_full((6, 17, 528), torch.nan)[:, 1:16, :512].copy_(extra_kv.view(6, 15, 512))
    found = attend(q, sinks, spaced, indices, pages, extra_indices, splits=1, backend=target.backend)
    assert_near(found, oracle(q, sinks, kv, indices, extra_kv, extra_indices))


@pytest.mark.gpu
@pytest.mark.parametrize("ks", [(1, 1), (128, 64), (100, 300), (5000, 70)], ids=str)
def test_many_queries_with_two_sources(kernel, ks):
    q, sinks, *sources = make(300, 70, 512, ks, "cuda")
    sources[1][1::2, 200:] = -1
    found = attend(q, sinks, *sources, splits=1, backend=kernel)
    assert_near(found, oracle(q, sinks, *sources))
    assert torch.equal(attend(q, sinks, *sources, splits=1, backend=kernel)[0], found[0])


@pytest.mark.parametrize("heads", [5, 70])
@pytest.mark.parametrize(("width", "value_dim"), [*WIDTHS, (320, 256)])
def test_gradients_reach_both_sources_and_the_sinks(target, heads, width, value_dim):
    inputs = make(4, heads, width, (70, 200), target.device)
    inputs[4] = inputs[4].view(6, 15, width).clone()
    learners = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    found = attend(*inputs, value_dim=value_dim, splits=1, backend=target.backend)
    expected = oracle(*inputs, value_dim=value_dim)
    assert_near(found, expected)
    upstream = [torch.randn_like(result) for result in found]
    exact = torch.autograd.grad(expected, learners, [gradient.double() for gradient in upstream])
    for ours, theirs in zip(torch.autograd.grad(found, learners, upstream), exact, strict=True):
        assert (ours - theirs).float().norm() <= 2**-6 * theirs.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "value_dim"), WIDTHS)
def test_the_indexer_learns_from_keys_of_other_widths(kernel, width, value_dim):
    q, _, kv, indices = make(4, 70, width, (200,), "cuda")
    index = [torch.randn(shape, device="cuda").bfloat16() / 4 for shape in [(4, 8, 128), (300, 128), (4, 8)]]
    found, expected = (
        ops.indexer_loss(*index, q, kv, SCALE, indices=indices, backend=backend)
        for backend in (kernel, "reference")
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


def test_bad_sinks_and_second_sources_are_refused():
    q, sinks, kv, indices, extra_kv, extra_indices = make(2, 3, 576, (4, 4), "cpu")
    for arguments, message in [
        ((sinks[:2], kv, indices), r"sinks must have shape \[3\]"),
        ((sinks.bfloat16(), kv, indices), r"sinks must be torch\.float32, got"),
        ((None, kv, indices, extra_kv), "pass both or neither"),
        ((None, kv, indices, ops.pack_kv(extra_kv), extra_indices), "extra_kv must have shape"),
        ((None, kv, indices, extra_kv, extra_indices[:1]), "extra_indices must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(q, *arguments)


def test_deepseek_v4s_pages_are_refused_as_rows_and_for_dense_attention():
    q, _, _, indices = make(2, 3, 512, (4,), "cpu")
    pages, _ = v4_pages(2, 8)
    with pytest.raises(ValueError, match=r"kv must be \[pages, page_size, 584\]"):
        attend(q, None, pages[0], indices)
    with pytest.raises(ValueError, match="list their rows for sparse_mla"):
        ops.dense_mla(q, pages, SCALE)
