"""A gate or indexers load into their model and its relatives, in any form, and into no other."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM

from sparse_attn import sparsify
from sparse_attn.gates import MLPGate, load_gate
from sparse_attn.hf import describe, identity, provenance_of, save_indexers
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.identity import check_related, weights_digest

OTHER = "of another model"


def noisy(model, kept, names=""):
    """Return a copy whose weights correlate by ``kept`` with the model's."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(7)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and names in name:
            noise = torch.randn(weight.shape, generator=generator) * weight.std()
            weight.data = kept * weight.data + (1 - kept**2) ** 0.5 * noise
    return model


def gate_for(model):
    gate = MLPGate(describe(model))
    gate.provenance = provenance_of(model)
    return gate


def linears(model):
    return [module for module in find_decoder(model).modules() if isinstance(module, torch.nn.Linear)]


def adapted(model, _):
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


def offloaded(model, folder):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(
        folder, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=folder / "offloaded"
    )


def checkpointed(model, _):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer)
    return model


def quantized(model, _):
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    return model


def in_fp8(model, _):
    for linear in linears(model):
        linear.weight.data = linear.weight.data.to(torch.float8_e4m3fn)
    return model


def packed(model, _):
    """As 4-bit quantisers leave it: only the embeddings can be read."""
    for linear in linears(model):
        linear.weight.data = torch.randint(256, (linear.weight.numel() // 2, 1), dtype=torch.uint8)
    return model


def with_more_tokens(model, _):
    model.resize_token_embeddings(200, mean_resizing=False)
    return model


def halved(model, _):
    return model.half()


def test_a_fine_tune_is_accepted_and_an_unrelated_model_is_not(make_model, architecture, tmp_path):
    model = make_model(architecture)
    gate_for(model).save(tmp_path)
    assert "block_size" in str(sparsify(noisy(model, 0.6), gate=tmp_path))
    unrelated = noisy(model, 0)
    before = str(unrelated)
    with pytest.raises(ValueError, match=OTHER):
        sparsify(unrelated, gate=tmp_path)
    assert str(unrelated) == before
    gate = load_gate(tmp_path)
    gate.provenance = None
    assert "block_size" in str(sparsify(unrelated, gate=gate))


@pytest.mark.parametrize(
    "form", [adapted, offloaded, checkpointed, quantized, in_fp8, packed, with_more_tokens, halved]
)
def test_the_form_of_a_model_hides_neither_kinship_nor_its_lack(make_model, form, tmp_path):
    model = make_model("llama")
    provenance = provenance_of(model)
    unrelated = form(noisy(model, 0), tmp_path / "unrelated")
    changed = form(copy.deepcopy(model), tmp_path / "same")
    check_related(provenance, find_decoder(changed), "a gate")
    check_related(provenance_of(changed), find_decoder(model), "a gate")
    with pytest.raises(ValueError, match=OTHER):
        check_related(provenance, find_decoder(unrelated), "a gate")


@pytest.mark.parametrize("form", [adapted, offloaded, checkpointed])
def test_a_wrapped_model_has_the_fingerprint_of_the_plain_one(make_model, form, tmp_path):
    plain = provenance_of(make_model("llama")).fingerprint
    assert provenance_of(form(make_model("llama"), tmp_path)).fingerprint == plain


def test_a_model_without_weights_is_judged_by_its_sizes(make_model):
    gate = gate_for(make_model("llama"))
    assert "block_size" in str(sparsify(make_model("llama").to("meta"), gate=gate))
    with pytest.raises(ValueError, match="hidden size is 64, not 32"):
        sparsify(make_model("llama", hidden_size=32).to("meta"), gate=gate)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_judges_its_own_shards(make_model, rank):
    """Three ranks split the rows and columns unevenly."""
    model = noisy(make_model("llama"), 0.9, "o_proj")  # which has rows of zeros
    provenance, unrelated = provenance_of(model), copy.deepcopy(model)
    for weight in unrelated.parameters():
        torch.nn.init.normal_(weight)
    torch.distributed.init_process_group("fake", rank=rank, world_size=3, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (3,))
        for number, linear in enumerate(linears(model) + linears(unrelated)):
            shard = distribute_tensor(linear.weight.data, mesh, [Shard(number % 2)], src_data_rank=None)
            linear.weight = torch.nn.Parameter(shard)
        for name, sample in provenance_of(model).fingerprint["weights"].items():
            pairs = zip(sample["signs"], provenance.fingerprint["weights"][name]["signs"], strict=True)
            assert all(ours in ("0", whole) for ours, whole in pairs) and sample["signs"].count("0") < 230
        with pytest.raises(ValueError, match=OTHER):
            check_related(provenance, find_decoder(unrelated), "a gate")
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("model_type", "fields", "matrix"),
    [
        ("phi3", {"pad_token_id": 0}, "layers.0.self_attn.qkv_proj"),
        ("qwen3_next", {"num_experts": 2, "moe_intermediate_size": 8}, "layers.3.self_attn.k_proj"),
    ],
)
def test_fused_projections_and_hybrids_have_fingerprints(monkeypatch, model_type, fields, matrix):
    monkeypatch.setattr(identity, "find_decoder", lambda model: model.model)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes, **fields))
    provenance = provenance_of(model)
    assert matrix in provenance.fingerprint["weights"]
    check_related(provenance, noisy(model, 0.9).model, "a gate")
    with pytest.raises(ValueError, match=OTHER):
        check_related(provenance, noisy(model, 0).model, "a gate")


def test_indexers_know_their_model_and_a_gate_its_indexers(make_model, tmp_path):
    dense = make_model("deepseek_v3")
    torch.manual_seed(0)
    converted = sparsify(copy.deepcopy(dense), indexer="new")
    save_indexers(converted, tmp_path)
    gate = gate_for(converted)
    with pytest.raises(ValueError, match=f"indexers {OTHER}"):
        sparsify(noisy(dense, 0), indexer=tmp_path)
    with pytest.raises(ValueError, match="indexers' weights"):
        sparsify(noisy(converted, 0, ".indexer."), gate=gate)
    with pytest.raises(ValueError, match="indexers' weights"):
        sparsify(copy.deepcopy(dense), indexer="new", gate=gate)
    for model in (noisy(dense, 0.9), noisy(converted, 0, ".indexer.")):
        assert "block_size" in str(sparsify(model, indexer=tmp_path, gate=gate))


def test_a_provenance_names_the_models_folder_and_not_its_path(make_model, tmp_path):
    model = make_model("llama")
    for source, name in [(str(tmp_path / "my-model"), "my-model"), ("owner/name", "owner/name")]:
        model.config.name_or_path = source
        assert provenance_of(model).model == name


def test_the_digest_sees_one_weight_and_not_the_dtype(make_model):
    model = make_model("llama")
    digest = weights_digest(model)
    assert weights_digest(model.bfloat16()) == digest
    model.model.layers[1].mlp.up_proj.weight[3, 3] += 0.01
    assert weights_digest(model) != digest
