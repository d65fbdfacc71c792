"""The gradients of both attention ops, against float64 autograd of dense attention under a mask."""

import math

import pytest
import torch

from sparse_attn import ops

SCALE = 192**-0.5


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def gradients(attend, inputs, d_out, d_lse):
    leaves = [part.detach().requires_grad_() for part in inputs]
    out, lse = attend(*leaves)
    return torch.autograd.grad([out, lse], leaves, [d_out.to(out.dtype), d_lse.to(lse.dtype)])


def dense(logits, times_listed, mix):
    """Each key counts as often as it is listed. A row without keys has output 0, and no gradient."""
    empty = (times_listed == 0).all(-1, keepdim=True)
    logits = (logits + times_listed.double().log()).masked_fill(empty, 0)
    return mix(logits.softmax(-1).masked_fill(empty, 0)), logits.logsumexp(-1).masked_fill(empty[..., 0], 0)


def assert_gradients(attend, oracle, inputs, width):
    """Returns the gradients."""
    q = inputs[0]
    d_out, d_lse = (
        normal(*q.shape[:2], width, device=q.device, dtype=q.dtype),
        q.new_empty(q.shape[:2]).float(),
    )
    d_lse.normal_(0, width**0.5)  # so that it weighs as much as the output's
    found = gradients(attend, inputs, d_out, d_lse)
    expected = gradients(oracle, [part.double().nan_to_num(0) for part in inputs], d_out, d_lse)
    for actual, exact in zip(found, expected, strict=True):
        # The output, the weights, the logits' gradient and the result are each rounded to the dtype once.
        eps, errors, sizes = torch.finfo(q.dtype).eps, (actual - exact).norm(dim=-1), exact.norm(dim=-1)
        assert errors.norm() <= eps * sizes.norm()
        assert (errors <= 2 * eps * (sizes + sizes.square().mean().sqrt())).all()  # no row hides in the sum
        assert not actual[sizes == 0].any()
    return found


def mla_inputs(tokens, heads, k, device, keys=300):
    indices = torch.randint(keys, (tokens, k), dtype=torch.int32).to(device)
    return normal(tokens, heads, 576, device=device), normal(keys, 576, device=device), indices


def assert_mla(target, q, kv, indices, scale=SCALE, cap=0.0):
    def oracle(q, kv):
        kv = kv.flatten(0, -2)
        logits = q @ kv.T * scale
        listed = (indices[..., None] == torch.arange(len(kv), device=kv.device)).sum(1)[:, None]
        return dense(cap * torch.tanh(logits / cap) if cap else logits, listed, lambda p: p @ kv[:, :512])

    def attend(q, kv):
        return ops.sparse_mla(q, kv, indices, scale, logit_cap=cap, backend=target.backend)

    return assert_gradients(attend, oracle, (q, kv), 512)


def test_mla_at_the_size_that_broke_others(target):
    assert_mla(target, *mla_inputs(128, 64, 64, target.device))


@pytest.mark.parametrize("heads", [1, 3, 24, 33, 96, 128])
def test_mla_every_head(target, heads):
    q, kv, indices = mla_inputs(3, heads, 330, target.device)
    indices[:, ::7] = torch.tensor([[-1], [300], [2**31 - 1]], dtype=torch.int32, device=target.device)
    assert_mla(target, q, kv, indices)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("k", [1, 63, 64, 65, 128, 192, 2048])
def test_mla_every_tile_count(target, k):
    assert_mla(target, *mla_inputs(4, 64, k, target.device))


@pytest.mark.parametrize(("scale", "cap"), [(SCALE, 1.5), (-SCALE, 0.0), (0.0, 0.0)])
def test_mla_scales_and_caps(target, scale, cap):
    assert_mla(target, *mla_inputs(2, 64, 200, target.device), scale, cap)


def test_mla_gives_nothing_to_unselected_rows_and_takes_nothing_from_them(target):
    q, buffer, _ = mla_inputs(1, 64, 2, target.device, keys=5)
    buffer[[0, 1, 4]] = math.nan
    indices = torch.tensor([[1, -1]], dtype=torch.int32, device=target.device)
    d_q, d_kv = assert_mla(target, q, buffer[1:], indices)
    assert d_q.isfinite().all() and d_kv[1].any() and not d_kv[[0, 2, 3]].any()


