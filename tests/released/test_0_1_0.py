"""What release 0.1.0 stored opens and resumes."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from sparse_attn import sparsify
from sparse_attn.cli import main
from sparse_attn.distill import samples
from sparse_attn.gates import load_gate
from sparse_attn.hf import load_model

STORED = Path(__file__).with_name("0.1.0")
LOSSES = json.loads((STORED / "losses.json").read_text())
READING = "--model model --data text.txt"
RUNS = {
    "distill": ("--block-size 16 --budget 256", "gate.safetensors"),
    "convert": ("--budget 64 --heads 2 --export", "indexer.safetensors"),
}
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the model is too narrow for the kernels")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A copy of the files to work in. A checkpoint names its model by an absolute path, which is adjusted."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    for file in Path().glob("*/checkpoint.safetensors"):
        with safe_open(file, "pt") as opened:
            ((name, run),) = opened.metadata().items()
        file.write_bytes(save(load_file(file), {name: run.replace("/tmp/example", str(Path.cwd()))}))


def resume(command, more=""):
    return main(f"{command} {READING} --length 1024 --out {command} {RUNS[command][0]} {more}".split())


def test_a_gate_opens_whole():
    gate = load_gate(STORED / "distill")
    assert (gate.kind, gate.block_size, gate.budget, gate.provenance) == ("mlp", 16, 256, None)
    stored = load_file(STORED / "distill/gate.safetensors")
    torch.testing.assert_close(dict(gate.state_dict()), stored, atol=0, rtol=0, check_dtype=False)


def test_indexers_open_whole():
    model = sparsify(load_model(STORED / "model", device="cpu"), indexer=STORED / "convert")
    exported = load_file(STORED / "convert/model/model.safetensors")
    torch.testing.assert_close(
        {name: model.state_dict()[name] for name in exported}, exported, atol=0, rtol=0
    )


def test_a_damaged_gate_is_refused(here):
    file = Path("distill/gate.safetensors")
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    with pytest.raises(ValueError, match="checksum"):
        load_gate(file)


@on_the_cpu
@pytest.mark.parametrize("command", RUNS)
def test_a_run_resumes_with_the_same_losses_and_keeps_its_old_results(here, command, monkeypatch):
    monkeypatch.setattr(samples, "MAX_REACH", 1)  # the release's samples, which skip no positions
    assert resume(command, "--steps 6") == 0
    log = Path(command, "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in log[1:]] == pytest.approx(LOSSES[command], rel=1e-3)
    for name in (RUNS[command][1], "results.json"):
        assert Path(command, f"{name}.v1").read_bytes() == (STORED / command / name).read_bytes()
        assert Path(command, name).read_bytes() != (STORED / command / name).read_bytes()


@on_the_cpu
def test_a_run_knows_its_model_by_path_until_it_has_resumed(here, capsys):
    shutil.copytree("model", "moved")
    assert resume("distill", "--steps 3 --model moved") == 1 and "another model" in capsys.readouterr().err
    assert resume("distill", "--steps 3") == 0
    assert resume("distill", "--steps 3 --model moved") == 0


def test_a_fine_tune_resumes_with_the_same_losses(here, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "training")
    flags = (
        f"{READING} --indexer convert --length 24 --budget 8 --max_steps 4 --save_steps 2 --logging_steps 1 "
        "--learning_rate 1e-2 --use_cpu --disable_tqdm true --output_dir finetune"
    )
    importlib.import_module("finetune").main(flags.split())
    history = json.loads(Path("finetune/trainer_state.json").read_text())["log_history"]
    assert [row["loss"] for row in history[:-1]] == pytest.approx(LOSSES["finetune"], rel=1e-3)
