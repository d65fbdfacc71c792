import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import sparse_attn
from sparse_attn.cli import main
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.gates import Threshold, load_gate
from sparse_attn.hf import load_model
from sparse_attn.hf.source import ModelSource

ROOT = EXAMPLE_MODEL.parents[1]
# Runs the training script, and kills it in the middle of writing its fourth checkpoint.
KILLED = """
import itertools, os, runpy, signal
calls = itertools.count(1)
os.fsync = lambda file: next(calls) == 4 and (os.ftruncate(file, 99), os.kill(os.getpid(), signal.SIGKILL))
runpy.run_path("training/distill_gate.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def flags(llama_folder, text_file):
    return ["--model", str(llama_folder), "--data", str(text_file), "--length", "512", "--steps", "30"]


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert main(["distill", *flags, "--out", str(out)]) == 0
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "it's a [bold]gate")


def append_to(name):
    def change(checkpoint):
        with checkpoint.with_name(name).open("a") as file:
            file.write("my note\n")

    return change


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def steps(folder):
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [line["step"] for line in lines]


@pytest.mark.slow
def test_a_run_killed_while_saving_resumes_to_the_same_gate(flags, finished, tmp_path):
    command = [sys.executable, "-c", KILLED, *flags, "--out", str(tmp_path)]
    killed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with (tmp_path / "log.jsonl").open("a") as log:
        log.write('{"step": 1')
    assert main(["distill", *flags, "--out", str(tmp_path)]) == 0
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]  # what the kill left half written
    assert steps(tmp_path) == steps(finished) == list(range(31))
    gates = [load_file(folder / "gate.safetensors") for folder in (tmp_path, finished)]
    torch.testing.assert_close(*gates, atol=0.01 if torch.cuda.is_available() else 0, rtol=0)


def test_a_finished_run_is_evaluated_again_and_a_poor_gate_is_not_recommended(
    flags, out, llama_folder, capsys
):
    log = (out / "log.jsonl").read_text()
    assert main(["distill", *flags, "--out", str(out)]) == 0
    printed = capsys.readouterr().out
    assert (out / "log.jsonl").read_text() == log
    assert "Perplexity" in printed and "unseen-form" in printed
    *_, verdict, load, recommended = printed.splitlines()
    assert "does not beat the untrained gate" in verdict
    names = {"sparse_attn": sparse_attn, "model": load_model(llama_folder)}
    selector = eval(load.split(": ", 1)[1], names).model.sparsified.layers[0].selector
    assert selector.selection == Threshold(load_gate(out).curve.threshold_for(0.003))
    assert eval(recommended.split(": ", 1)[1], names).model.sparsified.settings.gate.kind == "keys"


def test_the_flags_shape_the_gate(flags, tmp_path):
    shape = ["--kind", "plas", "--block-size", "32", "--budget", "320"]
    assert main(["distill", *flags, "--steps", "1", "--out", str(tmp_path), *shape]) == 0
    gate = load_gate(tmp_path)
    assert (gate.kind, gate.block_size, gate.budget) == ("plas", 32, 320)
    assert main(["distill", *flags, "--steps", "1", "--out", str(tmp_path), *shape[:2], *shape[4:]]) == 0
    assert load_gate(tmp_path).block_size == 32  # a run keeps its blocks, whatever the default has become


@pytest.mark.parametrize(
    ("change", "more", "reason"),
    [
        (None, ["--block-size", "32"], "another block-size (16, not 32)"),
        (None, ["--data", str(ROOT / "LICENSE")], "another text"),
        (None, ["--batch", "2"], "another batch (1, not 2)"),
        (None, ["--length", "100"], "at least 512"),
        (None, ["--length", "99999"], "limit of 2,048 tokens"),
        (None, ["--kind", "plas", "--width", "16"], "--width is for --kind mlp"),
        (None, ["--dataset", "unused"], "not both"),
        (lambda checkpoint: checkpoint.unlink(), [], "holds a gate, and no run to resume"),
        (lambda checkpoint: os.truncate(checkpoint, 5000), [], "is damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:-4096] + bytes(4096)), [], "checksum"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b": 30, ", b": 20, ", 1)), [], "checksum"),
        (append_to("gate.safetensors"), [], "gate.safetensors has been changed"),
        (append_to("results.json"), [], "results.json has been changed"),
        (append_to("log.jsonl"), [], "log.jsonl holds lines that are not this run's"),
    ],
)
def test_a_run_that_cannot_go_on_is_one_line_and_changes_nothing(flags, out, capsys, change, more, reason):
    if change:
        change(out / "checkpoint.safetensors")
    before = {file: file.read_bytes() for file in out.glob("[!.]*")}
    assert main(["distill", *flags, "--out", str(out), *more]) == 1
    printed = capsys.readouterr()
    assert printed.err.count("\n") == 1 and reason in printed.err
    assert {file: file.read_bytes() for file in out.glob("[!.]*")} == before


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("results.json", "{}"),
        ("depths.png", "a picture"),
        ("checkpoint.safetensors", "weights"),
        ("log.jsonl", '{"step": 0, "seconds": 1.5, "loss": 2.0}\n'),
        ("log.jsonl", '{"step": 0}'),
        ("log.jsonl", None),  # a finished run's
    ],
)
def test_a_users_file_is_not_replaced(flags, finished, tmp_path, capsys, monkeypatch, name, held):
    monkeypatch.setattr(ModelSource, "model", lambda _: pytest.fail("the weights were loaded"))
    (tmp_path / name).write_text(held or (finished / name).read_text())
    before = contents(tmp_path)
    assert main(["distill", *flags, "--out", str(tmp_path)]) == 1
    assert name in capsys.readouterr().err and contents(tmp_path) == before


def test_a_log_that_is_the_data_is_not_replaced(llama_folder, text, tmp_path, capsys):
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"text": text}))
    flags = ["--model", str(llama_folder), "--data", str(log), "--length", "512", "--out", str(tmp_path)]
    assert main(["distill", *flags]) == 1
    assert "not this run's" in capsys.readouterr().err and json.loads(log.read_text()) == {"text": text}


def test_a_run_that_ended_before_its_first_checkpoint_starts_again(flags, finished, tmp_path):
    (tmp_path / "log.jsonl").write_text("".join((finished / "log.jsonl").read_text().splitlines(True)[:3]))
    assert main(["distill", *flags, "--steps", "1", "--out", str(tmp_path)]) == 0
    assert steps(tmp_path) == [0, 1]


def other_weights(folder):
    model = load_model(folder, device="cpu")
    model.model.layers[0].mlp.up_proj.weight.data = -model.model.layers[0].mlp.up_proj.weight.data
    model.save_pretrained(folder / "new")
    (folder / "new/model.safetensors").replace(folder / "model.safetensors")


def edit(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (other_weights, "another model"),
        (edit("config.json", "10000.0", "500.0"), "another rope_parameters"),
        (
            edit("tokenizer.json", '"normalizer": null', '"normalizer": {"type": "Lowercase"}'),
            "another tokenizer",
        ),
    ],
)
def test_a_changed_model_is_refused(flags, out, llama_folder, tmp_path, capsys, change, reason):
    change(changed := shutil.copytree(llama_folder, tmp_path / "model"))
    before = contents(out)
    assert main(["distill", *flags, "--out", str(out), "--model", str(changed)]) == 1
    assert reason in capsys.readouterr().err and contents(out) == before


def test_a_moved_model_and_text_resume_in_another_dtype(flags, out, llama_folder, text_file, tmp_path):
    model, text = shutil.copytree(llama_folder, tmp_path / "moved"), shutil.copy(text_file, tmp_path)
    moved = ["--model", str(model), "--data", text, "--length", "512", "--dtype", "bfloat16"]
    assert main(["distill", *moved, "--steps", "31", "--out", str(out)]) == 0
    assert steps(out) == list(range(32)) and load_gate(out).provenance.training["steps"] == 31
