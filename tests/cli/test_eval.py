import json

import pytest
from matplotlib.image import imread

from sparse_attn import sparsify
from sparse_attn.cli import main
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.gates import MLPGate
from sparse_attn.hf import describe, load_model, load_tokenizer

COMMAND = ["eval", "--model", str(EXAMPLE_MODEL), "--windows", "1"]


def test_a_sweep_gives_a_table_json_and_two_plots(tmp_path, capsys):
    gate = (
        tmp_path / "$\\broken$ [red]\x1b[2J"
    )  # a formula to matplotlib, markup to rich, an order to a terminal
    MLPGate(describe(load_model(EXAMPLE_MODEL)), block_size=16).save(gate)
    sweep = ["--lengths", "512", "300", "--budgets", "64", "1", "--candidates", "64", "--tasks", "multi-key"]
    assert main([*COMMAND, *sweep, "--gate", str(gate), "--out", str(tmp_path / "out")]) == 0

    table = capsys.readouterr().out
    assert "$\\broken$ [red]\\x1b[2J" in table and "\x1b" not in table
    results = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
    assert [(row["length"], row["budget"], row["candidates"]) for row in results] == [
        (length, *setting)
        for length in (300, 512)
        for setting in [(None, None), (1, None), (64, None), (1, 64), (64, 64)]
    ]
    dense, starved, indexer, _, gated = results[5:]
    assert [row["retrieval"]["multi-key"]["found"] for row in (dense, starved, indexer, gated)] == [
        2,
        0,
        2,
        0,
    ]
    assert starved["perplexity"] == pytest.approx(dense["perplexity"] * starved["perplexity_ratio"])
    assert 1 < starved["ratio_interval"][0] < starved["perplexity_ratio"]
    assert all(f"{row['perplexity']:.2f}" in table for row in results)
    assert all(imread(tmp_path / "out" / name).std() > 0 for name in ("depths.png", "budgets.png"))


def test_without_a_gate_the_untrained_one_is_measured_beside_rounding(tmp_path, capsys):
    sweep = ["--lengths", "420", "--budgets", "420", "--tolerances", "0.3", "0.03", "--tasks", "single"]
    assert main([*COMMAND, "--without-indexer", *sweep, "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "results.json").read_text())
    (dense, covered, tight, loose), (rounding,) = report["results"], report["rounding"]
    assert (tight["attention"], tight["budget"], tight["tolerance"]) == ("keys", "auto", 0.03)
    assert dense["kept"] == covered["kept"] > tight["kept"] > loose["kept"]
    assert covered["kl"] < 1e-8 < tight["kl"] < loose["kl"]
    assert covered["same_top_token"] == 1 > loose["same_top_token"]
    assert 1e-5 < rounding["kl"] < 1e-2
    table = capsys.readouterr().out
    assert "bfloat16 rounding" in table and all(f"{row['kl']:.4f}" in table for row in (rounding, loose))


def test_a_model_is_measured_with_the_settings_that_it_was_saved_with(tmp_path):
    model = sparsify(load_model(EXAMPLE_MODEL, dense=True), gate="mean", tolerance=0.03)
    for part in (model, load_tokenizer(EXAMPLE_MODEL)):
        part.save_pretrained(tmp_path / "model")
    command = [*COMMAND, "--model", str(tmp_path / "model"), "--lengths", "420", "--tasks", "single"]
    rows = []
    for name, flags in (("saved", []), ("named", ["--gate", "mean", "--tolerances", "0.03"])):
        assert main([*command, *flags, "--out", str(tmp_path / name)]) == 0
        rows.append(json.loads((tmp_path / name / "results.json").read_text())["results"][1])
    assert rows[0]["attention"] == "saved" and rows[0]["kl"] == rows[1]["kl"] > 0


def test_each_setting_is_measured_at_each_reuse(tmp_path):
    sweep = ["--lengths", "300", "--budgets", "16", "--reuse", "2", "1", "--tasks", "multi-key"]
    assert main([*COMMAND, *sweep, "--out", str(tmp_path)]) == 0
    _, own, reused = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (own["attention"], reused["attention"]) == ("indexer", "indexer, reuse 2")
    assert reused["perplexity"] > own["perplexity"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--lengths", "40000"], "limit of 32,768 tokens"),
        (["--lengths", "20"], "too few to hide"),
        (["--gate", "absent"], "--gate must be"),
        (["--candidates", "4096"], "--candidates needs a --gate"),
        (["--gate", "mean", "--candidates", "64"], "at least the budget of 512"),
        (["--tolerances", "0.01"], "--tolerances needs a --gate"),
        (["--without-indexer", "--tolerances", "0"], "tolerance must be a positive number"),
        (["--tasks", "chat"], "needs a tokenizer with a chat template"),
        (["--without-indexer", "--gate", "mean", "--reuse", "2"], "--reuse is for a model with an indexer"),
        (["--data", "absent.txt"], "No such file"),
    ],
)
def test_bad_flags_are_one_line(capsys, flags, reason):
    assert main([*COMMAND, *flags]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and reason in err


def test_a_report_is_replaced_only_by_the_same_command_and_only_unchanged(tmp_path, capsys):
    command = [*COMMAND, "--lengths", "150", "--tasks", "single", "--out", str(tmp_path)]
    assert main(command) == 0 and main(command) == 0
    assert main([*command, "--budgets", "16"]) == 1 and "did not write" in capsys.readouterr().err
    (tmp_path / "results.json").write_text("mine")
    assert main(command) == 1 and "has been changed" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "mine"
