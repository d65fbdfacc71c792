"""The fine-tuning recipes: in one process, in two, sharded, and killed."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sparse_attn.evals.text import standard_library_text

ROOT = Path(__file__).parents[2]
ONLY_LOCAL_CPUS = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
SIZES = {"vocab_size": 4096, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 4, "index_head_dim": 16}
WIDTHS = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}
LAYERS = {"num_hidden_layers": 2, "mlp_layer_types": ["dense"] * 2, "indexer_types": ["full", "shared"]}
TRAINING = (
    "--length 24 --budget 8 --max_steps 5 --save_steps 2 --logging_steps 1 --use_cpu --disable_tqdm true"
)
# Adam's default epsilon would turn the rounding noise in a gradient of zero into a whole step.
OPTIMIZER = "--learning_rate 1e-2 --adam_epsilon 1e-4"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("finetune")
    torch.manual_seed(0)
    config = AutoConfig.for_model("glm_moe_dsa", **SIZES | HEADS | WIDTHS | LAYERS)
    AutoModelForCausalLM.from_config(config).save_pretrained(root / "model")
    AutoTokenizer.from_pretrained(ROOT / "examples/tiny-dsa").save_pretrained(root / "model")
    (root / "text.txt").write_text(standard_library_text(4000), encoding="utf-8")
    return root


def flags(root, out, more=""):
    paths = ["--model", root / "model", "--data", root / "text.txt", "--output_dir", root / out]
    return [*map(str, paths), *f"{TRAINING} {OPTIMIZER} {more}".split()]


@pytest.fixture(scope="module")
def runs(root):
    """Whether each job succeeded, and their standard error."""
    checkpointing = '--fsdp_config {"activation_checkpointing":true}'
    jobs = {
        "alone": (1, None, flags(root, "alone", "--per_device_train_batch_size 2")),
        "ddp": (2, None, flags(root, "ddp")),
        "killed in a checkpoint": (2, "checkpoint-4/rng_state_1.pth", flags(root, "fsdp", "--fsdp")),
        "killed in the result": (2, "fsdp/training_args.bin", flags(root, "fsdp", "--fsdp")),
        "fsdp": (2, "checkpoint-4/optimizer.bin", flags(root, "fsdp", "--fsdp")),  # dies if it starts over
        "mixed": (2, None, flags(root, "mixed", f"--fsdp --bf16 {checkpointing} --max_steps 1")),
    }
    command = [sys.executable, Path(__file__).with_name("launch.py"), json.dumps(list(jobs.values()))]
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT / "training"), *sys.path])}
    done = subprocess.run(
        command, env=os.environ | ONLY_LOCAL_CPUS | path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(jobs, json.loads(done.stdout.splitlines()[-1]), strict=True)), done.stderr


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "training")
    return importlib.import_module


def logged(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return torch.tensor(
        [[row[name] for name in ("loss", "indexer_loss", "grad_norm")] for row in history[:-1]]
    )


@pytest.mark.parametrize("job", ["ddp", "fsdp"])
@pytest.mark.slow
def test_two_processes_get_what_one_gets_from_twice_the_batch(root, runs, job):
    succeeded, errors = runs
    assert succeeded["alone"] and succeeded[job], errors
    assert len(logged(root / job)) == 5
    # Only the order of float32 sums differs. A step moves a weight by up to 1e-2.
    torch.testing.assert_close(logged(root / job), logged(root / "alone"), rtol=1e-4, atol=0)
    start, one, two = (load_file(root / name / "model.safetensors") for name in ("model", "alone", job))
    torch.testing.assert_close(two, one, atol=2e-5, rtol=0)
    assert all((two[name] - start[name]).abs().max() > 1e-3 for name in start)


def test_the_sharded_run_was_killed_twice_and_left_no_checkpoint(root, runs):
    succeeded, errors = runs
    assert not succeeded["killed in a checkpoint"] and not succeeded["killed in the result"]
    assert errors.count("killed in a write") == 2, errors
    assert not list((root / "fsdp").glob("checkpoint-*"))


def test_sharding_works_in_bfloat16_with_its_own_checkpointing(root, runs):
    succeeded, errors = runs
    assert succeeded["mixed"], errors
    # The rounding flips some picks.
    torch.testing.assert_close(logged(root / "mixed"), logged(root / "alone")[:1], rtol=0.1, atol=0)


def test_a_finished_run_is_left_alone_and_bad_flags_are_refused(root, runs, recipe, capsys):
    main = recipe("finetune").main
    main(flags(root, "alone", "--per_device_train_batch_size 2"))
    assert "result already" in capsys.readouterr().out
    for out, more, reason in [
        ("alone", "", "another batch (2, not 1)"),
        ("new", "--length 99999", "--length must be from 2"),
        ("new", "--save_total_limit 1", "leave out --save_total_limit"),
    ]:
        with pytest.raises(SystemExit):
            main(flags(root, out, more))
        assert reason in capsys.readouterr().err


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.fixture
def refused(root, recipe, capsys):
    def check(out, more, reason):
        before = contents(out)
        with pytest.raises(SystemExit):
            recipe("finetune").main(flags(root, out, more))
        assert reason in capsys.readouterr().err and contents(out) == before

    return check


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "run.json", "checkpoint-2/optimizer.pt"]
)
def test_a_users_file_is_not_replaced(refused, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    refused(tmp_path, "", name)


def test_the_source_model_is_not_replaced(root, refused):
    refused(root / "model", "", "this run did not write it")


def test_a_run_knows_its_model_and_data_by_content(root, recipe, refused, tmp_path, monkeypatch):
    def stop(*arguments, **keywords):
        on_save(*arguments, **keywords)
        raise KeyboardInterrupt

    main, resuming, out = recipe("finetune").main, recipe("resuming").Resuming, tmp_path / "out"
    model, text, on_save = tmp_path / "model", tmp_path / "text.txt", resuming.on_save
    shutil.copytree(root / "model", model)
    AutoTokenizer.from_pretrained(model, pad_token=None).save_pretrained(model)  # as Llama 3 has none
    shutil.copy(root / "text.txt", text)
    own = f"--model {model} --data {text}"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resuming, "on_save", stop)
        main(flags(root, out, own))

    text.write_text(text.read_text().replace("e", "a"))
    refused(out, own, "another data")
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(model)
    refused(out, f"--model {model}", "another model")
    weights = out / "checkpoint-2/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-4096] + bytes(4096))
    refused(out, "", "has been changed")
    weights.write_bytes(whole)

    (out / "checkpoint-2/notes.txt").write_text("mine")
    main(flags(root, out))  # with the same model and text, from elsewhere
    assert len(logged(out)) == 5
    assert list(out.glob("checkpoint-*/*")) == [out / "checkpoint-2/notes.txt"]


def test_the_gap_is_measured_on_held_out_text(root, recipe, capsys, tmp_path):
    main = recipe("close_the_gap").main
    (tmp_path / "held.txt").write_text("It was on a dreary night of November. " * 20)
    common = ["--model", str(ROOT / "examples/tiny-dsa"), "--held-out", str(tmp_path / "held.txt")]
    main(
        [
            *common,
            "--data",
            str(root / "text.txt"),
            *["--length", "24", "--budget", "4", "--steps", "1", "--windows", "2"],
        ]
    )
    rows = [line.split("|")[2:4] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert len({float(perplexity) for row in rows[1:] for perplexity in row}) == 4
    with pytest.raises(SystemExit):
        main([*common, "--data", str(tmp_path)])
    assert "must not be among --data" in capsys.readouterr().err
