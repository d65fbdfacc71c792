"""Adding indexers to dense MLA models, and saving the result."""

import copy
import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, modeling_utils

from sparse_attn import sparsify
from sparse_attn.gates import MeanGate
from sparse_attn.hf import describe, export_v32, load_model, save_indexers

MOE = {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "norm_topk_prob": None}
NOT_V32 = [
    ("deepseek_v2", {"q_lora_rank": 32}, "not DeepseekV2ForCausalLM"),
    ("deepseek_v3", {"q_lora_rank": None}, "q_lora_rank is None"),
]


@pytest.fixture
def convert(make_model):
    """Models with new indexers, whose weights bfloat16 holds exactly."""

    def make(family="deepseek_v3", device="cpu", budget=4, **fields):
        torch.manual_seed(0)
        model = sparsify(make_model(family, device, **fields), indexer="new", budget=budget)
        for layer in model.requires_grad_(False).model.layers:
            layer.self_attn.indexer.bfloat16().float()
        return model

    return make


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_new_indexers_pick_and_leave_the_other_weights_alone(
    make_model, family, device, tokens, assert_same, attended
):
    model, ids = make_model(family, device), tokens(1, 12, device)
    dense, before = model(ids).logits, dict(model.named_parameters())
    sparsify(model, indexer="new", budget=5).requires_grad_(False)
    after = dict(model.named_parameters())
    assert all(after.pop(name) is weight for name, weight in before.items())
    assert len(after) == 2 * 5 and all(".self_attn.indexer." in name for name in after)
    assert (model(ids).logits - dense).abs().max() > 0.2
    assert (attended[-1][-1] >= 0).sum() == 5 == model.config.index_topk
    assert_same(sparsify(model, budget=12)(ids).logits, dense)
    assert describe(model).target == "indexer" and model.config.index_topk == 5


