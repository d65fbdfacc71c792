"""NSA's Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from sparse_attn import NativeSparseAttention, ops, reference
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


def check_gradients(name, heads, width, queries, columns, block_size, window=None):
    """Each query sees two random blocks, or else a ``window``."""
    starts, ends, table = draw_windows(queries, columns)
    q, d_out, earlier = normal(3, 2 * queries, GROUPS * heads, width)
    keys, values = normal(2, table.numel(), 64, GROUPS, width)
    keys[table[:, -1], columns % 64 :] = values[table[:, -1], columns % 64 :] = torch.nan  # never written
    seen = ((ends - starts + block_size - 1) // block_size).repeat_interleave(GROUPS)
    blocks = reference.topk(torch.rand(len(seen), 16, device=DEVICE), 2, ends=seen).view(-1, GROUPS, 2)
    if window:
        starts, blocks = starts.maximum(ends - window), None
    leaves = [tensor.double().requires_grad_() for tensor in (q, keys, values)]
    windows = {"starts": starts, "ends": ends, "page_table": table}
    out, lse = reference.block_sparse_attention(*leaves, blocks, block_size, **windows)
    results, d_q = (lse.detach().float(), (out.detach() * d_out).sum(2).float(), d_out), earlier.float()
    arguments = q, keys, values, blocks, *windows.values(), *results, width**-0.5, block_size, d_q
    cached = KERNEL_OPS[name].run(*arguments)
    for pair in zip([d_q - earlier, *cached], torch.autograd.grad(out, leaves, d_out.double()), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    "sizes", [(16, 128, 23, 400, 64), (4, 64, 41, 300, 128), (3, 48, 45, 45, 16), (1, 256, 30, 200, 32)]
)
def test_gradients_by_block_equal_the_reference(sizes, monkeypatch):
    monkeypatch.setattr(nsa_backward, "CHUNK_ROWS", 20 * sizes[0])
    monkeypatch.setattr(nsa_backward, "PROGRAM_ROWS", 256)
    check_gradients("selected_attention_backward", *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 77, 999])
@pytest.mark.parametrize(("heads", "queries", "columns"), [(16, 523, 900), (3, 301, 301), (1, 7, 200)])
def test_hopper_s_gradients_by_key_equal_the_reference(heads, queries, columns, window, monkeypatch):
    if ops.resolve_backend(DEVICE) != "hopper":
        pytest.skip("needs the Hopper backend")
    for name, value in {"SELECTED_ROWS": 700, "WINDOW_ROWS": 700, "BLOCK_ROWS": 200, "PARTS": 3}.items():
        monkeypatch.setattr(f"sparse_attn.tilelang_kernels.nsa.launch.{name}", value)
    check_gradients("backward_by_key", heads, 128, queries, columns, 64, window)


@pytest.mark.parametrize(("count", "width"), [(3, 128), (2, 48)])
def test_the_gated_sum_and_its_gradients_equal_the_reference(count, width):
    gates, (d_out, *branches) = normal(7, 5, 3).float()[..., :count], normal(1 + count, 7, 5, width)
    leaves = [tensor.double().requires_grad_() for tensor in (gates, *branches)]
    expected = nsa.gated_sum(leaves[0], leaves[1:])
    assert_near(launch("gated_sum", gates, branches), expected.detach())
    d_gates = launch("gate_gradients", d_out, branches).permute(1, 2, 0)
    assert_near(d_gates, torch.autograd.grad(expected, leaves[0], d_out.double())[0])


@pytest.mark.parametrize("fields", [{}, {"shared_kv": True, "window_size": None}])
def test_the_layer_s_one_backward_pass_equals_the_reference(make_layer, fields):
    exact = make_layer(num_attention_heads=2, num_key_value_heads=1, **fields).to(DEVICE)
    exact.kernel_dtypes, exact.backend, exact.selector.backend = (torch.float64,), "reference", "reference"
    layer = NativeSparseAttention(exact.config, backend="triton").to(DEVICE, torch.float16)
    layer.load_state_dict(exact.state_dict())
    x, upstream = normal(2, 1, 70, exact.config.hidden_size)
    actual = torch.autograd.grad(layer(x.half()), list(layer.parameters()), upstream.half())
    expected = torch.autograd.grad(exact(x.double()), list(exact.parameters()), upstream.double())
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)
