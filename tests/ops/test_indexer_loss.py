"""The indexer's loss and its gradients, against float64 autograd of one query at a time."""

import math

import pytest
import torch

from sparse_attn import ops

SCALE = 192**-0.5


def make(tokens, keys, device, heads=8, index_heads=16, width=128):
    shapes = (tokens, index_heads, width), (keys, width), (tokens, heads, 576), (keys, 576)
    index_q, index_keys, q, kv = (torch.randn(shape).to(device, torch.bfloat16) for shape in shapes)
    return (
        index_q,
        index_keys,
        torch.randn(tokens, index_heads).to(device) * (index_heads * width) ** -0.5,
        q,
        kv,
    )


def integers(low, high, *shape, device):
    return torch.randint(low, high, shape, dtype=torch.int32).to(device)


def run(inputs, backend, **seen):
    leaves = [part.detach().requires_grad_() for part in inputs]
    loss = ops.indexer_loss(*leaves, SCALE, **seen, backend=backend)
    *learned, d_q, d_kv = torch.autograd.grad(3 * loss, leaves, allow_unused=True)
    assert d_q is None and d_kv is None
    return loss, *learned


def assert_loss(found, inputs, lists):
    index_q, index_keys, weights, q, kv = (part.cpu().double().nan_to_num(0) for part in inputs)
    leaves = [part.requires_grad_() for part in (index_q, index_keys, weights)]
    keys, kv, loss = index_keys.flatten(0, -2), kv.flatten(0, -2), 0
    for t, picks in enumerate(lists):
        picks = picks[(picks >= 0) & (picks < len(kv))].cpu()
        target = (q[t] @ kv[picks].T * SCALE).softmax(1).mean(0)
        scores = weights[t] @ (index_q[t] @ keys[picks].T).relu()
        loss = loss + torch.nn.functional.kl_div(scores.log_softmax(0), target, reduction="sum")
    assert found[0].item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)  # all in float32
    for actual, exact in zip(found[1:], torch.autograd.grad(3 * loss, leaves), strict=True):
        # The scores' gradient, the weighted queries and the result are each rounded to bfloat16.
        assert (actual.cpu() - exact).norm() <= 2**-7 * exact.norm() + 1e-6
        assert not actual.cpu()[exact.abs().sum(-1) == 0].abs().gt(1e-6).any()


@pytest.mark.parametrize(
    ("heads", "index_heads", "width"), [(1, 3, 128), (8, 16, 64), (33, 32, 32), (128, 96, 128)]
)
@pytest.mark.parametrize("k", [1, 65, 1500])
def test_listed_keys(target, heads, index_heads, width, k):
    inputs = make(5, 300, target.device, heads, index_heads, width)
    indices = integers(-30, 330, 5, k, device=target.device)
    indices[2] = -1
    indices[indices == 7] = 8
    inputs[1][7] = inputs[4][7] = math.nan
    assert_loss(run(inputs, target.backend, indices=indices), inputs, indices)
    lse = ops.sparse_mla(*inputs[3:], indices, SCALE, backend=target.backend)[1]
    assert_loss(run(inputs, target.backend, indices=indices, lse=lse), inputs, indices)


def test_windows_in_several_chunks(target, monkeypatch):
    monkeypatch.setattr("sparse_attn.reference.chunks.CHUNK_ELEMENTS", 7 * 2000 * 16)
    if target.device == "cuda":
        monkeypatch.setattr("sparse_attn.tilelang_kernels.indexer.loss.CHUNK_PAIRS", 7 * 2000)
    inputs = make(20, 2000, target.device)
    starts, ends = integers(-5, 600, 20, device=target.device), integers(300, 2100, 20, device=target.device)
    lists = [
        torch.arange(start, max(start, end))
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
    ]
    assert_loss(run(inputs, target.backend, starts=starts, ends=ends), inputs, lists)


def test_windows_over_pages(target):
    index_q, index_keys, weights, q, kv = make(6, 7 * 20, target.device)
    inputs = index_q, index_keys.view(7, 20, -1), weights, q, kv.view(7, 20, -1)
    table, ends = torch.tensor([[4, 0, 6], [4, -1, 2]]), torch.tensor([1, 30, 60, 0, 41, 99])
    slots = (table[..., None] * 20 + torch.arange(20)).flatten(1)
    seen = {"page_table": table.int().to(target.device), "ends": ends.int().to(target.device)}
    assert_loss(run(inputs, target.backend, **seen), inputs, [slots[t // 3, : ends[t]] for t in range(6)])


def test_seeing_nothing_costs_nothing(target):
    for tokens, keys, k in [(0, 9, 3), (4, 0, 3), (4, 9, 0), (4, 9, 3)]:
        indices = torch.full((tokens, k), -1, dtype=torch.int32, device=target.device)
        assert not any(
            part.any() for part in run(make(tokens, keys, target.device), target.backend, indices=indices)
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
def test_deterministic_reruns_are_bitwise_equal(kernel):
    inputs, indices = make(600, 500, "cuda", 64, 64), integers(0, 500, 600, 200, device="cuda")
    first = run(inputs, kernel, indices=indices)
    assert_loss(first, inputs, indices)
    for _ in range(20):
        assert all(map(torch.equal, run(inputs, kernel, indices=indices), first))


@pytest.mark.gpu
def test_the_dense_loss_takes_memory_in_proportion_to_the_length():
    peaks = []
    for tokens in (16384, 32768):
        inputs, ends = make(tokens, tokens, "cuda"), torch.arange(1, tokens + 1, dtype=torch.int32).cuda()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        run(inputs, "auto", ends=ends)
        peaks.append(torch.cuda.max_memory_allocated() - held)
    assert peaks[1] < min(2 * peaks[0], 32768**2 * 4 / 2)  # half of one float32 matrix of scores
