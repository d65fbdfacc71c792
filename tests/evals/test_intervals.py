import pytest
import torch

from sparse_attn.evals.intervals import ratio_interval, share_interval


@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
def test_a_shares_interval_holds_the_truth_19_times_in_20(share):
    draws = (torch.rand(2000, 96, generator=torch.Generator().manual_seed(0)) < share).sum(1)
    intervals = [share_interval(found, 96) for found in draws.tolist()]
    assert sum(low <= share <= high for low, high in intervals) / 2000 == pytest.approx(0.95, abs=0.025)


def test_all_of_a_few_facts_is_no_certainty():
    assert share_interval(8, 8) == pytest.approx((8 / (8 + 1.96**2), 1))


def test_a_ratios_interval_allows_for_losses_that_move_together():
    torch.manual_seed(0)
    baseline, held = 5 * torch.rand(8192), 0
    for _ in range(300):
        low, high = ratio_interval(baseline + torch.randn(256).repeat_interleave(32), baseline)
        held += low <= 1 <= high
    assert held / 300 == pytest.approx(0.95, abs=0.035)