def test_without_a_query_latent_cached_steps_match_one_pass(convert, tokens, assert_same):
    model, ids = convert("deepseek_v2"), tokens(1, 12)
    assert model.model.layers[0].self_attn.indexer.wq_b.in_features == model.config.hidden_size
    generated = model.generate(ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert_same(torch.stack(generated.logits, 1), model(generated.sequences).logits[:, 11:-1])


def test_sizes_that_the_config_lacks_are_the_usual_ones(make_model):
    model = make_model("deepseek_v3")
    del model.config.index_topk, model.config.index_n_heads
    config = sparsify(model, indexer="new").config
    assert (config.index_n_heads, config.index_head_dim, config.index_topk) == (16, 128, 2048)


@pytest.mark.parametrize(
    ("fields", "save"),
    [
        (MOE, lambda model, folder: copy.deepcopy(model).save_pretrained(folder)),
        ({"rope_interleave": False, "attention_bias": True}, export_v32),
    ],
)
def test_v3_saves_as_a_checkpoint_that_stock_transformers_loads(
    convert, fields, save, tokens, assert_same, attended, tmp_path
):
    """Stock scores without FP8, so a few picks differ. It is made to attend to ours."""
    model, ids = convert(**fields, auto_map={"AutoModel": "modeling_deepseek.DeepseekV3Model"}), tokens(1, 12)
    model.generation_config.max_new_tokens, sparse = 7, model(ids).logits
    save(model, tmp_path)
    assert not {"layer_types", "auto_map"} & set(json.loads((tmp_path / "config.json").read_text()))
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(stock).__name__ == "DeepseekV32ForCausalLM" and not any(report.values())
    assert stock.generation_config.max_new_tokens == 7
    picks = [torch.where(ours < 0, ours[:, :1], ours)[None] for ours in attended]
    assert_same(sparsify(copy.deepcopy(stock))(ids).logits, sparse)
    for layer in stock.model.layers:
        layer.self_attn.indexer.register_forward_hook(lambda indexer, *_: picks[indexer.layer_idx])
    assert_same(stock(ids).logits, sparse)
    assert_same(model(ids).logits, sparse)


@pytest.mark.parametrize(
    ("family", "fields", "reason"), [*NOT_V32, ("deepseek_v3", {"rope_interleave": False}, "rope_interleave")]
)
def test_other_models_save_their_indexers_beside_the_checkpoint(
    convert, family, fields, reason, tokens, tmp_path
):
    model, ids = convert(family, **fields), tokens(1, 12)
    model.save_pretrained(tmp_path, is_main_process=False, state_dict={})
    assert not any(tmp_path.iterdir())
    with pytest.warns(UserWarning, match=reason):
        model.save_pretrained(tmp_path)
    loaded = sparsify(load_model(tmp_path, device="cpu"), indexer=tmp_path)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize(("family", "fields", "reason"), NOT_V32)
def test_an_export_that_cannot_work_is_refused_by_name(convert, family, fields, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        export_v32(convert(family, **fields), tmp_path)
    assert not any(tmp_path.iterdir())


def rewrite(file, **changes):
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, metadata | changes)


@pytest.mark.parametrize(
    ("spoil", "fields", "reason"),
    [
        (lambda file: os.truncate(file, 5000), {}, "indexer file .* is damaged"),
        (lambda file: rewrite(file, crc32="0"), {}, "checksum"),
        (lambda file: rewrite(file, sizes="{}"), {}, "checksum"),
        (lambda file: rewrite(file, version="3"), {}, "upgrade sparse-attn"),
        (lambda file: rewrite(file, format="sparse_attn.gate"), {}, "must be an indexer file"),
        (os.remove, {}, "got no file"),
        (str, {"q_lora_rank": None}, "q_lora_rank is None, got indexers for another model, with 32"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(convert, make_model, spoil, fields, reason, tmp_path):
    spoil(save_indexers(convert(), tmp_path))
    model = make_model("deepseek_v3", **fields)
    before = str(model), model.config.to_dict()
    with pytest.raises(ValueError, match=reason):
        sparsify(model, indexer=tmp_path, budget=9)
    assert (str(model), model.config.to_dict()) == before


def test_what_cannot_be_converted_or_saved_is_refused(convert, make_model, tmp_path):
    dense = make_model("deepseek_v3")
    for call, reason in [
        (lambda: sparsify(make_model("llama"), indexer="new"), "got LlamaModel; use a gate"),
        (lambda: sparsify(make_model(), indexer="new"), "dense=True"),
        (lambda: sparsify(convert(), indexer="new"), "would discard"),
        (lambda: sparsify(dense, indexer=True), 'a path or "new"'),
        (lambda: sparsify(dense, indexer="new", gate=MeanGate(describe(dense))), "another model"),
        (lambda: save_indexers(dense, tmp_path), "must have indexers"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("save", [export_v32, lambda model, folder: model.save_pretrained(folder)])
def test_a_save_that_fails_leaves_the_earlier_one_whole(convert, save, tmp_path, monkeypatch):
    def full_disk(tensors, file, **_):
        with open(file, "wb") as stream:
            stream.write(b"cut short")
        raise OSError("no space left")

    save(convert(), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(modeling_utils, "safe_save_file", full_disk)
    with pytest.raises(OSError, match="no space"):
        save(convert(budget=8), tmp_path)
    assert contents(tmp_path) == before


def test_shards_replace_a_single_file_and_a_variant_replaces_nothing(convert, tmp_path):
    model = convert()
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, variant="other")
    assert (tmp_path / "model.safetensors").exists()
    model.lm_head.weight.fill_(3)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.eq(3).all()


def test_an_export_replaces_an_earlier_export_and_no_other_model(convert, make_model, tmp_path):
    make_model("deepseek_v3").save_pretrained(tmp_path / "source")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="must hold no model"):
        export_v32(convert(), tmp_path / "source")
    with pytest.raises(ValueError, match="must be new or an indexer file"):
        save_indexers(convert(), tmp_path / "source/model.safetensors")
    assert contents(tmp_path) == before
    for budget in (4, 8):
        export_v32(convert(budget=budget), tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["index_topk"] == 8


def test_save_pretrained_spares_another_file_under_the_indexers_name(convert, tmp_path):
    (tmp_path / "indexer.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="must be new or an indexer file"):
        convert("deepseek_v2").save_pretrained(tmp_path)
    assert contents(tmp_path) == {tmp_path / "indexer.safetensors": b"mine"}
