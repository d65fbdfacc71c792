"""The decoder's RoPE, which a GPU runs as one kernel."""

import importlib

import pytest
import torch
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from sparse_attn import sparsify
from sparse_attn.hf import rope
from sparse_attn.ops.rope import rotate_heads


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "phi3", "cohere", "glm4", "gpt_oss", "gemma3n"])
def test_only_a_rope_that_gives_llamas_bits_is_taken_for_it(family):
    own = importlib.import_module(f"transformers.models.{family}.modeling_{family}").apply_rotary_pos_emb
    assert rope.is_llamas_rope(own, 64, torch.bfloat16) == (family in ("llama", "qwen3_moe", "phi3"))


def assert_rotates_like_transformers(device, backend, dtype, rows, angle_rows, seq, width):
    q, keys = (torch.randn(rows, seq, heads, width).to(device, dtype) for heads in (6, 2))
    cos, sin = torch.randn(2, angle_rows, seq, width).to(device, dtype)
    expected = apply_rotary_pos_emb(q, keys, cos, sin, unsqueeze_dim=2)
    torch.testing.assert_close(rotate_heads(q, keys, cos, sin, backend), expected, rtol=0, atol=0)


SIZES = [(1, 1, 1, 128), (3, 1, 37, 48), (3, 3, 37, 48)]


@pytest.mark.gpu
@pytest.mark.usefixtures("tilelang_backend")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", SIZES)
def test_tilelangs_rope_gives_transformers_bits(dtype, sizes):
    assert_rotates_like_transformers("cuda", "portable", dtype, *sizes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", SIZES)
def test_tritons_rope_gives_transformers_bits(triton_device, dtype, sizes):
    assert_rotates_like_transformers(triton_device, "triton", dtype, *sizes)


def test_only_inference_fuses_rope_and_keeps_every_bit(make_model, tokens, monkeypatch, triton_device):
    model = sparsify(make_model("llama", triton_device).half(), backend="triton")
    ids, calls = tokens(2, 4, triton_device), []
    monkeypatch.setattr(rope, "rotate_heads", lambda *args: calls.append(args) or rotate_heads(*args))
    model(ids)
    with torch.no_grad():
        found = model(ids).logits
        assert len(calls) == model.config.num_hidden_layers
        make_model("llama", triton_device).half()(ids)
        monkeypatch.setattr(rope, "DTYPES", ())
        assert torch.equal(found, model(ids).logits)
    assert len(calls) == model.config.num_hidden_layers
    assert modeling_llama.apply_rotary_pos_emb is apply_rotary_pos_emb
