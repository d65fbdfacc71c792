"""Layers and whole models on this backend."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from sparse_attn import KVCache, LatentCache, SparseGQA, SparseGQAConfig, SparseMLA, SparseMLAConfig, sparsify
from tests.triton.cases import FNUZ, FP8

MLA = SparseMLAConfig(
    hidden_size=64,
    num_attention_heads=4,
    q_lora_rank=32,
    index_n_heads=4,
    index_head_dim=64,
    index_topk=8,
)
GQA = SparseGQAConfig(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=32)


def gap(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=99, num_hidden_layers=1, eos_token_id=None, **sizes)
    return LlamaForCausalLM(config).bfloat16().eval()


def mla_layers():
    ours, theirs = (SparseMLA(MLA, backend=backend).bfloat16() for backend in ("triton", "reference"))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@torch.no_grad()
def test_an_mla_layer_with_an_indexer_and_an_fp8_cache():
    x, sides = torch.randn(1, 21, 64).bfloat16(), []
    for layer in mla_layers():
        cache = LatentCache("fp8")
        sides.append(torch.cat([layer(part, cache=cache) for part in x.split([19, 1, 1], 1)], 1))
    assert gap(*sides) < 0.01  # a few roundings to bfloat16; one other key in eight would be 0.1


@pytest.mark.parametrize(
    ("kind", "config", "cache"), [(SparseMLA, MLA, LatentCache), (SparseGQA, GQA, KVCache)]
)
@torch.no_grad()
def test_on_mi300_a_cache_holds_the_same_values_in_its_own_format(monkeypatch, kind, config, cache):
    """224 in FNUZ has the bits of 448 in the other format, so only scales and negative zeros differ."""
    layer, x = kind(config, backend="triton").bfloat16(), torch.randn(1, 21, 64).bfloat16()
    outs, held = [], []
    for fp8 in (FP8, FNUZ):
        monkeypatch.setattr("sparse_attn.layout.assumed_fp8", fp8)
        own = cache("fp8")
        outs.append(torch.cat([layer(part, cache=own) for part in x.split([20, 1], 1)], 1))
        held.append(own.buffers)
    for name in ("latents", "index_keys") if kind is SparseMLA else ("keys", "values"):
        assert held[1][name].dtype == FNUZ
        usual, amds = (buffers[name][0, :21, ..., :512].view(torch.uint8) for buffers in held)
        assert torch.equal(amds, usual.where(usual != 0x80, 0))
    assert gap(*outs) < 0.01


@torch.no_grad()
def test_a_gated_model():
    stock, ids, sides = llama(), torch.randint(99, (1, 330)), []
    for backend in ("triton", "reference"):
        model = sparsify(copy.deepcopy(stock), budget=256, backend=backend)
        cache = model(ids[:, :256]).past_key_values
        sides.append(
            torch.cat([model(part, past_key_values=cache).logits for part in ids[:, 256:].split(73, 1)], 1)
        )
    assert gap(*sides) < 0.02


@pytest.mark.gpu
@torch.no_grad()
def test_a_step_compiles_whole():
    layer, x = mla_layers()[0], torch.randn(1, 21, 64).bfloat16()
    torch.set_default_device(None)  # which the compiler cannot trace
    sides = []
    for step in (layer, torch.compile(layer, fullgraph=True)):
        cache = LatentCache("fp8", capacity=64)
        layer(x[:, :19], cache=cache)
        sides.append(torch.cat([step(token, cache=cache) for token in x[:, 19:].split(1, 1)], 1))
    assert gap(*sides) < 0.1  # the compiler rounds otherwise, which may select another key


def generate():
    torch.manual_seed(0)
    model, ids = sparsify(llama().cuda(), budget=1024), torch.randint(99, (1, 5000), device="cuda")
    made = model.generate(ids, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        expected = model(made.sequences[:, :-1]).logits[:, -8:]
    assert gap(torch.stack(made.logits, 1), expected) < 0.05
    assert "sparse_attn.triton_kernels.by_key" in sys.modules and "tilelang" not in sys.modules


@pytest.mark.gpu
def test_without_nvcc_a_model_generates_with_default_settings(tmp_path):
    environment = os.environ | {"CUDA_HOME": str(tmp_path), "SPARSE_ATTN_BACKEND": "auto"}
    command = [sys.executable, "-c", "from tests.triton.test_layers import generate; generate()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
