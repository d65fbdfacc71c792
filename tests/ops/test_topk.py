import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparse_attn import ops
from sparse_attn.ops.dispatch import has_nvcc


def bounds(values, device):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def picks(scores, k, device, **windows):
    scores = torch.atleast_2d(torch.as_tensor(scores, dtype=torch.float32)).to(device)
    return ops.topk(scores, k, **{name: bounds(w, device) for name, w in windows.items()}).tolist()


def by_sorting(scores, k, starts, ends):
    """The oracle: a stable sort of each window, numbers first."""
    rows = []
    for row, start, end in zip(scores, starts, ends, strict=True):
        start = max(start, 0)
        window = row[start : max(end, start)].double().clamp(-1e300, 1e300).nan_to_num(-1e301) + 0.0
        best = (window.argsort(descending=True, stable=True)[:k] + start).sort().values.tolist()
        rows.append(best + [-1] * (k - len(best)))
    return rows


def test_scores_one_ulp_apart(device):
    scores = 1 + torch.arange(8192) * 2.0**-23
    assert picks(scores, 2048, device) == [list(range(6144, 8192))]
    order = torch.randperm(8192)
    assert picks(scores[order], 2048, device) == [(order >= 6144).nonzero().flatten().tolist()]


def test_short_windows_are_padded(device):
    lengths = [0, 1, 63, 64, 65]
    found = picks(-torch.arange(100.0).expand(5, -1), 64, device, ends=lengths)
    assert found == [list(range(min(n, 64))) + [-1] * (64 - min(n, 64)) for n in lengths]


def test_the_lowest_index_wins_ties(device):
    assert picks(torch.zeros(5000), 2048, device) == [list(range(2048))]
    assert picks([-0.0, 0.0], 1, device) == [[0]]
    assert picks([0.0, -0.0], 1, device) == [[0]]


def test_order_is_the_same_in_every_run_and_batch(device):
    row = torch.randint(3, (4096,)).float()
    expected = by_sorting([row], 512, [0], [4096])[0]
    for others in (65, 200):  # fewer and more rows than a card has processors
        batch = torch.randn(others + 1, 9000)
        batch[7, :4096] = row
        ends = [9000] * 7 + [4096] + [9000] * (others - 7)
        for _ in range(20 if device.type == "cuda" else 1):
            assert picks(row, 512, device) == [expected]
            assert picks(batch, 512, device, ends=ends)[7] == expected


def test_nan_ranks_below_minus_infinity(device):
    assert picks([math.nan, 1, math.nan, -2], 3, device) == [[0, 1, 3]]
    assert picks([math.nan, -math.inf, math.inf], 2, device) == [[1, 2]]
    assert picks(torch.full((4096,), math.nan), 2048, device) == [list(range(2048))]


def test_indices_are_absolute(device):
    assert picks([9, 9, 9, 1, 3, 2], 2, device, starts=[3], ends=[6]) == [[4, 5]]


def test_empty_inputs(device):
    assert picks(torch.zeros(2, 0), 3, device) == [[-1] * 3] * 2
    assert picks(torch.zeros(0, 5), 3, device) == []
    assert picks(torch.zeros(2, 5), 0, device) == [[], []]


def test_any_row_matches_a_stable_sort(device):
    values = st.floats(width=32) | st.sampled_from([0.0, -0.0, 1.0, math.nan, -math.inf])

    @given(
        st.lists(values, min_size=12, max_size=80),
        st.integers(1, 9),
        st.integers(-3, 4),
        st.integers(8, 90),
    )
    def check(row, k, start, end):
        expected = by_sorting(torch.tensor([row]), k, [start], [end])
        assert picks(row, k, device, starts=[start], ends=[end]) == expected

    check()


ROWS = {
    "normal": lambda n: torch.randn(n),
    "negative": lambda n: -torch.rand(n) - 1,
    "clustered": lambda n: 10 + 0.1 * torch.randn(n),
    "rising": lambda n: torch.arange(n).float(),
    "few values": lambda n: torch.randint(-1, 2, (n,)).float(),
    "periodic": lambda n: (torch.arange(n) % 128 == 0) + 1e-3 * torch.rand(n),
    "mostly -inf": lambda n: torch.randn(n).masked_fill(torch.rand(n) < 0.999, -math.inf),
    "mostly NaN": lambda n: torch.randn(n).masked_fill(torch.rand(n) < 0.999, math.nan),
    "subnormal": lambda n: torch.randn(n) * 1e-41,
}


@pytest.mark.parametrize(
    ("length", "k"),
    [
        (700, 55),
        (1024, 1),
        (2048, 512),
        (2049, 512),
        (8192, 2048),
        (8193, 1),
        (32_768, 2048),
        (40_001, 2048),
        (40_001, 9000),
        (300_007, 512),
    ],
)
def test_rows_of_every_kind(device, length, k):
    scores = torch.stack([make(length) for make in ROWS.values()])
    starts = torch.randint(50, (len(scores),)).tolist()
    ends = (length - torch.randint(2, (len(scores),))).tolist()
    expected = by_sorting(scores, k, starts, ends)
    assert picks(scores, k, device, starts=starts, ends=ends) == expected
    if device.type == "cuda":  # the kernels for many rows, and for cards without clusters
        windows = {"starts": bounds(starts, device), "ends": bounds(ends, device)}
        if has_nvcc():
            assert ops.topk(scores.cuda(), k, **windows, backend="portable").tolist() == expected
        for n in (3, 20):
            assert picks(scores.repeat(n, 1), k, device, starts=starts * n, ends=ends * n) == expected * n


def test_views(device):
    scores = torch.randn(9, 9001, device=device)
    for view in (scores[::2, 1:], scores[:, ::2], scores[:1].expand(3, -1)):
        expected = view.topk(100).indices.sort().values
        assert ops.topk(view, 100).tolist() == expected.tolist()
