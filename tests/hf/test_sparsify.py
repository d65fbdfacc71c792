"""A sparsified model against the stock one."""

import copy
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from bench.stock_layer import StockAttention
from sparse_attn import SparseMLA, SparseMLAConfig, ops, sparsify
from sparse_attn.hf import forward
from sparse_attn.modules import layer as core

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 320}


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def test_sparse_logits_and_picks_match_stock(make_model, tokens, assert_same, attended, family, device):
    """Stock scores without FP8, so a few picks differ. Count those, then make stock attend to ours."""
    stock, ids = make_model(family, device, index_topk=8), tokens(1, 64, device)
    logits = sparsify(copy.deepcopy(stock))(ids).logits
    agreement = []

    def substitute(indexer, inputs, theirs):
        ours = attended[indexer.layer_idx]
        agreement.append((ours[16:, :, None] == theirs[0, 16:, None]).any(2).float().mean().item())
        return torch.where(ours < 0, ours[:, :1], ours)[None]

    for layer in stock.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.register_forward_hook(substitute)
    assert_same(logits, stock(ids).logits)
    assert len(agreement) == 2 and min(agreement) > 0.9  # the other RoPE pairing gives under 0.65


def test_a_budget_that_covers_the_context_is_dense_and_scores_nothing(
    make_model, tokens, assert_same, monkeypatch, family, device
):
    ids = tokens(2, 70, device)
    monkeypatch.delattr(ops, "select_tokens")
    logits = sparsify(make_model(family, device), budget=10**9)(ids).logits
    assert_same(logits, make_model(family, device, index_topk=70)(ids).logits)


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "beta_fast": 8, "beta_slow": 2}},
        {"rope_parameters": YARN | {"attention_factor": 0.8, "truncate": False}},
        {"kv_lora_rank": 48, "qk_rope_head_dim": 8, "index_head_dim": 16},
    ],
)
def test_config_options_match_stock(make_model, tokens, assert_same, fields):
    model, ids = make_model(index_topk=30, **fields), tokens(1, 30)
    expected = model(ids).logits
    assert_same(sparsify(model)(ids).logits, expected)


@pytest.mark.parametrize(
    ("dtype", "kv_cache"),
    [(torch.bfloat16, "auto"), (torch.float16, "auto"), (torch.float32, "fp8"), (torch.bfloat16, "fp8")],
)
def test_dtypes_and_the_fp8_cache(make_model, tokens, tmp_path, device, dtype, kv_cache):
    stock, ids = make_model(index_topk=30, mlp_layer_types=["dense"] * 2), tokens(1, 30)
    stock.save_pretrained(tmp_path)
    # Loading, unlike .to(), keeps some float32 weights in a float16 model.
    model = sparsify(
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(device), kv_cache=kv_cache
    )
    logits = model(ids.to(device)).logits
    assert logits.dtype == dtype
    assert relative_error(logits.cpu(), stock(ids).logits) < (0.05 if kv_cache == "fp8" else 0.025)
    assert sparsify(model, budget=4, kv_cache=kv_cache)(ids.to(device)).logits.isfinite().all()


def test_the_fp8_cache_applies_with_and_without_use_cache(make_model, tokens):
    model, ids = make_model(), tokens(1, 12)
    plain = sparsify(model)(ids).logits
    packed = sparsify(model, kv_cache="fp8")(ids).logits
    assert torch.equal(model(ids, use_cache=False).logits, packed) and not torch.equal(packed, plain)


def test_shared_layers_follow_across_chunks(make_model, tokens, assert_same, monkeypatch, device):
    model, ids = sparsify(make_model("glm_moe_dsa", device), budget=12), tokens(2, 30, device)
    whole = model(ids).logits
    monkeypatch.setattr(core, "CHUNK_TOKENS", 16)
    assert_same(model(ids).logits, whole)


def test_weights_are_shared_and_keep_their_names(make_model, family):
    model = make_model(family)
    before = model.state_dict(keep_vars=True)
    assert sparsify(model) is model and isinstance(model.model.layers[0].self_attn, SparseMLA)
    assert model.state_dict().keys() == before.keys()
    assert all(weight is before[name] for name, weight in model.named_parameters())


def test_a_saved_model_loads_in_stock(make_model, tokens, tmp_path, family):
    model, ids = make_model(family), tokens(1, 12)
    expected = model(ids).logits
    sparsify(model, budget=7, kv_cache="fp8").save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    torch.testing.assert_close(loaded(ids).logits, expected)


def test_a_second_call_replaces_the_first(make_model, tokens, family):
    twice, ids = sparsify(sparsify(make_model(family), budget=9, kv_cache="fp8")), tokens(1, 12)
    assert torch.equal(twice(ids).logits, sparsify(make_model(family))(ids).logits)


