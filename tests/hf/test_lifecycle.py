"""Into sparse attention and out again, and what is done to a model or its cache in between."""

import copy
import json
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.youtu.modeling_youtu import YoutuAttention

from sparse_attn import SparseMLA, sparsify, unsparsify
from sparse_attn.gates import MLPGate
from sparse_attn.hf import CACHE_KEYWORD, Family, describe, families, load_model, register_family
from tests.hf.test_families import MLA, make

each_kind = pytest.mark.parametrize("name", ["llama", "deepseek_v3", "glm_moe_dsa"])


def gate_for(model, seed=0):
    torch.manual_seed(seed)
    return MLPGate(describe(model), block_size=16, budget=208, dense_layers=())


@each_kind
def test_unsparsify_gives_back_the_stock_model(make_model, tokens, name):
    model, ids = make_model(name), tokens(1, 300)
    modules, attributes, expected = list(model.modules()), set(vars(model)), model(ids).logits
    assert not torch.equal(sparsify(sparsify(model, gate="mean"), gate=gate_for(model))(ids).logits, expected)
    assert unsparsify(model) is model and unsparsify(model) is model
    assert list(model.modules()) == modules and set(vars(model)) - attributes <= {"_loss_function"}
    assert torch.equal(model(ids).logits, expected) and model.config._attn_implementation == "sdpa"


def test_unsparsify_drops_added_indexers_and_keeps_adapters(make_model, tokens, assert_same):
    peft = pytest.importorskip("peft")
    model, ids = make_model("deepseek_v3"), tokens(1, 12)
    names = model.state_dict().keys()
    assert unsparsify(sparsify(model, indexer="new")).state_dict().keys() == names
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(sparsify(model, gate="mean"), config)
    expected = adapted(ids).logits
    assert_same(unsparsify(adapted)(ids).logits, expected)


@each_kind
def test_the_attention_that_the_config_names_is_the_one_that_runs(make_model, tokens, name):
    model, ids = make_model(name), tokens(1, 300)
    dense, sparse = model(ids).logits, sparsify(model, gate=gate_for(model))(ids).logits
    assert model.config._attn_implementation == "sparse_attn"
    model.set_attn_implementation("sdpa")
    assert torch.equal(model(ids).logits, dense) and model.generate(ids, max_new_tokens=2).shape == (1, 302)
    model.set_attn_implementation("sparse_attn")
    assert torch.equal(model(ids).logits, sparse)
    unsparsify(model).set_attn_implementation("sparse_attn")
    with pytest.raises(ValueError, match=r"Call sparsify\(model\)"):
        model(ids)


@each_kind
def test_a_model_made_from_the_same_config_stays_stock(make_model, tokens, name):
    model, ids = make_model(name), tokens(1, 12)
    other = type(model)(model.config).eval()
    expected = other(ids).logits
    sparsify(model, gate="mean")
    assert torch.equal(other(ids).logits, expected)


@each_kind
def test_a_gate_survives_to_empty_and_pickling(make_model, tokens, name):
    model, ids = make_model(name), tokens(1, 300)
    gate, state = gate_for(model), model.state_dict()
    with torch.device("meta"):
        late = sparsify(type(model)(copy.deepcopy(model.config)), gate=gate).eval()
    late.to_empty(device="cpu").load_state_dict(state)
    late.model.rotary_emb = model.model.rotary_emb  # whose buffers are in no state dict
    expected = sparsify(model, gate=gate)(ids).logits
    assert torch.equal(late(ids).logits, expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, expected)
    with torch.device("meta"), pytest.raises(ValueError, match="got one on the meta device"):
        sparsify(model, gate=gate_for(model))


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("llama", {"gate": 0}, {"gate": 1}),
        ("deepseek_v32", {"gate": 0}, {"gate": 1}),
        ("deepseek_v32", {"gate": 0}, {}),
        ("deepseek_v32", {}, {"reuse": 2}),
        ("deepseek_v32", {"reuse": 2}, {}),
    ],
)
def test_a_cache_does_not_outlive_its_gate_or_reuse(make_model, tokens, name, before, after):
    model, ids, cache = make_model(name), tokens(1, 12), {CACHE_KEYWORD: DynamicCache()}
    before, after = (
        one | {"gate": gate_for(model, one["gate"])} if "gate" in one else one for one in (before, after)
    )
    sparsify(model, **before)(ids, **cache)
    with pytest.raises(ValueError, match="start a new cache"):
        sparsify(model, **after)(ids, **cache)
    sparsify(model, **before, budget=8)(ids, **cache)  # another budget needs no other cache
    assert cache[CACHE_KEYWORD].get_seq_length() == 24
    cache[CACHE_KEYWORD].reset()
    assert torch.equal(sparsify(model, **after)(ids, **cache).logits, model(ids).logits)


