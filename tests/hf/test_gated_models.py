"""``sparsify`` with a gate, in every architecture."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DynamicCache

from sparse_attn import sparsify
from sparse_attn.gates import BlockRange, MeanGate, MLPGate, Phases, Sampling, Threshold
from sparse_attn.hf import CACHE_KEYWORD, describe, gate_inputs, gate_sources, load_model
from sparse_attn.hf.cache import cache_bytes
from sparse_attn.selectors import GateSelector

KEPT = 208  # one block more than the forced ones at most take
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
one_of_each_family = pytest.mark.parametrize("name", ["llama", "deepseek_v3", "deepseek_v32"])


@pytest.fixture
def make_gated(make_model):
    """On CUDA only the first layer has a gate: rounding in its attention would flip near-ties in the next."""

    def make(name="llama", device="cpu", kind=MLPGate):
        model = make_model(name, device)
        spec = describe(model)
        torch.manual_seed(0)
        dense_layers = spec.layers[1:] if model.device.type == "cuda" else ()
        return sparsify(model, gate=kind(spec, block_size=16, budget=KEPT, dense_layers=dense_layers))

    return make


@pytest.fixture
def states():
    """Embeddings that never repeat, as ids from a small vocabulary would: equal keys tie in an indexer."""

    def draw(batch, seq, device="cpu"):
        return torch.randn(batch, seq, 64, generator=torch.Generator().manual_seed(1)).to(device)

    return draw


@pytest.fixture
def assert_agree(assert_same):
    """For runs of other shapes, where on CUDA both sides have their own rounding in every layer."""

    def check(actual, expected):
        if not actual.is_cuda:
            return assert_same(actual, expected)
        torch.testing.assert_close(actual, expected, atol=0.08, rtol=0)

    return check


def logits_of(model, states, cache=None, **arguments):
    return model(inputs_embeds=states, **{CACHE_KEYWORD: cache}, **arguments).logits


def gatings(model):
    selectors = (layer.selector for layer in model.model.sparsified.layers.values())
    selectors = (getattr(one, "source", one) for one in selectors if type(one).__name__ != "SharedIndices")
    gates = (getattr(one, "gate", one) for one in selectors)
    return [gate for gate in gates if isinstance(gate, GateSelector)]


def test_a_budget_that_covers_the_context_gives_the_stock_logits(
    make_model, tokens, assert_same, architecture, device
):
    stock, ids = make_model(architecture, device, index_topk=70), tokens(2, 70, device)
    model = sparsify(copy.deepcopy(stock), gate=MLPGate(describe(stock), budget=16), budget=70)
    expected, cache = stock(ids).logits, DynamicCache()
    assert_same(model(ids).logits, expected)
    steps = [model(part, **{CACHE_KEYWORD: cache}).logits for part in ids.split([60, 9, 1], 1)]
    assert_same(torch.cat(steps, 1), expected)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("deepseek_v2", {"q_lora_rank": 32}),
        ("deepseek_v3", {"q_lora_rank": None}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}),
        ("llama", {"num_key_value_heads": 4, "head_dim": None}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}}),
    ],
)
def test_config_options_match_stock(make_model, tokens, assert_same, name, fields):
    model, ids = make_model(name, **fields), tokens(2, 40)
    expected = model(ids).logits
    assert_same(sparsify(model, gate="mean")(ids).logits, expected)


def test_a_small_budget_is_sparse_and_decodes_as_it_prefills(
    make_gated, states, assert_agree, architecture, device
):
    model, x, cache = make_gated(architecture, device), states(1, 330, device), DynamicCache()
    whole = logits_of(model, x)
    assert_agree(
        torch.cat([logits_of(model, part, cache) for part in x.split([315, *[1] * 15], 1)], 1), whole
    )
    wide = "candidates" if describe(model).target == "indexer" else "budget"
    ungated = logits_of(sparsify(model, gate="mean", **{wide: 330}), x)
    assert_agree(whole[:, :KEPT], ungated[:, :KEPT])
    assert (whole - ungated).abs().max() > 0.1


@one_of_each_family
def test_left_padding_and_packing_match_solo_runs(make_gated, states, assert_agree, name, device):
    model, x = make_gated(name, device), states(2, 300, device)
    solo = [logits_of(model, x[:1]), logits_of(model, x[1:, 37:])]
    mask = (torch.arange(300) >= torch.tensor([[0], [37]])).to(device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    padded = logits_of(model, x, attention_mask=mask, position_ids=positions)
    assert_agree(padded[mask], torch.cat(solo, 1)[0])
    assert_agree(logits_of(model, x[mask][None], position_ids=positions[mask][None]), torch.cat(solo, 1))


@one_of_each_family
@pytest.mark.parametrize("kind", [MLPGate, MeanGate])
def test_a_cropped_and_reordered_cache_goes_on_rightly(make_gated, states, assert_agree, name, kind, device):
    model, x, cache = make_gated(name, device, kind), states(2, 380, device), DynamicCache()
    logits_of(model, torch.cat([x[:, :100], -x[:, 100:250]], 1), cache)
    cache.crop(-150)
    cache.reorder_cache(torch.tensor([1, 0], device=device))
    assert_agree(logits_of(model, x.flip(0)[:, 100:], cache), logits_of(model, x).flip(0)[:, 100:])


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_beams_score_as_without_a_cache(make_gated, tokens, assert_same, name, device):
    model, ids = make_gated(name, device), tokens(1, 270, device)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5, "length_penalty": 0.0}
    out = model.generate(ids, **options, return_dict_in_generate=True, output_scores=True)
    steps = model(out.sequences, use_cache=False).logits[:, 269:-1].log_softmax(2)
    assert_same(out.sequences_scores, steps.gather(2, out.sequences[:, 270:, None]).sum((1, 2)))


def test_plas_as_fastdeploy_runs_it(make_model, tokens, assert_same, tmp_path, device):
    model, ids = make_model("llama", device), tokens(1, 300, device)
    means = {"ernie.layers.0.self_attn.attn_gate.weight": torch.full((2, 16, 64), 1 / 16)}
    save_file(means, tmp_path / "plas_attention_mlp_weight.safetensors")
    plas = Phases(prefill=BlockRange(2, 3, tile_union=True), decode=BlockRange(4, 5, head_union=True))
    dense = model(ids).logits
    logits = sparsify(model, gate=tmp_path, budget=plas)(ids).logits
    assert_same(logits[:, :32], dense[:, :32])
    assert_same(
        sparsify(model, gate=MeanGate(describe(model), block_size=16), budget=plas)(ids).logits, logits
    )
    assert model.generate(ids, max_new_tokens=3).shape == (1, 303)


@pytest.mark.parametrize("name", ["qwen2", "deepseek_v3", "glm_moe_dsa"])
def test_the_gate_is_no_part_of_the_checkpoint(make_model, make_gated, tokens, tmp_path, name):
    stock, model, ids = make_model(name), make_gated(name), tokens(1, 12)
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert dict(model.named_parameters()).keys() == dict(stock.named_parameters()).keys()
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    torch.testing.assert_close(loaded(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gate_follows_the_model(make_model, tokens, device, dtype):
    model, ids = make_model("llama"), tokens(1, 300)
    gate = MLPGate(describe(model), block_size=16, budget=KEPT)
    expected = sparsify(model, gate=gate)(ids).logits
    logits = model.to(device, dtype)(ids.to(device)).logits
    assert logits.dtype == dtype and (logits.cpu() - expected).norm() / expected.norm() < 0.1
    assert all(weight.dtype == torch.float32 and weight.is_cpu for weight in gate.parameters())


def test_a_layer_offloaded_to_disk_keeps_its_gate(make_model, tokens, assert_same, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = make_model("llama"), tokens(1, 300)
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb"], "cpu"
    )
    offloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places | {"model.layers.0": "disk"}, offload_folder=tmp_path / "offloaded"
    )
    gate = MLPGate(describe(model), block_size=16, budget=KEPT)
    assert_same(sparsify(offloaded, gate=gate)(ids).logits, sparsify(model, gate=gate)(ids).logits)


def test_gradients_match_stock_on_the_cpu(make_model, tokens):
    stock, ids = make_model("qwen3").requires_grad_().train(), tokens(2, 12)
    mask = torch.arange(12) < torch.tensor([[12], [9]])
    gradients = []
    for each in (sparsify(copy.deepcopy(stock), gate="mean"), stock):
        each(ids, attention_mask=mask).logits[mask].square().mean().backward()
        gradients.append({name: weight.grad for name, weight in each.named_parameters()})
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_every_way_to_name_a_gate(make_model, tokens, tmp_path, monkeypatch):
    model, ids = make_model("llama"), tokens(1, 300)
    gate = MLPGate(describe(model), block_size=16, budget=KEPT).bfloat16()
    file, expected = gate.save(tmp_path), sparsify(model, gate=gate)(ids).logits
    monkeypatch.setattr(gate_sources, "cached_file", lambda *name: {("someone/gate", file.name): file}[name])
    for source in (file, tmp_path, str(tmp_path), "someone/gate"):
        assert torch.equal(sparsify(model, gate=source)(ids).logits, expected)
    assert len(gatings(model)) == 1  # the last layer is dense, and earlier gates are gone


def test_an_indexers_candidates_default_to_the_gates_budget(make_model):
    model = make_model("glm_moe_dsa")
    gate = MeanGate(describe(model), budget=128)
    for options, candidates in [
        ({}, 128),
        ({"budget": 200}, 200),
        ({"candidates": 64}, 64),
        ({"gate": "mean"}, 16),
    ]:
        assert [part.selection for part in gatings(sparsify(model, **{"gate": gate} | options))] == [
            candidates
        ] * 2
    assert not gatings(sparsify(model))


def test_a_model_is_described_by_its_modules(make_model):
    folder = Path(__file__).parents[2] / "examples" / "tiny-dsa"
    models = [load_model(folder, device="cpu", dense=dense) for dense in (False, True)]
    models[1].config.model_type = "deepseek_v32"
    assert [str(describe(model)) for model in (*models, make_model("glm_moe_dsa"), make_model("qwen3"))] == [
        "indexer in 4 layers of 16/1 heads x 128",
        "mla in 4 layers of 8/1 heads x 576",
        "indexer in 2 layers of 16/1 heads x 128",
        "gqa in 2 layers of 4/2 heads x 64",
    ]


@pytest.mark.parametrize("name", ["llama", "qwen3", "deepseek_v2", "deepseek_v3"])
def test_gate_inputs_give_the_stock_attention_weights(make_model, tokens, name):
    model, calls, rows = make_model(name), [], torch.tensor([3, 19])
    model.set_attn_implementation("eager")
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True
    )
    expected = model(tokens(1, 20), output_attentions=True).attentions[1][0, :, rows]
    spec, (q, keys, _) = describe(model), gate_inputs(model, 1, calls[0], rows)
    logits = (
        torch.einsum("thd,shd->hts", q, keys.repeat_interleave(spec.heads // spec.groups, 1)) * spec.scale
    )
    weights = logits.masked_fill(torch.arange(20) > rows[:, None], -torch.inf).softmax(2)
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=1e-3)


def test_gate_inputs_give_the_stock_indexers_picks(make_model, states, family):
    model, calls, picks = make_model(family), [], []
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    attention.indexer.register_forward_hook(lambda _, args, result: picks.append(result[0, -1]))
    logits_of(model, states(1, 60))
    q, keys, weights = gate_inputs(model, 1, calls[0], slice(-1, None))
    scores = weights[0] @ (q[0] @ keys[:, 0].T).relu()
    assert set(scores.topk(4).indices.tolist()) == set(picks[0].tolist())


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("rule", [Threshold, Sampling])
def test_a_model_with_neither_indexer_nor_gate_scores_its_keys(make_model, states, assert_agree, name, rule):
    model, x, cache = make_model(name), states(1, 600), DynamicCache()
    dense = logits_of(model, x)
    tight, loose = (logits_of(sparsify(model, budget=rule(share)), x) for share in (0.0, 0.9))
    assert_agree(tight, dense)
    assert (loose - dense).abs().max() > 0.01
    assert_agree(
        torch.cat([logits_of(model, part, cache) for part in x.split([590, *[1] * 10], 1)], 1), loose
    )


@pytest.mark.parametrize(
    ("name", "fields", "options", "message"),
    [
        ("mistral", {"sliding_window": 64}, {"gate": "a/folder/"}, "sliding_window in every layer"),
        ("llama", {}, {"offload": True}, "offload is for MLA"),
        ("llama", {}, {"candidates": 64}, "candidates are for an indexer"),
        ("llama", {}, {"budget": -1}, "budget must be a positive integer"),
        ("llama", {}, {"gate": 3}, "gate must be a path"),
        ("llama", {}, {"gate": "maen"}, "no file at maen"),
        ("deepseek_v3", {}, {"budget": BlockRange(2, 3)}, "needs a GQA model"),
        ("deepseek_v32", {}, {"budget": BlockRange(2, 3)}, "an indexer's budget must be a positive integer"),
        ("deepseek_v32", {}, {"candidates": Sampling(0.1)}, "for a model without an indexer"),
        ("deepseek_v32", {}, {"candidates": 3}, r"at least the budget \(4\)"),
        ("deepseek_v32", {}, {"candidates": 0}, "candidates must be a positive integer"),
        ("deepseek_v32", {}, {"candidates": 64, "gate": None}, "candidates needs a gate"),
    ],
)
def test_what_is_not_served_is_refused_and_changes_nothing(make_model, name, fields, options, message):
    model = make_model(name, **fields)
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        sparsify(model, **{"gate": "mean"} | options)
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("name", "fields"),
    [("llama", {"num_hidden_layers": 3}), ("llama", {"head_dim": 32}), ("deepseek_v3", {})],
)
def test_another_models_gate_is_refused(make_model, name, fields):
    with pytest.raises(ValueError, match="gqa in 2 layers of 4/2 heads x 64, got one made for another model"):
        sparsify(make_model("llama"), gate=MeanGate(describe(make_model(name, **fields))))


def test_a_cache_that_lacks_the_gates_codes_is_refused(make_model, tokens):
    model, ids, cache = make_model(), tokens(1, 12), DynamicCache()
    sparsify(model)(ids, **{CACHE_KEYWORD: cache})
    with pytest.raises(ValueError, match=r"must hold codes.*start a new cache"):
        sparsify(model, gate=MLPGate(describe(model)))(ids, **{CACHE_KEYWORD: cache})
    assert cache.get_seq_length() == 12


@pytest.mark.parametrize("name", ["llama", "deepseek_v32"])
def test_assisted_generation_through_a_gate_is_greedy(make_gated, make_model, tokens, name):
    model, ids = make_gated(name), tokens(1, 316)
    assistant = sparsify(make_model(name), gate="mean", budget=64, kv_cache="fp8")
    plain = model.generate(ids, max_new_tokens=10)
    assert not torch.equal(assistant.generate(ids, max_new_tokens=10), plain)
    assert torch.equal(model.generate(ids, max_new_tokens=10, assistant_model=assistant), plain)


def test_a_gqa_model_takes_an_fp8_cache(make_model, tokens, device):
    model, ids = make_model("llama", device), tokens(1, 64, device)
    exact, packed = (sparsify(model, gate="mean", kv_cache=kind)(ids) for kind in ("auto", "fp8"))
    assert 0 < (packed.logits - exact.logits).norm() < 0.1 * exact.logits.norm()
    assert cache_bytes(packed[CACHE_KEYWORD]) < 0.6 * cache_bytes(exact[CACHE_KEYWORD])
    with pytest.raises(ValueError, match="kv_cache='auto'"):
        model(ids, **{CACHE_KEYWORD: exact[CACHE_KEYWORD]})


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_offloaded_latents_give_the_same_text(make_model, tokens, device, options):
    model, ids = make_model("deepseek_v32", device), tokens(2, 70, device)
    expected = sparsify(model).generate(ids, max_new_tokens=6, **options)
    found = sparsify(model, offload=True).generate(
        ids, max_new_tokens=6, return_dict_in_generate=True, **options
    )
    assert torch.equal(found.sequences, expected)
    assert all(layer.buffers.offload for layer in found[CACHE_KEYWORD].layers)