def test_a_copy_is_independent(make_model, tokens):
    model, ids = sparsify(make_model()), tokens(1, 12)
    expected, twin = model(ids).logits, copy.deepcopy(model)
    model.model.layers[0].self_attn.kv_b_proj.weight.zero_()
    assert torch.equal(twin(ids).logits, expected) and not torch.equal(model(ids).logits, expected)


def test_other_ways_to_call_the_model(make_model, tokens):
    model, ids = sparsify(make_model()), tokens(2, 12)
    mask = (torch.arange(12) >= 3).expand(2, 12)
    expected = model(input_ids=ids, attention_mask=mask, output_hidden_states=True)
    assert len(expected.hidden_states) == 3
    for logits in (
        model(ids, mask, return_dict=False)[0],
        model.forward(ids, mask).logits,
        model(inputs_embeds=model.model.embed_tokens(ids), attention_mask=mask).logits,
        model.lm_head(model.model(ids, mask).last_hidden_state),
    ):
        assert torch.equal(logits, expected.logits)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_match_stock_on_the_cpu(make_model, tokens, family, checkpointing):
    stock, ids = make_model(family, index_topk=12).requires_grad_().train(), tokens(2, 12)
    model = sparsify(copy.deepcopy(stock))
    if checkpointing:
        model.gradient_checkpointing_enable()
    gradients = []
    for each in (model, stock):
        each(ids, labels=ids).loss.backward()
        gradients.append({name: w.grad for name, w in each.named_parameters() if "indexer" not in name})
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_masks_are_read_and_planned_once_a_pass(make_model, tokens, monkeypatch):
    for name in ("read_marks", "Step"):
        monkeypatch.setattr(forward, name, Mock(wraps=getattr(forward, name)))
    sparsify(make_model("glm_moe_dsa"))(tokens(1, 12), attention_mask=torch.ones(1, 12))
    assert forward.read_marks.call_count == forward.Step.call_count == 1


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_no_tensor_of_length_squared_is_built(make_model, tokens, family):
    narrow = {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "index_head_dim": 4, "index_n_heads": 8}
    model, ids = sparsify(make_model(family, **narrow)), tokens(1, 3072)
    with LargestTensor() as largest:
        model(ids, attention_mask=(torch.arange(3072) >= 5)[None])
    assert 3072 * 64 <= largest.elements < 3072**2 / 2


@pytest.mark.parametrize("padding", [0, 5])
def test_no_tensor_of_length_squared_is_built_for_gqa(make_model, tokens, padding):
    model, ids = sparsify(make_model("llama", head_dim=8), gate="mean", budget=256), tokens(1, 4096)
    with LargestTensor() as largest:
        model(ids, attention_mask=(torch.arange(4096) >= padding)[None])
    assert 4096 * 64 <= largest.elements < 4096**2 / 2


def test_a_large_budget_shortens_the_chunks(make_model, tokens, attended, monkeypatch):
    monkeypatch.setattr(core, "CHUNK_INDICES", 500)
    sparsify(make_model(), budget=10**6)(tokens(1, 50))
    assert max(indices.numel() for indices in attended) == 500


def test_the_stock_layer_on_its_own_equals_ours(device):
    config = SparseMLAConfig(hidden_size=64, num_attention_heads=8, q_lora_rank=32, index_n_heads=16)
    torch.manual_seed(0)
    stock, layer, x = StockAttention(config), SparseMLA(config), torch.randn(2, 40, 64).to(device)
    layer.load_state_dict(stock.attention.state_dict())
    assert relative_error(layer.to(device)(x), stock.to(device)(x)) < (0.01 if x.is_cuda else 1e-5)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"budget": 0}, "budget must be a positive integer, got 0"),
        ({}, {"budget": 0.5}, "budget must be a positive integer"),
        ({}, {"kv_cache": "int4"}, "kv_cache must be"),
        ({}, {"backend": "fast"}, "backend must be one of"),
        ({"kv_lora_rank": 64}, {"kv_cache": "fp8"}, "kv_lora_rank 512"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}, {}, "rope_type"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(make_model, fields, options, message):
    model = make_model(**fields)
    with pytest.raises(ValueError, match=message):
        sparsify(model, **options)
    assert not any(isinstance(module, SparseMLA) for module in model.modules())


def test_what_is_not_served_is_refused_by_name(make_model, tokens):
    model, ids = sparsify(make_model(attention_dropout=0.1)), tokens(1, 5)
    for call, message in [
        (lambda: sparsify(torch.nn.Linear(2, 2)), "a transformers model, got Linear"),
        (lambda: model(ids, output_attentions=True), "output_attentions"),
        (lambda: model(ids, is_causal=False), "is_causal"),
        (lambda: model(ids[0]), r"must be \[batch, seq\]"),
        (lambda: model.model.layers[0].self_attn(torch.zeros(1, 5, 64)), "only inside a model"),
        (lambda: sparsify(model, backend="hopper")(ids), "needs CUDA"),
        (lambda: model.train()(ids), "attention_dropout"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
