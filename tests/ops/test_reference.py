"""What the references promise beyond the ops' results: bounded memory for backward, and no leak of NaN."""

import math

import pytest
import torch

from sparse_attn import reference
from sparse_attn.layout import FP8
from sparse_attn.reference.quantization import to_float

TOKENS = 256


def mla_call():
    """The tensors that take gradients, those that do not, and the call."""
    q, kv = torch.randn(TOKENS, 2, 576), torch.randn(TOKENS, 576)
    indices = torch.randint(-1, TOKENS, (TOKENS, 64), dtype=torch.int32)
    return [q, kv], [indices], lambda: reference.sparse_mla(q, kv, indices, 0.05)


def blocks_call():
    q, keys, values = torch.randn(TOKENS, 8, 16), torch.randn(4, 64, 2, 16), torch.randn(4, 64, 2, 16)
    blocks = torch.randint(-1, 16, (TOKENS, 2, 8), dtype=torch.int32)
    table = torch.randperm(4).int()

    def call():
        return reference.block_sparse_attention(q, keys, values, blocks, 16, page_table=table)

    return [q, keys, values], [blocks, table], call


@pytest.mark.parametrize("make", [mla_call, blocks_call])
def test_backward_keeps_little_more_than_the_inputs(make):
    leaves, others, call = make()
    saved = {}

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    for leaf in leaves:
        leaf.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        out, _ = call()
    kept = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    assert out.requires_grad
    assert 0 < kept <= 1.1 * sum(tensor.nbytes for tensor in leaves + others)


@pytest.mark.parametrize("make", [mla_call, blocks_call])
def test_gradients_are_those_of_the_inputs_at_the_time_of_the_call(make):
    leaves, others, call = make()
    for leaf in leaves:
        leaf.requires_grad_()
    expected = torch.autograd.grad(call()[0].sum(), leaves)
    out, _ = call()
    for tensor in leaves + others:
        tensor.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), expected)


@pytest.mark.parametrize("trained", [(0, 1, 2), (1,), (2,)])
def test_first_and_second_gradients_over_several_chunks(monkeypatch, trained):
    monkeypatch.setattr("sparse_attn.reference.chunks.CHUNK_ELEMENTS", 20)
    inputs = [
        torch.randn(5, heads, 2).double().requires_grad_(n in trained) for n, heads in enumerate((2, 1, 1))
    ]
    blocks = torch.zeros(5, 1, 1, dtype=torch.int32)

    def attend(*inputs):
        return reference.block_sparse_attention(*inputs, blocks, 16)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fused_cpu_attention_agrees_with_the_formula(dtype):
    q, keys, values = (torch.randn(700, heads, 16, dtype=dtype) for heads in (6, 2, 2))
    blocks = torch.randint(-1, 44, (700, 2, 40), dtype=torch.int32)
    blocks[::3, 0] = -1
    fused = reference.block_sparse_attention(q, keys, values, blocks, 16)
    formula = reference.block_sparse_attention(q, keys, values, blocks, 16, logit_cap=2.0**40)  # caps nothing
    assert fused[1][::3, :3].isneginf().all()
    torch.testing.assert_close(fused, formula, rtol=0, atol=100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("key", [0, 37, 599])
def test_a_bad_key_spoils_only_the_queries_that_see_it(poison, key):
    q, keys, values = (torch.randn(600, heads, 16) for heads in (4, 2, 2))
    blocks = torch.arange(38, dtype=torch.int32).expand(600, 2, -1)
    expected, _ = reference.block_sparse_attention(q, keys, values, blocks, 16)
    keys[key, 0] = poison
    expected[key:, :2] = math.nan
    out, _ = reference.block_sparse_attention(q, keys, values, blocks, 16)
    torch.testing.assert_close(out, expected, equal_nan=True)


def test_a_nan_query_that_sees_nothing_gives_zero():
    q, keys, values = (torch.randn(20, 1, 16) for _ in range(3))
    blocks = torch.zeros(20, 1, 1, dtype=torch.int32)
    q[7] = math.nan
    blocks[7] = -1
    out, lse = reference.block_sparse_attention(q, keys, values, blocks, 16)
    assert out.isfinite().all() and not out[7].any() and lse[7].isneginf()


def test_every_fp8_value_converts_as_in_torch():
    values = torch.arange(256, dtype=torch.uint8).view(FP8).view(16, 16).T
    torch.testing.assert_close(to_float(values), values.float(), rtol=0, atol=0, equal_nan=True)
