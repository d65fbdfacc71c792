import json
import math

import pytest
import torch

from sparse_attn import sparsify
from sparse_attn.distill import lessons as teaching
from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.distill.gate import GateCourse
from sparse_attn.distill.loop import Budget, train
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.gates import MLPGate, PlasGate, load_gate
from sparse_attn.hf import describe, load_model


@pytest.fixture
def make_course(make_model, tokenizer, text, monkeypatch):
    monkeypatch.setattr(teaching, "VALIDATION_WINDOWS", 1)

    def make(model=None, kind=MLPGate):
        model = model or make_model()
        if describe(model).target == "indexer":
            sparsify(model)
        gate = kind(describe(model), block_size=16, budget=256)
        return GateCourse(
            model, tokenizer, gate, text=text[:-5000], held_out=text[-5000:], length=512, seed=0
        )

    return make


def read_log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", [MLPGate, PlasGate])
def test_a_gate_learns_while_its_model_stays_as_it_was(
    make_course, make_model, family, kind, device, tmp_path
):
    course = make_course(make_model(family).to(device), kind)
    train(course, Checkpoint(tmp_path, {}), Budget(steps=10))
    assert sum(course.losses(0)) < 0.99 * read_log(tmp_path)[1]["loss"]  # the first step's queries again
    stock = make_model(family).state_dict()
    assert all(torch.equal(weight.cpu(), stock[name]) for name, weight in course.model.state_dict().items())


def test_what_a_trained_model_teaches_carries_over_to_held_out_text_and_to_the_file(make_course, tmp_path):
    course = make_course(load_model(EXAMPLE_MODEL, dtype=torch.float32))
    train(course, Checkpoint(tmp_path, {}), Budget(steps=40))
    first, *_, last = (line["validation"] for line in read_log(tmp_path) if "validation" in line)
    assert last["loss"] < 0.7 * first["loss"]
    course.gate = load_gate(course.finish().save(tmp_path)).to(course.model.device)
    assert course.validate() == pytest.approx(last, rel=0.05)  # the file holds bfloat16


def test_only_the_latest_windows_are_held(make_course, monkeypatch):
    monkeypatch.setattr(teaching, "REPLAY_BYTES", 1)
    course = make_course()
    for step in range(0, 30, 5):
        list(course.losses(step))
        assert list(course._lessons) == [(step // teaching.STEPS_PER_WINDOW, 0)]


def test_a_time_budget_ends_the_run(make_course, tmp_path):
    progress = train(make_course(), Checkpoint(tmp_path, {}), Budget(seconds=0.3))
    *_, before, last = read_log(tmp_path)
    assert before["seconds"] <= 0.3 <= progress.seconds and last["step"] == progress.step


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(make_course, tmp_path):
    course, checkpoint = make_course(), Checkpoint(tmp_path, {})
    losses = course.losses
    course.losses = lambda *which: (part * math.nan for part in losses(*which))
    with pytest.raises(ValueError, match="the loss is nan at step 0"):
        train(course, checkpoint, Budget(steps=2))
    assert not checkpoint.path.exists()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        Checkpoint(tmp_path, {}).claim(),
        pytest.raises(ValueError, match="another run"),
        Checkpoint(tmp_path, {}).claim(),
    ):
        pass
