import json
import math

import pytest
import torch

from sparse_attn import sparsify
from sparse_attn.distill import distiller as distilling
from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.distill.gate import GateDistiller
from sparse_attn.distill.loop import Duration, train
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.gates import MLPGate, PlasGate, load_gate
from sparse_attn.hf import describe, load_model


@pytest.fixture
def make_distiller(make_model, tokenizer, text, monkeypatch):
    monkeypatch.setattr(distilling, "VALIDATION_SAMPLES", 1)

    def make(model=None, kind=MLPGate):
        model = model or make_model()
        if describe(model).target == "indexer":
            sparsify(model)
        gate = kind(describe(model), block_size=16, budget=256)
        return GateDistiller(model, gate, distilling.Corpus(tokenizer, text[:-5000], text[-5000:], 512, 0))

    return make


def read_log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", [MLPGate, PlasGate])
def test_a_gate_learns_while_its_model_stays_as_it_was(
    make_distiller, make_model, family, kind, device, tmp_path
):
    distiller = make_distiller(make_model(family).to(device), kind)
    train(distiller, Checkpoint(tmp_path), Duration(steps=10))
    assert sum(distiller.losses(0)) < 0.99 * read_log(tmp_path)[1]["loss"]  # the first step's queries again
    stock = make_model(family).state_dict()
    assert all(
        torch.equal(weight.cpu(), stock[name]) for name, weight in distiller.model.state_dict().items()
    )


def test_what_a_trained_model_teaches_carries_over_to_held_out_text_and_to_the_file(
    make_distiller, tmp_path, monkeypatch
):
    monkeypatch.setattr(distilling, "STEPS_PER_SAMPLE", 2)  # four samples would meet too few positions
    distiller = make_distiller(load_model(EXAMPLE_MODEL, dtype=torch.float32))
    train(distiller, Checkpoint(tmp_path), Duration(steps=40))
    first, *_, last = (line["validation"] for line in read_log(tmp_path) if "validation" in line)
    assert last["loss"] < 0.7 * first["loss"]
    distiller.gate = load_gate(distiller.finish().save(tmp_path)).to(distiller.model.device)
    assert distiller.validate() == pytest.approx(last, rel=0.05)  # the file holds bfloat16


def test_a_gate_trains_on_positions_beyond_its_samples_up_to_the_models_limit(make_distiller, make_model):
    model, last_positions = make_model(), []
    model.config.max_position_embeddings = 1024
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, named: last_positions.append(int([*args, *named.values()][1].max())), with_kwargs=True
    )
    distiller = make_distiller(model)
    for number in range(12):
        distiller._batch(number)
    assert 800 < max(last_positions) < 1024


def test_only_the_latest_samples_are_held(make_distiller, monkeypatch):
    monkeypatch.setattr(distilling, "REPLAY_BYTES", 1)
    distiller = make_distiller()
    for step in range(0, 30, 5):
        list(distiller.losses(step))
        assert list(distiller._batches) == [(step // distilling.STEPS_PER_SAMPLE, 0)]


def test_a_time_budget_ends_the_run(make_distiller, tmp_path):
    progress = train(make_distiller(), Checkpoint(tmp_path), Duration(seconds=0.3))
    *_, before, last = read_log(tmp_path)
    assert before["seconds"] <= 0.3 <= progress.seconds and last["step"] == progress.step


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(make_distiller, tmp_path):
    distiller, checkpoint = make_distiller(), Checkpoint(tmp_path)
    losses = distiller.losses
    distiller.losses = lambda *which: (part * math.nan for part in losses(*which))
    with pytest.raises(ValueError, match="the loss is nan at step 0"):
        train(distiller, checkpoint, Duration(steps=2))
    assert not checkpoint.path.exists()
