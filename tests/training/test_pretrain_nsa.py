"""The recipes that train a model with NSA from scratch."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import one_hot

from sparse_attn import KVCache
from sparse_attn.nsa import selector

ROOT = Path(__file__).parents[2]
SIZES = "--length 128 --layers 1 --hidden_size 36 --heads 2 --head_dim 16"
TRAINING = (
    "--max_steps 32 --warmup_steps 0 --learning_rate 2e-2 --logging_steps 1 --use_cpu --disable_tqdm true"
)


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "training")
    return importlib.import_module


def flags(out, more=""):
    paths = ["--tokenizer", ROOT / "examples/tiny-dsa", "--data", ROOT / "LICENSE", "--output_dir", out]
    return [*map(str, paths), *f"{SIZES} {TRAINING} {more}".split()]


@pytest.mark.slow
def test_the_model_learns_and_opens_again_and_decodes(recipe, tmp_path, capsys):
    main = recipe("pretrain_nsa").main
    main(flags(tmp_path, "--gradient_checkpointing"))
    log = json.loads((tmp_path / "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
    assert log[31]["loss"] < log[0]["loss"] - 1

    model, caches = recipe("nsa_model").SmallModel.from_pretrained(tmp_path), [KVCache()]
    tokenizer = recipe("pretrain_nsa").load_tokenizer(str(tmp_path))
    ids = recipe("finetune").read_samples(tokenizer, [str(ROOT / "LICENSE")], 128)[3]["input_ids"][None]
    with torch.no_grad():
        whole = model(ids, labels=ids)
        steps = [model(part, caches=caches).logits for part in ids.split([126, 1, 1], 1)]
    assert whole.loss < log[0]["loss"] - 1
    torch.testing.assert_close(torch.cat(steps, 1), whole.logits, atol=1e-4, rtol=0)

    main(flags(tmp_path))
    assert "holds this run's result already" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(flags(tmp_path, "--heads 4"))
    assert "heads" in capsys.readouterr().err


def test_further_fields_reach_the_layer_or_are_refused(recipe):
    make = recipe("pretrain_nsa").Recipe
    assert make("", [], layers=1, nsa='{"shared_kv": true}').model(9).layers[0].attention.config.shared_kv
    with pytest.raises(ValueError, match="--nsa must be a JSON object with fields of NSAConfig"):
        make("", [], nsa='{"shared": true}').model(9)


def test_the_comparison_trains_either_attention(recipe, tmp_path, capsys):
    results = []
    for more in ('--nsa {"compress_size":4,"compress_stride":4}', "--dense"):
        recipe("compare_nsa").main(flags(tmp_path, more))
        results.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
    assert [result["dense"] for result in results] == [False, True]
    assert all(result["held-out loss"] < result["losses"]["1"] - 0.5 for result in results)


@torch.no_grad()
def test_nsa_selects_a_distant_fact_s_block_from_the_start(recipe, monkeypatch):
    comparison, lists = recipe("compare_nsa"), []
    torch.manual_seed(0)
    model = comparison.Comparison("", [], layers=1, nsa='{"block_count": 5}').model(4096)
    comparison.prepare_to_retrieve(model)
    ids, pairs = comparison.Planted(torch.randint(4096, (3072,)), 3072, 4096, count=1, seed=3).draw(0)
    choose = selector.choose_blocks
    monkeypatch.setattr(selector, "choose_blocks", lambda *a, **k: lists.append(choose(*a, **k)) or lists[0])
    model(ids[None])
    stated, repeated = (pairs[pairs.diff()[:, 0] > 256] + comparison.FACT - 2).T
    assert len(stated) > 4
    assert (lists[0][repeated - 1, 0] == stated[:, None] // 64).any(1).float().mean() > 0.5  # by chance, 0.1


@pytest.mark.parametrize("reach", [0, 500, 8192])
def test_a_model_that_copies_finds_just_the_facts_in_its_reach(recipe, reach):
    def copying(input_ids, labels=None):
        """Predict what last followed the latest five tokens."""
        ids, latest, guesses = input_ids[0].tolist(), {}, []
        for end in range(1, len(ids) + 1):
            context = tuple(ids[max(0, end - 5) : end])
            earlier = latest.get(context, -reach)
            guesses.append(ids[earlier] if end - earlier < reach else 0)
            latest[context] = end
        return SimpleNamespace(logits=one_hot(torch.tensor([guesses]), 64), loss=torch.zeros(()))

    copying.device, comparison = "cpu", recipe("compare_nsa")
    text = torch.zeros(8192, dtype=torch.long)
    facts = comparison.score(copying, text[None], comparison.Planted(text, 8192, 64, count=2, seed=0))[
        "facts"
    ]
    for name, (found, planted) in facts.items():
        assert planted > 0
        assert found == (planted if comparison.DISTANCES[name][0] < reach else 0)
