from dataclasses import replace

import pytest

from sparse_attn.gates import Curve, GateSpec, KeysGate, Sampling, Threshold, load_gate
from sparse_attn.gates.files import GATE, read_file, write_file
from sparse_attn.gates.selection import resolve

SPEC = GateSpec(target="gqa", layers=(0,), heads=2, groups=1, head_dim=64, scale=0.125)
CURVE = Curve(4096, 3, [(0.2, 0.0045, 700), (0.1, 0.0009, 1000), (0.4, 0.004, 600), (0.8, 0.018, 300)])


@pytest.mark.parametrize(
    ("tolerance", "threshold"),
    [(0.0005, 0), (0.002, 0.125), (0.0049, 0.1975), (1, 0.8)],  # the third stops short of a dip in the curve
)
def test_a_threshold_aims_at_nine_tenths_of_the_tolerance_and_is_never_extrapolated(tolerance, threshold):
    gate = KeysGate(SPEC)
    gate.curve = CURVE
    assert gate.threshold_for(tolerance) == pytest.approx(threshold)


def test_a_sampled_curve_aims_at_eight_tenths():
    assert replace(CURVE, sampled=True).threshold_for(0.00225) == pytest.approx(0.125)


def test_a_curve_is_saved_with_its_gate(tmp_path):
    gate = KeysGate(SPEC)
    assert load_gate(gate.save(tmp_path)).curve is None
    gate.curve = CURVE
    assert load_gate(gate.save(tmp_path)).curve == CURVE


@pytest.mark.parametrize(("target", "default"), [("gqa", Threshold), ("mla", Sampling)])
def test_auto_takes_the_rule_that_the_curve_was_measured_with(tmp_path, target, default):
    gate = KeysGate(replace(SPEC, target=target))
    assert type(resolve(gate, "auto")) is default
    for sampled, rule in [(False, Threshold), (True, Sampling)]:
        gate.curve = replace(CURVE, sampled=sampled)
        assert resolve(load_gate(gate.save(tmp_path)), "auto", tolerance=1) == rule(0.8)


def test_without_a_curve_a_sampled_block_stands_for_no_more_of_one_head_in_a_larger_group():
    bounds = [
        heads * KeysGate(replace(SPEC, target="mla", heads=heads)).threshold_for(0.003) for heads in (8, 128)
    ]
    assert bounds == pytest.approx([0.048] * 2, abs=0.001)


@pytest.mark.parametrize("points", ["[]", "[[1, 0, 9]]", "[[0.1, NaN, 9]]", "[[0.1]]", "3"])
def test_a_curve_that_makes_no_sense_is_refused(tmp_path, points):
    file = KeysGate(SPEC).save(tmp_path)
    tensors, metadata = read_file(file, GATE)
    write_file(
        file, tensors, metadata | {"curve": f'{{"length": 9, "samples": 1, "points": {points}}}'}, GATE
    )
    with pytest.raises(ValueError, match="its curve cannot be read"):
        load_gate(file)