@pytest.mark.timeout(300)
def test_mla_rows_without_keys(target):
    q, kv, indices = mla_inputs(3, 64, 100, target.device)
    indices[1] = -1
    assert not assert_mla(target, q, kv, indices)[0][1].any()
    assert not any(part.any() for part in assert_mla(target, q, kv, indices.fill_(-1)))


@pytest.mark.gpu
def test_empty_inputs_have_zero_gradients(kernel):
    q, kv, indices = mla_inputs(2, 3, 4, "cuda")
    for queries, keys, picks in [(q[:0], kv, indices[:0]), (q, kv[:0], indices), (q, kv, indices[:, :0])]:
        leaves = [part.detach().requires_grad_() for part in (queries, keys)]
        found = torch.autograd.grad(ops.sparse_mla(*leaves, picks, SCALE, backend=kernel)[0].sum(), leaves)
        assert not any(part.any() for part in found)


def test_mla_padded_pages_and_strided_queries(target):
    q, kv, indices = mla_inputs(5, 64, 200, target.device)
    pages = kv.new_zeros(15, 23, 576)[:, 1:21].copy_(kv.view(15, 20, -1))
    assert_mla(target, q.transpose(0, 1).contiguous().transpose(0, 1), pages, indices)


def test_a_packed_cache_passes_a_gradient_to_the_queries(target):
    q, kv, indices = mla_inputs(3, 64, 100, target.device)
    packed, leaf = ops.pack_kv(kv), q.requires_grad_()
    results = (
        ops.sparse_mla(q, c, indices, SCALE, backend=target.backend) for c in (packed, ops.unpack_kv(packed))
    )
    actual, expected = (torch.autograd.grad(out.sum(), leaf)[0].float() for out, _ in results)
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() <= 2**-7  # a kernel may sum the two formats' channels in different orders


def test_gradients_pass_through_a_merge(device):
    q, kv, indices = mla_inputs(3, 64, 100, device)
    indices[0, :50] = -1

    def merged(q, kv):
        parts = [ops.sparse_mla(q, kv, half, SCALE) for half in indices.chunk(2, dim=1)]
        return ops.merge_attention(*map(torch.stack, zip(*parts, strict=True)))

    upstream = normal(3, 64, 512, device=device), normal(3, 64, device=device)
    whole = gradients(lambda q, kv: ops.sparse_mla(q, kv, indices, SCALE), (q, kv), *upstream)
    for actual, expected in zip(gradients(merged, (q, kv), *upstream), whole, strict=True):
        assert (actual - expected).float().norm() <= 2**-6 * expected.float().norm()  # both sides round


