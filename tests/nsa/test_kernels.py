"""NSA's Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from sparse_attn import reference
from sparse_attn.ops.dispatch import KERNEL_OPS
from sparse_attn.reference import nsa
from sparse_attn.triton_kernels import nsa_backward

pytestmark = pytest.mark.usefixtures("triton_device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16
GROUPS = 2


def launch(name, *arguments):
    """Run an op's launcher on results that are NaN until it writes them."""
    results = KERNEL_OPS[name].allocate(*arguments)
    tensors = results if isinstance(results, tuple) else (results,)
    KERNEL_OPS[name].launcher()(*arguments, *(tensor.fill_(torch.nan) for tensor in tensors))
    return results


def normal(*shape):
    return torch.randn(shape).to(DEVICE, DTYPE)


def draw_windows(queries, columns):
    """Two sequences on shuffled pages. The second has padding, and short documents among its queries."""
    ends = torch.arange(columns - queries + 1, columns + 1).repeat(2, 1)
    starts = torch.full_like(ends, 5)
    for opening in (queries // 2, queries // 2 + 3):
        starts[1, opening:] = ends[1, opening : opening + 1] - 1
    starts[1, ::7] = ends[1, ::7] = 0
    table = torch.randperm(2 * -(-columns // 64)).view(2, -1)
    return [tensor.to(DEVICE, torch.int32) for tensor in (starts.flatten(), ends.flatten(), table)]


def assert_near(actual, expected):
    """Within the rounding of 16-bit weights and results."""
    assert (actual.double() - expected).norm() <= 0.01 * expected.norm()
    torch.testing.assert_close(actual.double(), expected, rtol=0.02, atol=0.02 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("heads", "width", "queries", "columns", "size", "stride", "block_size"),
    [
        (4, 128, 70, 2300, 32, 16, 64),
        (16, 64, 1, 2100, 32, 16, 64),
        (3, 48, 150, 150, 12, 4, 16),
        (1, 256, 20, 4300, 64, 64, 64),
        (2, 16, 20, 700, 128, 4, 128),
    ],
)
def test_ranks_equal_the_reference(heads, width, queries, columns, size, stride, block_size):
    starts, ends, table = draw_windows(queries, columns)
    q, keys = normal(2 * queries, GROUPS * heads, width), normal(table.numel(), 64 // stride, GROUPS, width)
    first, last = nsa.compressed_windows(starts, ends, size, stride)
    lse = reference.block_sparse_attention(
        q, keys, keys, None, 64, starts=first, ends=last, page_table=table
    )[1]
    arguments = q, keys, lse, starts, ends, table, width**-0.5, size, stride, block_size
    expected = nsa.rank_by_compressed(*arguments)
    seen = torch.arange(expected.shape[2], device=DEVICE) * block_size < (ends - starts)[:, None, None]
    actual = launch("rank_by_compressed", *arguments)
    torch.testing.assert_close(actual.where(seen, 0), expected.where(seen, 0), rtol=2e-3, atol=0)  # TF32


@pytest.mark.parametrize(
    ("heads", "width", "queries", "columns", "block_size"),
    [(16, 128, 23, 400, 64), (4, 64, 41, 300, 128), (3, 48, 45, 45, 16), (1, 256, 30, 200, 32)],
)
def test_gradients_by_block_equal_the_reference(heads, width, queries, columns, block_size, monkeypatch):
    monkeypatch.setattr(nsa_backward, "CHUNK_ROWS", 20 * heads)
    monkeypatch.setattr(nsa_backward, "PROGRAM_ROWS", 256)
    starts, ends, table = draw_windows(queries, columns)
    q, d_out = normal(2, 2 * queries, GROUPS * heads, width)
    keys, values = normal(2, table.numel(), 64, GROUPS, width)
    keys[table[:, -1], columns % 64 :] = values[table[:, -1], columns % 64 :] = torch.nan  # never written
    seen = ((ends - starts + block_size - 1) // block_size).repeat_interleave(GROUPS)
    blocks = reference.topk(torch.rand(len(seen), 8, device=DEVICE), 2, ends=seen).view(-1, GROUPS, 2)
    leaves = [tensor.double().requires_grad_() for tensor in (q, keys, values)]
    windows = {"starts": starts, "ends": ends, "page_table": table}
    out, lse = reference.block_sparse_attention(*leaves, blocks, block_size, **windows)
    results = out.detach().to(DTYPE), lse.detach().float(), d_out
    arguments = q, keys, values, blocks, *windows.values(), *results, width**-0.5, block_size
    actual = launch("selected_attention_backward", *arguments)
    for pair in zip(actual, torch.autograd.grad(out, leaves, d_out.double()), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(("count", "width"), [(3, 128), (2, 48)])
def test_the_gated_sum_and_its_gradients_equal_the_reference(count, width):
    gates, (d_out, *branches) = normal(7, 5, 3).float()[..., :count], normal(1 + count, 7, 5, width)
    leaves = [tensor.double().requires_grad_() for tensor in (gates, *branches)]
    expected = nsa.gated_sum(leaves[0], leaves[1:])
    assert_near(launch("gated_sum", gates, branches), expected.detach())
    d_gates, d_branches = launch("gated_sum_backward", gates, branches, d_out)
    for pair in zip(
        [d_gates, *d_branches], torch.autograd.grad(expected, leaves, d_out.double()), strict=True
    ):
        assert_near(*pair)
