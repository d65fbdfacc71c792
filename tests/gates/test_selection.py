"""``select_blocks`` against the rules written out query by query."""

import pytest
import torch

from sparse_attn.gates import (
    BlockRange,
    FixedBudget,
    GateSpec,
    MLPGate,
    Phases,
    Sampling,
    choosing,
    select_blocks,
)

SPEC = GateSpec(target="gqa", layers=[0], heads=4, groups=2, head_dim=64, scale=0.125)
BLOCK, LENGTH = 16, 900


class Case:
    """One sequence on shuffled pages. Its codes are small integers, so every device scores them exactly."""

    def __init__(self, device):
        self.layer = MLPGate(SPEC, block_size=BLOCK).layer(0).to(device)
        self.layer.query.linear.data = torch.eye(64, 16, device=device).repeat(4, 1, 1) / 8
        self.q = torch.randint(-4, 5, (LENGTH, 4, 64)).float()
        codes, self.table = torch.randint(-4, 5, (960, 2, 16)).float(), torch.randperm(15).int()
        dots = torch.einsum("thc,shc->ths", self.q[..., :16] / 8, codes.repeat_interleave(2, 1))
        self.scores = dots.unflatten(2, (-1, BLOCK)).amax(3)
        self.pages = codes.view(15, 64, 2, 16)[self.table.argsort()].to(torch.float8_e4m3fn)
        self.device = device

    def select(self, rule, first=0, **changed):
        ends = torch.arange(first + 1, LENGTH + 1, dtype=torch.int32)
        arguments = {"q": self.q[first:], "codes": self.pages, "page_table": self.table[None]}
        arguments |= {"starts": torch.zeros_like(ends), "ends": ends} | changed
        on_device = {name: value.to(self.device) for name, value in arguments.items()}
        return select_blocks(self.layer, selection=rule, **on_device).cpu()

    def wanted(self, t):
        """Return [groups, blocks before the own]: the mean softmax, or 2 if forced."""
        wanted = self.scores[t, :, : t // BLOCK].softmax(1).unflatten(0, (2, 2)).mean(1)
        wanted[:, :4] = wanted[:, max(0, t // 64 - 1) * 4 :] = 2
        return wanted

    def in_range(self, t, head, left, right):
        own = t // BLOCK
        if own < left:
            return set(range(own + 1))
        scores = self.scores[t, head, :own].tolist()
        low, high = min(scores), max(scores)
        for _ in range(6):
            threshold = (low + high) / 2
            kept = {block for block, score in enumerate(scores) if score >= threshold}
            if left <= len(kept) <= right:
                break
            low, high = (threshold, high) if len(kept) > right else (low, threshold)
        return kept | {0, own - 1, own}


@pytest.fixture
def case(device):
    return Case(device)


def listed(row):
    blocks = [block for block in row.tolist() if block >= 0]
    assert row.tolist() == sorted(set(blocks)) + [-1] * (len(row) - len(blocks))
    return blocks


def assert_best(blocks, wanted):
    """Nothing left out is wanted more, beyond the error of a fast exponential."""
    kept = torch.isin(torch.arange(len(wanted)), torch.tensor(blocks))
    assert kept.all() or wanted[~kept].max() <= wanted[kept].min() * 1.01


def test_a_fixed_budget_keeps_the_forced_and_the_most_wanted(case):
    blocks = case.select(250)  # rounds up to 16 blocks
    assert blocks.shape == (LENGTH, 2, 16)
    for t in range(0, LENGTH, 7):
        for group in range(2):
            kept = listed(blocks[t, group])
            assert len(kept) == min(16, t // BLOCK + 1) and kept[-1] == t // BLOCK
            assert_best(kept, case.wanted(t)[group])


def test_a_shared_budget_keeps_what_a_tile_wants_most(case):
    blocks = case.select(FixedBudget(512, shared=True))
    for first in range(0, LENGTH, 128):
        queries = range(first, min(first + 128, LENGTH))
        assert (blocks[first : first + 128] == blocks[first]).all()
        for group in range(2):
            kept = listed(blocks[first, group])
            assert len(kept) == min(32, queries[-1] // BLOCK + 1) and {t // BLOCK for t in queries} <= set(
                kept
            )
            rows = [case.wanted(t)[group] for t in queries]
            assert_best(kept, torch.nn.utils.rnn.pad_sequence(rows).amax(1))


@pytest.mark.parametrize("tile_union", [False, True])
@pytest.mark.parametrize("head_union", [False, True])
def test_a_range_follows_plas(case, tile_union, head_union):
    blocks = case.select(BlockRange(3, 4, tile_union=tile_union, head_union=head_union))
    assert blocks.shape[1] == (2 if head_union else 4)
    for t in (0, 47, 48, 70, 300, 555, 899):
        queries = range(t // 128 * 128, min(t // 128 * 128 + 128, LENGTH)) if tile_union else [t]
        for number, row in enumerate(blocks[t]):
            heads = (2 * number, 2 * number + 1) if head_union else [number]
            assert set(listed(row)) == set().union(
                *(case.in_range(s, h, 3, 4) for s in queries for h in heads)
            )


@pytest.mark.parametrize(
    "rule", [256, FixedBudget(512, shared=True), BlockRange(3, 4, tile_union=True)], ids=str
)
def test_bounding_the_memory_changes_nothing(case, monkeypatch, rule):
    whole, sizes, score = case.select(rule), [], case.layer.score_blocks
    monkeypatch.setattr(choosing, "SCORES_AT_ONCE", 1)
    monkeypatch.setattr(case.layer, "score_blocks", lambda q, *rest: sizes.append(len(q)) or score(q, *rest))
    assert torch.equal(case.select(rule), whole) and max(sizes) == 128


def test_each_phase_has_its_own_rule(case):
    phases = Phases(prefill=256, decode=BlockRange(20, 24, head_union=True))
    assert torch.equal(case.select(phases, first=898), case.select(256, first=898))
    assert torch.equal(case.select(phases, first=899), case.select(phases.decode, first=899))


def test_bad_selections_and_arguments_are_refused():
    case = Case(torch.device("cpu"))
    for call, message in [
        (lambda: FixedBudget(0), "budget must be a positive"),
        (lambda: FixedBudget(256, shared=True), "shared budget must be 512"),
        (lambda: BlockRange(5, 4), "left must be at most right"),
        (lambda: Phases(prefill=64, decode="all"), "a phase"),
        (lambda: Sampling(1), "share must be a number from 0 to below 1"),
        (lambda: case.select(Sampling(0.1)), "call sample_blocks"),
        (lambda: case.select(0.5), "budget must be a positive"),
        (lambda: case.select(64, q=case.q[:, :2]), r"q must have shape \[tokens, 4, 64\]"),
        (lambda: case.select(64, codes=case.pages.flatten(0, 1)), r"codes must be \[pages, 64"),
        (lambda: case.select(64, page_table=case.table.expand(7, -1)), "equally many queries"),
        (lambda: case.select(64, weights=torch.ones(LENGTH, 4)), "for an indexer only"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
