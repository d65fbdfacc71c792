import pytest

from bench import nsa
from bench.case import OURS


@pytest.mark.parametrize(("build", "backward"), [(nsa.against_fla, 0), (nsa.against_dense, 1)])
def test_a_check_passes_our_outputs_and_refuses_their_rows_swapped(build, backward):
    contest = build("auto", keys=1400, heads=2, groups=1, backward=backward)
    outputs = contest.ours()
    contest.check(OURS, outputs)
    for spoiled in range(len(outputs)):
        swapped = [out.roll(1, 0) if number == spoiled else out for number, out in enumerate(outputs)]
        with pytest.raises(ValueError, match="wrong output"):
            contest.check(OURS, tuple(swapped))
