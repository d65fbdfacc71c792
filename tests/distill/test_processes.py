"""Both distillers in two CPU processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

ONLY_LOCAL_CPUS = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
RESULTS = {"distill": "gate.safetensors", "convert": "indexer.safetensors"}


@pytest.fixture(scope="module")
def runs(mla_folder, text_file, tmp_path_factory):
    """The folder of all runs, whether each job succeeded, and their standard error."""
    root, jobs = tmp_path_factory.mktemp("runs"), {}

    def add(name, command, out, processes, fault=None, more=("--steps", "4")):
        reading = ["--model", str(mla_folder), "--data", str(text_file), "--length", "512", "--budget", "64"]
        jobs[name] = processes, fault, [command, *reading, "--out", str(root / out), *more]

    for command in RESULTS:
        add(f"{command} alone", command, f"{command} 1", 1, more=["--steps", "4", "--batch", "2"])
        add(f"{command} killed", command, f"{command} 2", 2, "kill_while_saving")
        add(f"{command} resumed", command, f"{command} 2", 2)
    add("timed", "convert", "timed", 2, "hurry_the_second_clock", ["--minutes", "0.01"])
    add("nan", "convert", "nan", 2, "spoil_the_second_loss")
    add("odd", "convert", "odd", 2, more=["--batch", "3"])
    command = [sys.executable, Path(__file__).with_name("launch.py"), json.dumps(list(jobs.values()))]
    done = subprocess.run(
        command, env=os.environ | ONLY_LOCAL_CPUS, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return root, dict(zip(jobs, json.loads(done.stdout.splitlines()[-1]), strict=True)), done.stderr


def read_log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("command", RESULTS)
def test_two_processes_killed_while_saving_resume_to_what_one_gets_from_twice_the_batch(runs, command):
    root, succeeded, errors = runs
    assert [succeeded[f"{command} {job}"] for job in ("alone", "killed", "resumed")] == [True, False, True], (
        errors
    )
    folders = root / f"{command} 1", root / f"{command} 2"
    one, two = ([line["loss"] for line in read_log(folder)[1:]] for folder in folders)
    assert len(two) == 4 and two == pytest.approx(one, rel=1e-6)
    # Halving is exact and a sum of two has no order, so even the optimizer's state is the same.
    for name in ("checkpoint.safetensors", RESULTS[command]):
        torch.testing.assert_close(*(load_file(folder / name) for folder in folders), atol=0, rtol=0)


def test_a_time_budget_ends_both_at_one_step_whatever_their_clocks_say(runs):
    root, succeeded, errors = runs
    assert succeeded["timed"], errors
    assert read_log(root / "timed")[-1]["seconds"] >= 0.6


@pytest.mark.parametrize(
    ("job", "reason"), [("nan", "loss is nan at step 0"), ("odd", "multiple of the 2 processes")]
)
def test_an_error_ends_both_before_anything_is_saved(runs, job, reason):
    root, succeeded, errors = runs
    assert not succeeded[job] and reason in errors
    assert not list((root / job).glob("*.safetensors"))
