"""With few heads, neighbouring queries of a long prefill gather the union of their lists."""

import pytest
import torch

from sparse_attn import ops, reference
from tests.ops.conftest import needs_nvcc
from tests.ops.test_attention import SCALE, assert_attention
from tests.v4_pages import v4_pages

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

TOKENS, KEYS = 603, 5000  # enough for a group on each SM, and three over


def neighbourly_lists(k):
    """Each query picks ``k`` of the same 1.3 ``k`` keys, but for a few groups of every other kind."""
    lists = torch.randperm(KEYS)[torch.rand(TOKENS, k * 13 // 10).argsort(1)[:, :k]].int()
    lists[20:, ::9] = torch.tensor([-1, KEYS, -(2**31)]).repeat(TOKENS)[20:TOKENS, None]
    lists[0:4] = torch.arange(4 * k).view(4, k) % KEYS  # too little in common
    lists[5, 0] = lists[5, -1]  # a key that counts twice
    lists[10] = -1
    lists[12:16] = -1
    lists[17, 1:] = -1
    return lists.cuda()


@needs_nvcc
@pytest.mark.parametrize("k", [1, 70, 513, 3072])
def test_a_union_holds_each_key_of_its_group_once(k):
    from sparse_attn.tilelang_kernels.sparse_mla.list_union import list_union

    lists = neighbourly_lists(k)
    union = list_union(lists, KEYS)
    indices, ends, members = (part.cpu() for part in union)
    assert ends[[3, -1]].tolist() == [0, 0] and (ends[5:-1] > 0).all() == (k > 1)
    assert k == 1 or ends[1] == 0
    assert 4 * k > KEYS or ends[0] == 0
    for group in ends.nonzero()[:20, 0].tolist():
        held = indices[group, : ends[group]]
        assert (
            len(held.unique()) == len(held)
            and (indices[group, len(held) : -len(held) % 64 + len(held)] < 0).all()
        )
        bits = members[group, :, :, None] >> torch.arange(32) & 1
        for query, own in enumerate(lists[4 * group : 4 * group + 4].cpu()):
            listed = held[bits[:, query].flatten()[: len(held)].bool()]
            assert sorted(listed.tolist()) == sorted(own[(own >= 0) & (own < KEYS)].tolist())


@pytest.mark.parametrize(("heads", "k"), [(16, 2048), (16, 70), (5, 300)])
@pytest.mark.parametrize("store", [torch.clone, ops.pack_kv], ids=["bfloat16", "fp8"])
def test_each_query_attends_to_its_own_list_alone(store, heads, k):
    q = torch.randn(heads, TOKENS, 576, device="cuda").bfloat16().transpose(0, 1)
    kv, lists = store(torch.randn(KEYS, 576, device="cuda").bfloat16()), neighbourly_lists(k)
    out, lse = ops.sparse_mla(q, kv, lists, SCALE)
    rows = [*range(28), *range(TOKENS - 8, TOKENS)]
    assert_attention((out[rows], lse[rows]), q[rows], kv, lists[rows])
    for _ in range(20):
        assert torch.equal(ops.sparse_mla(q, kv, lists, SCALE)[0], out)


def test_deepseek_v4s_fp8_pages_are_read_in_place():
    q, (pages, rows) = (
        torch.randn(TOKENS, 16, 512, device="cuda").bfloat16(),
        v4_pages(KEYS // 50, 50, "cuda"),
    )
    lists = neighbourly_lists(150)
    out, lse = ops.sparse_mla(q, pages, lists, SCALE)
    exact, exact_lse = reference.sparse_mla(q.float(), rows.float(), lists, SCALE)
    assert ((out - exact).norm(dim=-1) <= 2**-7 * exact.norm(dim=-1)).all()
    torch.testing.assert_close(lse, exact_lse, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("heads", "logit_cap"), [(16, 0.0), (5, 0.0), (16, 2.0)])
def test_results_and_gradients_with_sinks_match_the_reference(heads, logit_cap):
    q, kv, d_out = (
        torch.randn(shape, device="cuda").bfloat16()
        for shape in [(TOKENS, heads, 576), (KEYS, 576), (TOKENS, heads, 512)]
    )
    lists, sinks = neighbourly_lists(150), 3 + torch.randn(heads, device="cuda")

    def run(attend, dtype):
        leaves = [q.to(dtype, copy=True), kv.to(dtype, copy=True), sinks.clone()]
        own_q, own_kv, own_sinks = (leaf.requires_grad_() for leaf in leaves)
        out, lse = attend(own_q, own_kv, lists, SCALE, logit_cap=logit_cap, sinks=own_sinks)
        return out, lse, *torch.autograd.grad(out, leaves, d_out.to(dtype))

    for found, exact in zip(
        run(ops.sparse_mla, torch.bfloat16), run(reference.sparse_mla, torch.float32), strict=True
    ):
        # Weights, their gradients and the result are each rounded to bfloat16.
        assert (found - exact).norm() <= 2**-7 * exact.norm()
        assert (found - exact).abs().max() <= 2**-5 * exact.abs().max()


def test_gradients_repeat_bitwise_on_request(deterministic):
    q, kv = (
        torch.randn(shape, device="cuda").bfloat16().requires_grad_()
        for shape in [(TOKENS, 16, 576), (KEYS, 576)]
    )
    out, _ = ops.sparse_mla(q, kv, neighbourly_lists(150), SCALE)
    d_out = torch.randn_like(out)
    first, second = (torch.autograd.grad(out, kv, d_out, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    torch.use_deterministic_algorithms(False)
    unordered = torch.autograd.grad(out, kv, d_out)[0].float()
    assert (first - unordered).norm() <= 2**-8 * unordered.norm()  # some sums round the other way