def block_inputs(
    boundaries, heads, groups, lists, block_size, device, width=128, dtype=torch.bfloat16, last=None
):
    """Packed documents, and lists in any order, with repeats, -1 and blocks past the window."""
    length = boundaries[-1]
    starts = torch.tensor(boundaries[:-1]).repeat_interleave(torch.tensor(boundaries).diff())[-(last or 0) :]
    ends = torch.arange(length - len(starts), length) + 1
    blocks = torch.randint(-1, length // block_size + 2, (len(starts), lists, 7))
    shapes = (len(starts), heads), (length, groups), (length, groups)
    tensors = [normal(*shape, width, device=device, dtype=dtype) for shape in shapes]
    return tensors, *(part.to(device, torch.int32) for part in (blocks, starts, ends))


def assert_blocks(target, block_size, tensors, blocks, starts, ends, page_table=None, cap=0.0):
    lists_or_first = starts.new_zeros(len(starts), 1, 1) if blocks is None else blocks

    def oracle(q, keys, values):
        if page_table is not None:
            keys, values = (pool[page_table].flatten(0, 1) for pool in (keys, values))
        keys, values, lists = (
            t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (keys, values, lists_or_first)
        )
        column = torch.arange(len(keys), device=q.device)
        listed = (((column - starts[:, None]) // block_size)[:, None, :, None] == lists[:, :, None]).any(-1)
        seen = listed & ((column >= starts[:, None]) & (column < ends[:, None]))[:, None]
        logits = torch.einsum("thd,shd->ths", q, keys) * q.shape[2] ** -0.5
        logits = cap * torch.tanh(logits / cap) if cap else logits
        return dense(logits, seen, lambda weights: torch.einsum("ths,shd->thd", weights, values))

    def attend(*tensors):
        windows = {"starts": starts, "ends": ends, "page_table": page_table}
        return ops.block_sparse_attention(
            *tensors, blocks, block_size, **windows, logit_cap=cap, backend=target.backend
        )

    return assert_gradients(attend, oracle, tensors, tensors[0].shape[2])


@pytest.mark.parametrize(("heads", "groups"), [(8, 8), (14, 2), (24, 4), (32, 1), (160, 1)])
def test_blocks_every_group_size(target, heads, groups):
    for lists, last in [(groups, 150), (heads, 150), (groups, 1)]:
        assert_blocks(target, 16, *block_inputs([0, 300], heads, groups, lists, 16, target.device, last=last))


@pytest.mark.parametrize(
    ("width", "dtype", "block_size"),
    [
        (128, torch.bfloat16, 128),
        (128, torch.float16, 32),
        (64, torch.bfloat16, 64),
        (32, torch.bfloat16, 16),
        (256, torch.bfloat16, 16),
        pytest.param(96, torch.bfloat16, 64, id="width96"),
        pytest.param(80, torch.float16, 16, id="width80"),
        pytest.param(48, torch.bfloat16, 16, id="width48"),
        pytest.param(16, torch.bfloat16, 16, id="width16"),
        pytest.param(160, torch.bfloat16, 16, id="width160"),
    ],
)
def test_blocks_packed_documents_in_every_format(target, width, dtype, block_size):
    inputs = block_inputs([0, 1, 2, 40, 171, 500], 4, 2, 2, block_size, target.device, width, dtype)
    assert_blocks(target, block_size, *inputs)


@pytest.mark.parametrize("width", [128, 256])
def test_blocks_under_a_soft_cap(target, width):
    assert_blocks(target, 16, *block_inputs([0, 40, 300], 4, 2, 2, 16, target.device, width), cap=1.5)


@pytest.mark.usefixtures("deterministic")
def test_blocks_of_width80_in_repeatable_sums(target):
    assert_blocks(target, 16, *block_inputs([0, 40, 300], 4, 2, 2, 16, target.device, 80, torch.float16))


def test_blocks_in_shuffled_pages_beside_nan(target):
    (q, *caches), blocks, starts, ends = block_inputs([0, 5, 300], 8, 2, 2, 16, target.device, last=45)
    table = torch.randperm(7, device=target.device)[:5]
    pools = [cache.new_full((7 * 64, 2, 128), math.nan) for cache in caches]
    slots = (table[:, None] * 64 + torch.arange(64, device=target.device)).flatten()[:300]
    pools = [
        pool.index_copy_(0, slots, cache).view(7, 64, 2, 128)
        for pool, cache in zip(pools, caches, strict=True)
    ]
    assert_blocks(target, 16, [q, *pools], blocks, starts, ends, table.int())


def test_a_sliding_window_without_lists(target):
    tensors, _, starts, ends = block_inputs([0, 300], 8, 2, 2, 128, target.device)
    assert_blocks(target, 128, tensors, None, starts.maximum(ends - 100), ends)  # each within one block


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_blocks_when_no_query_sees_anything(kernel):
    tensors, blocks, *_ = block_inputs([0, 200], 8, 2, 2, 16, "cuda")
    for lists in (blocks.fill_(-1), blocks[..., :0]):
        leaves = [part.detach().requires_grad_() for part in tensors]
        out, _ = ops.block_sparse_attention(*leaves, lists, 16, backend=kernel)
        assert not any(part.any() for part in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("op", ["sparse_mla", "block_sparse_attention"])
def test_deterministic_reruns_on_a_full_card_are_bitwise_equal(kernel, op):
    if op == "sparse_mla":
        *tensors, indices = mla_inputs(600, 96, 256, "cuda", keys=2000)
        arguments, width = (indices, SCALE), 512
    else:
        tensors, blocks, *_ = block_inputs([0, 4000], 8, 2, 2, 16, "cuda")
        arguments, width = (blocks, 16), 128
    upstream = (
        normal(*tensors[0].shape[:2], width, device="cuda"),
        normal(*tensors[0].shape[:2], device="cuda"),
    )

    def run():
        return gradients(
            lambda *leaves: getattr(ops, op)(*leaves, *arguments, backend=kernel), tensors, *upstream
        )

    first = run()
    for _ in range(20):
        assert all(map(torch.equal, run(), first))
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(run(), first, rtol=2**-7, atol=1e-4)  # a step of bfloat16, or float32's noise