def test_a_cache_does_not_outlive_added_indexers(make_model, tokens, tmp_path):
    from sparse_attn.hf import save_indexers

    model, ids = sparsify(make_model("deepseek_v3"), indexer="new"), tokens(1, 12)
    file = save_indexers(sparsify(make_model("deepseek_v3"), indexer="new"), tmp_path)
    cache = model(ids)[CACHE_KEYWORD]
    with pytest.raises(ValueError, match="start a new cache"):
        sparsify(model, indexer=file)(ids, **{CACHE_KEYWORD: cache})


def test_prefix_tuning_has_the_stock_loss_gradients_and_text(make_model, tokens, assert_same, device):
    peft = pytest.importorskip("peft")
    ids, results = tokens(2, 12, device), []
    mask = (torch.arange(12, device=device) >= torch.tensor([[0], [3]], device=device)).long()
    for prepare in (lambda model: model, lambda model: sparsify(model, gate="mean")):
        torch.manual_seed(0)
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
        model = peft.get_peft_model(prepare(make_model("qwen3", device)), config).to(device)
        loss = model(
            ids, attention_mask=mask, labels=ids.where(mask.roll(1, 1).bool() & mask.bool(), -100)
        ).loss
        (gradient,) = torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        logits = model.generate(input_ids=ids, attention_mask=mask, **options).logits
        results.append((loss, gradient / gradient.abs().max(), torch.stack(logits)))
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("name", ["llama", "deepseek_v32", "gemma3_text"])
def test_a_second_turn_hides_the_filler_of_a_row_that_ended_early(tokens, assert_same, device, name):
    model, ids, cache = sparsify(make(name, device), gate="mean"), tokens(2, 50, device), DynamicCache()
    model(ids[:, :40], **{CACHE_KEYWORD: cache})
    mask = torch.ones_like(ids)
    mask[0, 33:42] = 0  # seven tokens of filler, and padding before the next turn
    positions = (mask.cumsum(1) - 1)[:, 40:]
    found = model(ids[:, 40:], attention_mask=mask, position_ids=positions, **{CACHE_KEYWORD: cache}).logits
    for row in range(2):
        assert_same(found[row, -8:], model(ids[row, mask[row].bool()][None]).logits[0, -8:])


def test_a_family_of_ones_own(tokens, assert_same, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", list(families.FAMILIES))
    model, ids = make("youtu", **MLA), tokens(1, 12)
    expected = model(ids).logits
    with pytest.raises(ValueError, match=r"does not serve youtu .* no Family describes"):
        sparsify(model, gate="mean")
    register_family(Family(model_types=("youtu",), attention=YoutuAttention))
    assert_same(sparsify(model, gate="mean")(ids).logits, expected)
    assert isinstance(model.model.layers[0].self_attn, SparseMLA)


def test_kimi_k2_loads_as_the_deepseek_model_that_it_is(make_model, tokens, assert_same, tmp_path):
    model, ids = make_model("deepseek_v3"), tokens(1, 12)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    remote = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config | remote))
    assert_same(sparsify(load_model(tmp_path, device="cpu"), gate="mean")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("mamba", {}, "mamba .* has no causal attention"),
        ("llama4_text", {"num_local_experts": 2}, "layers of type chunked_attention"),
        ("falcon_h1", {"mamba_d_ssm": 32, "mamba_n_heads": 2}, "falcon_h1"),
        ("moshi", {"sliding_window": 8}, "attention mask of its own"),
        ("recurrent_gemma", {"num_hidden_layers": 3}, "state outside its cache"),
        ("diffllama", {}, "must attend once"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tokens, name, fields, message):
    with pytest.raises(ValueError, match=message) as refusal:
        sparsify(make(name, **fields), gate="mean")(tokens(1, 12))
    assert AutoModelForCausalLM.__name__ not in str(refusal.value)


def test_an_image_that_attends_both_ways_is_refused(tokens, assert_same):
    model, ids = make("gemma3"), tokens(1, 12)
    expected, kinds = model(ids).logits, torch.zeros_like(ids)
    assert_same(sparsify(model, gate="mean")(ids, token_type_ids=kinds).logits, expected)
    kinds[0, 2:6] = 1
    with pytest.raises(ValueError, match="attend to later ones"):
        model(ids, token_type_ids=kinds)


def test_an_image_in_a_causal_model_gives_the_stock_text(tokens):
    model, ids = make("llava"), tokens(1, 12)
    ids[0, 2:6] = 0
    inputs = {
        "pixel_values": torch.randn(1, 3, 8, 8),
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": 5,
    }
    expected = model.generate(ids, **inputs)
    assert torch.equal(sparsify(model, gate="mean").generate(ids, **inputs), expected)


def test_generate_batch_is_told_what_serves(make_model):
    with pytest.raises(ValueError, match="ModelRunner"):
        sparsify(make_model("llama"), gate="mean").generate_batch([[1, 2, 3]])
