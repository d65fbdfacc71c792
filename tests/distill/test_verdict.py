from types import SimpleNamespace

import pytest

from sparse_attn.distill.verdict import judge
from sparse_attn.gates import GateSpec, KeysGate, MLPGate

GQA = GateSpec(target="gqa", layers=(0, 1), heads=4, groups=2, head_dim=64, scale=0.125)


def result(kept, found):
    return SimpleNamespace(attention="any", kept=kept, retrieval={"single": SimpleNamespace(found=found)})


@pytest.mark.parametrize(
    ("kept", "found", "rival_found", "wins"),
    [
        (1000, 9, 10, True),
        (1000, 8, 10, False),
        (1000, 95, 100, True),
        (1000, 94, 100, False),
        (2000, 9, 9, False),
    ],
)
def test_a_gate_must_read_less_and_keep_retrieval(kept, found, rival_found, wins):
    verdict = judge(MLPGate(GQA), result(kept, found), KeysGate(GQA), result(1000, rival_found), context=4000)
    assert verdict.wins == wins


def test_a_gate_that_keeps_everything_loses_even_to_a_rival_that_reads_more():
    verdict = judge(MLPGate(GQA), result(4000, 9), KeysGate(GQA), result(4000, 9), context=4000)
    assert verdict.reads < verdict.rival_reads and not verdict.wins


def test_the_bytes_are_those_of_the_codes_and_of_the_tokens_kept():
    spec = GateSpec(target="indexer", layers=(0,), heads=16, groups=1, head_dim=128, scale=0.1)
    verdict = judge(MLPGate(spec, width=32), result(1000, 0), None, result(512, 0), context=8000)
    assert verdict.reads == pytest.approx((8000 * 32 + 1000 * 132) / (8000 * 132))
