import math

import pytest
import torch

from sparse_attn.evals.agreement import Gap, check


@pytest.mark.parametrize(("position", "wrong", "right"), [(1, "prefill", "decode"), (2, "decode", "prefill")])
def test_either_phase_can_fail(position, wrong, right):
    dense = torch.tensor([0.75, 0.25]).log().repeat(2, 4, 1)
    sparse = dense.clone()
    sparse[1, position] = torch.tensor([0.4, 0.6]).log()
    mean_kl = (0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)) / 4
    verdict = check(dense, sparse, steps=2, tolerance=0.99 * mean_kl)
    assert getattr(verdict, wrong) == Gap(pytest.approx(mean_kl), pytest.approx(math.log(0.6 / 0.25)), 0.75)
    assert getattr(verdict, right) == Gap(0, 0, 1)
    assert not verdict.passed and check(dense, sparse, steps=2, tolerance=1.01 * mean_kl).passed
