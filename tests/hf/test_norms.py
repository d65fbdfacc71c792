"""The decoder's RMS norms, which a GPU runs as one kernel each."""

import copy

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from sparse_attn import sparsify, unsparsify
from sparse_attn.hf.norms import is_llamas_norm


@pytest.fixture
def fused(monkeypatch):
    """Gets the width of each call of PyTorch's kernel."""
    widths, rms_norm = [], torch.rms_norm
    monkeypatch.setattr(torch, "rms_norm", lambda x, *args: widths.append(x.shape[-1]) or rms_norm(x, *args))
    return widths


def test_only_a_norm_with_llamas_code_is_taken_for_it():
    wrapped = Qwen3RMSNorm(8)
    wrapped.forward = lambda x: 2 * x
    assert is_llamas_norm(Qwen3RMSNorm(8))
    assert not any(map(is_llamas_norm, [wrapped, Gemma3RMSNorm(8), Olmo2RMSNorm(8), torch.nn.Identity()]))


def test_a_copy_of_a_norm_takes_no_other_weight_along(make_model):
    model, copied = sparsify(make_model("llama")), {}
    norm = copy.deepcopy(model.model.norm, copied)
    assert [id(one) for one in copied.values() if isinstance(one, torch.nn.Parameter)] == [id(norm.weight)]
    norm.weight.zero_()
    assert not norm(torch.ones(1, 64)).any()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "calls"), [("llama", 5), ("qwen3", 9), ("deepseek_v32", 7)])
def test_inference_fuses_norms_and_keeps_the_logits(make_model, tokens, assert_same, fused, family, calls):
    model, ids = make_model(family, "cuda"), tokens(2, 4, "cuda")
    expected = model(ids).logits
    with torch.no_grad():
        assert_same(sparsify(model)(ids).logits, expected)
    assert len(fused) == calls


@pytest.mark.gpu
def test_training_and_stock_attention_keep_the_stock_norms(make_model, tokens, fused):
    model, ids = sparsify(make_model("llama", "cuda")), tokens(2, 4, "cuda")
    model(ids)
    with torch.no_grad():
        model.set_attn_implementation("sdpa")
        model(ids)
        unsparsify(model)(ids)
    assert not fused
    assert "forward" not in vars(model.model.norm)
