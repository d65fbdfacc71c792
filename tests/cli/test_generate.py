import json
import shutil
import subprocess
import sys

import pytest

from sparse_attn.cli import generate as command
from sparse_attn.cli import main
from sparse_attn.cli.terminal import printable
from sparse_attn.evals import EXAMPLE_GATE, EXAMPLE_MODEL
from sparse_attn.evals.text import standard_library_text

QUESTION = "\nThe secret code of the harbour is"
PROMPT = f"{standard_library_text(300)}{QUESTION} 48213.\n{standard_library_text(700)[300:]}{QUESTION}\n"


@pytest.fixture
def prompt_file(tmp_path):
    (tmp_path / "prompt.txt").write_text(PROMPT, encoding="utf-8")
    return tmp_path / "prompt.txt"


@pytest.fixture
def run(capsys, prompt_file):
    def run(*flags, model=EXAMPLE_MODEL):
        status = main(["generate", "--model", str(model), "--prompt-file", str(prompt_file), *flags])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def model_with(tmp_path):
    def model_with(**changes):
        folder = shutil.copytree(EXAMPLE_MODEL, tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return model_with


def assert_refused(outcome, reason):
    status, out, err = outcome
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("sparse-attn: error: ") and reason in err


def test_the_answer_alone_goes_to_stdout(run):
    status, out, err = run("--max-new-tokens", "6", "--budget", "96")
    assert (status, out) == (0, " 48213\n")
    assert "decode: 6 tokens in" in err and "tokens/s" in err and "MiB" in err


def test_a_windows_file_is_the_same_prompt(run, prompt_file, monkeypatch):
    prompts = []
    monkeypatch.setattr(command, "generate", lambda name, prompt, **_: prompts.append(prompt))
    prompt_file.write_text(PROMPT, encoding="utf-16", newline="\r\n")
    run()
    assert prompts == [PROMPT[:-1]]


def test_budget_and_cache_format_reach_the_model(run):
    runs = run("--max-new-tokens", "6", "--budget", "1"), run("--max-new-tokens", "6", "--kv-cache", "fp8")
    assert ["48213" in out for _, out, _ in runs] == [False, True]
    plain, packed = (float(err.split("cache: ")[1].split()[0]) for *_, err in runs)
    assert packed < 0.7 * plain


def test_a_gate_and_its_candidates_reach_the_model(run):
    flags = ["--max-new-tokens", "6", "--budget", "64", "--gate", str(EXAMPLE_GATE), "--candidates"]
    assert ["48213" in run(*flags, candidates)[1] for candidates in ("64", "224")] == [False, True]


def test_a_slow_prefill_shows_progress(run, monkeypatch):
    monkeypatch.setattr("sparse_attn.cli.streaming.PROGRESS_DELAY", 0)
    assert "%|" in run("--max-new-tokens", "1")[2]


def test_generation_stops_at_the_models_limit(run, prompt_file, model_with):
    prompt_file.write_text("1")
    status, _, err = run(model=model_with(max_position_embeddings=4))
    assert status == 0 and "decode: 3 tokens" in err and "limit of 4 tokens" in err


@pytest.mark.parametrize(
    ("data", "reason"), [(None, "No such file"), (b"", "empty"), (b"\0\0\1\2", "binary")]
)
def test_a_bad_prompt_file_is_one_line(run, prompt_file, data, reason):
    prompt_file.unlink()
    if data is not None:
        prompt_file.write_bytes(data)
    assert_refused(run(), reason)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "has type mamba"),
        ({"model_type": "new\x1b[2J"}, "new\\x1b[2J"),
        ({"max_position_embeddings": 16}, "limit of 16 tokens, got over"),
        ({"max_position_embeddings": 200}, "limit of 200 tokens, got"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_before_its_weights_load(run, model_with, changes, reason):
    folder = model_with(**changes)
    (folder / "model.safetensors").unlink()
    assert_refused(run(model=folder), reason)


def test_a_missing_model_is_one_line(run, tmp_path):
    assert_refused(run(model=tmp_path / "absent"), "folder with a config.json")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_model_file_is_one_line(run, model_with, name):
    folder = model_with()
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert_refused(run(model=folder), str(folder))


def test_control_characters_in_an_answer_stay_text():
    assert printable("a\x1b[2J\r\x9b\tb\n") == "a\\x1b[2J\\x0d\\x9b\tb\n"


def test_the_module_runs_as_a_program_and_fails_before_importing_transformers(tmp_path):
    flags = ["generate", "--model", "unused", "--prompt-file", str(tmp_path / "absent")]
    program = [sys.executable, "-X", "importtime", "-m", "sparse_attn.cli"]
    done = subprocess.run([*program, *flags], cwd=EXAMPLE_MODEL.parents[1], capture_output=True, text=True)
    assert done.returncode == 1 and "No such file" in done.stderr
    assert "Traceback" not in done.stderr and "transformers" not in done.stderr
