import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

import sparse_attn
from sparse_attn.cli import main
from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.gates import load_gate
from sparse_attn.hf import load_model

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


def steps(folder):
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [line["step"] for line in lines]


def test_a_run_killed_while_saving_resumes_to_the_same_gate(flags, finished, tmp_path):
    command = [sys.executable, "-c", KILLED, *flags, "--out", str(tmp_path)]
    killed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with (tmp_path / "log.jsonl").open("a") as log:
        log.write('{"step": 1')
    assert main(["distill", *flags, "--out", str(tmp_path)]) == 0
    assert steps(tmp_path) == steps(finished) == list(range(31))
    gates = [load_file(folder / "gate.safetensors") for folder in (tmp_path, finished)]
    torch.testing.assert_close(*gates, atol=0.01 if torch.cuda.is_available() else 0, rtol=0)


def test_a_finished_run_is_evaluated_again_and_its_last_line_loads_the_gate(flags, out, llama_folder, capsys):
    log = (out / "log.jsonl").read_text()
    assert main(["distill", *flags, "--out", str(out)]) == 0
    printed = capsys.readouterr().out
    assert (out / "log.jsonl").read_text() == log
    assert "Perplexity" in printed and "unseen-form" in printed
    code = printed.splitlines()[-1].removeprefix("Load it with: ")
    model = eval(code, {"sparse_attn": sparse_attn, "model": load_model(llama_folder)})
    assert model.model.layers[0].self_attn.gating.selection == 256


def test_a_checkpoint_that_names_no_batch_had_one_window_a_step(out):
    file = out / "checkpoint.safetensors"
    with safe_open(file, "pt") as opened:
        ((name, run),) = opened.metadata().items()
    assert ', "batch": 1' in run
    file.write_bytes(save(load_file(file), {name: run.replace(', "batch": 1', "")}))
    with Checkpoint(out, {"batch": 1}).claim():
        pass
    with pytest.raises(ValueError, match="another batch"), Checkpoint(out, {"batch": 2}).claim():
        pass


def test_the_flags_shape_the_gate(flags, tmp_path):
    shape = ["--kind", "plas", "--block-size", "32", "--budget", "320"]
    assert main(["distill", *flags, "--steps", "1", "--out", str(tmp_path), *shape]) == 0
    gate = load_gate(tmp_path)
    assert (gate.kind, gate.block_size, gate.budget) == ("plas", 32, 320)


@pytest.mark.parametrize(
    ("change", "more", "reason"),
    [
        (None, ["--block-size", "32"], "another block-size (64, not 32)"),
        (None, ["--data", str(ROOT / "LICENSE")], "another text"),
        (None, ["--batch", "2"], "another batch (1, not 2)"),
        (None, ["--length", "100"], "at least 512"),
        (None, ["--length", "99999"], "limit of 2,048 tokens"),
        (None, ["--kind", "plas", "--width", "16"], "--width is for --kind mlp"),
        (None, ["--dataset", "unused"], "not both"),
        (lambda checkpoint: checkpoint.unlink(), [], "holds a gate, and no run to resume"),
        (lambda checkpoint: os.truncate(checkpoint, 5000), [], "is damaged"),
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
