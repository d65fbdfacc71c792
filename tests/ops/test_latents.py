"""``sparse_mla`` with sinks and a second source of rows."""

import pytest
import torch

from sparse_attn import ops

SCALE = 0.07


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
    q, sinks, *sources = make(4, heads, 576, ks, target.device)
    for own in (sinks, None):
        for splits in (1, 2, 3):
            found = attend(q, own, *sources, splits=splits, backend=target.backend)
            assert_near(found, oracle(q, own, *sources))


@pytest.mark.parametrize("heads", [5, 70])
def test_gradients_reach_both_sources_and_the_sinks(target, heads):
    inputs = make(4, heads, 576, (70, 200), target.device)
    learners = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    found, expected = attend(*inputs, backend=target.backend), oracle(*inputs)
    upstream = [torch.randn_like(result) for result in found]
    exact = torch.autograd.grad(expected, learners, [gradient.double() for gradient in upstream])
    for ours, theirs in zip(torch.autograd.grad(found, learners, upstream), exact, strict=True):
        assert (ours - theirs).float().norm() <= 2**-6 * theirs.float().norm()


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
