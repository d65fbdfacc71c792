import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import DeepseekV3Config, Gemma2Config, LlamaConfig

from sparse_attn.cli import main

pytest.importorskip("tilelang")

from sparse_attn import sparsify
from sparse_attn.hf import kernels as lists
from sparse_attn.hf import load_model, save_indexers
from sparse_attn.ops import dispatch
from sparse_attn.tilelang_kernels.cache.act_quant import act_quant_kernel

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = ["precompile", "--model", str(EXAMPLES / "tiny-dsa")]
TARGET = "TILELANG_DEFAULT_TARGET"


@pytest.fixture(autouse=True)
def _switch_off(monkeypatch):
    monkeypatch.setattr(dispatch, "_SWITCH", "auto")
    monkeypatch.setattr(dispatch, "_HAS_NVCC", True)


@pytest.fixture
def names(monkeypatch):
    """Run the command as far as its list of kernels, and return their names."""

    def run(*arguments):
        with pytest.raises(SystemExit):
            main(list(arguments))
        return {kernel.name for kernel in listed}

    monkeypatch.setenv(TARGET, "")
    listed, kernels_of = [], lists.kernels_of
    monkeypatch.setattr(lists, "kernels_of", lambda *a: listed.extend(kernels_of(*a)) or sys.exit())
    run.listed = listed
    return run


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
def test_a_built_kernel_loads_silently_and_another_says_so_in_one_line(monkeypatch, tmp_path, capfd, caplog):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(TARGET, "")  # so that the command's change is undone
    listed, kernels_of = [], lists.kernels_of
    built, other = (act_quant_kernel(torch.float16, size, False) for size in (16, 32))
    monkeypatch.setattr(lists, "kernels_of", lambda *a: listed.extend(kernels_of(*a)) or [built])
    assert main([*MODEL, "--gate", str(EXAMPLES / "gates/tiny-dsa"), "--arch", "sm_90a"]) == 0
    assert capfd.readouterr().out.startswith("1 kernels are ready")
    assert {"index_scores_hopper", "sparse_mla_portable", "mlp_codes"} <= {kernel.name for kernel in listed}

    with caplog.at_level(logging.WARNING, "sparse_attn"):
        built.compile()
        assert not caplog.messages
        other.compile()
    assert len(caplog.messages) == 1 and "compiling the act_quant kernel" in caplog.messages[0]
    assert not capfd.readouterr().out


def test_without_a_gpu_the_card_must_be_named(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(MODEL) == 1
    assert "--arch sm_90a" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_build_is_named(monkeypatch, capsys):
    monkeypatch.setenv(TARGET, "")
    monkeypatch.setattr(lists, "kernels_of", lambda *_: [act_quant_kernel(torch.float16, 0, False)])
    assert main([*MODEL, "--arch", "sm_90a"]) == 1
    assert "error: cannot compile act_quant" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        (
            DeepseekV3Config(num_hidden_layers=2, kv_lora_rank=64),
            ["--gate", "mean", "--kv-cache", "fp8"],
            "needs kv_lora_rank 512",
        ),
    ],
)
def test_what_the_model_could_not_run_is_refused(monkeypatch, tmp_path, capsys, config, flags, reason):
    monkeypatch.setenv(TARGET, "")
    config.save_pretrained(tmp_path)
    assert main(["precompile", "--model", str(tmp_path), "--arch", "sm_90a", *flags]) == 1
    assert reason in capsys.readouterr().err


def test_a_model_without_an_indexer_gets_the_keys_gate(names, tmp_path):
    LlamaConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    listed = names("precompile", "--model", str(tmp_path), "--arch", "sm_90a")
    assert {"key_codes", "query_codes", "block_scores_hopper", "choose_blocks", "store_rows"} <= listed


def test_a_soft_cap_brings_its_kernels(names, tmp_path):
    Gemma2Config(num_hidden_layers=2).save_pretrained(tmp_path)
    names("precompile", "--model", str(tmp_path), "--arch", "sm_90a")
    assert {getattr(kernel.constants, "capped", None) for kernel in names.listed} == {True, None}


def test_added_indexers_bring_their_kernels(names, tmp_path):
    model = load_model(EXAMPLES / "tiny-dsa", dense=True, device="cpu")
    model.config.save_pretrained(tmp_path)
    save_indexers(sparsify(model, indexer="new"), tmp_path)
    listed = names("precompile", "--model", str(tmp_path), "--indexer", str(tmp_path), "--arch", "sm_90a")
    assert "index_scores_hopper" in listed


@pytest.mark.parametrize(("arch", "switch"), [("sm_80", "auto"), ("sm_120a", "auto"), ("sm_90a", "portable")])
def test_other_cards_and_the_switch_get_portable_kernels(names, monkeypatch, arch, switch):
    monkeypatch.setattr(dispatch, "_SWITCH", switch)
    listed = names(*MODEL, "--gate", str(EXAMPLES / "gates/tiny-dsa"), "--arch", arch)
    assert "sparse_mla_portable" in listed
    assert not [name for name in listed if "hopper" in name]


def test_a_bad_switch_is_named(monkeypatch, capsys):
    monkeypatch.setenv(TARGET, "")
    monkeypatch.setattr(dispatch, "_SWITCH", "1")
    assert main([*MODEL, "--arch", "sm_80"]) == 1
    assert "error: SPARSE_ATTN_BACKEND must be" in capsys.readouterr().err


def test_training_brings_the_backward_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv(TARGET, "")
    built = []
    monkeypatch.setattr("sparse_attn.tilelang_kernels.runtime.precompile.build", built.append)
    LlamaConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    for model in (MODEL, ["precompile", "--model", str(tmp_path)]):
        for flags in ([], ["--training"]):
            assert main([*model, "--arch", "sm_90a", *flags]) == 0
    mla, trained_mla, gqa, trained_gqa = ({kernel.name for kernel in kernels} for kernels in built)
    assert {"sparse_mla_backward", "head_sums", "index_scores_backward"} <= trained_mla - mla
    assert "block_attention_backward" in trained_gqa - gqa
