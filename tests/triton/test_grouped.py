"""The kernels of the sparse families with grouped-query attention."""

import pytest
import torch

from sparse_attn.ops import grouped
from tests.triton.cases import integers, ints, normal


@pytest.mark.parametrize(
    ("tokens", "heads", "groups", "width", "listed"),
    [(1, 24, 2, 256, 301), (7, 20, 1, 48, 70), (3, 2, 2, 128, 5)],
)
def test_attention_to_listed_tokens_equals_a_softmax_over_them(any_gpu, tokens, heads, groups, width, listed):
    q, rows = normal(tokens, heads, width), normal(6, 64, groups, 2 * width)
    slots = integers(-99, 5 * 64, tokens, listed).clamp(min=-1)
    slots[:, 0], slots[1::3], rows[5] = 3, -1, torch.nan
    keys, values = rows.flatten(0, 1)[slots.clamp(min=0)].double().chunk(2, 3)
    logits = 0.1 * torch.einsum("tghd,tkgd->tghk", q.double().unflatten(1, (groups, -1)), keys)
    weights = logits.where(slots[:, None, None] >= 0, -torch.inf).softmax(3).nan_to_num()
    expected = torch.einsum("tghk,tkgd->tghd", weights, values).flatten(1, 2)
    gate = normal(tokens, heads, 2 * width)[..., width:] if groups > 1 else None
    expected = expected if gate is None else expected * gate.double().sigmoid()
    found = grouped.token_attention(q, rows, slots, 0.1, gate, "triton")
    torch.testing.assert_close(
        found.double(), expected, rtol=2**-6, atol=2**-6
    )  # the weights are rounded too


@pytest.mark.parametrize(("count", "latest", "blocks"), [(16, 1, 600), (3, 2, 9), (1, 1, 4)])
def test_the_latest_and_best_blocks_are_those_of_a_stable_sort(count, latest, blocks):
    starts, ends = ints(0, 5, 7, 0), ints(16 * blocks, 16 * blocks - 27, 8, 0)
    scores = integers(-3, 4, 4, 2, blocks).half()  # with many ties
    scores[0, 0, :3] = torch.tensor([-torch.inf, torch.inf, torch.nan])
    for backend in ("triton", "reference"):
        found = grouped.latest_and_best_blocks(scores, count, latest, 16, starts, ends, backend)
        for own, lists, seen in zip(
            scores, found.tolist(), ((ends - starts + 15) // 16).tolist(), strict=True
        ):
            older = max(seen - latest, 0)
            order = (
                own[:, :older]
                .float()
                .nan_to_num(-2e9, 1e9, -1e9)
                .argsort(dim=1, descending=True, stable=True)
            )
            best = [sorted([*row[: count - latest], *range(older, seen)]) for row in order.tolist()]
            assert lists == [row + [-1] * (count - len(row)) for row in best]
