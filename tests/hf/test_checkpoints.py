"""Checkpoints on disk: block-wise FP8 ones, and the trained example model."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForImageTextToText, pipeline
from transformers.integrations import finegrained_fp8

from sparse_attn import sparsify
from sparse_attn.hf import load_model, load_tokenizer
from sparse_attn.hf.loading import load_outline

EXAMPLE = Path(__file__).parents[2] / "examples" / "tiny-dsa"
QUANTIZATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def blocks(weight):
    for row in range(0, weight.shape[0], 128):
        for column in range(0, weight.shape[1], 128):
            yield (row // 128, column // 128), (slice(row, row + 128), slice(column, column + 128))


def quantize(weight):
    """Neighbouring blocks get scales a factor of two or four apart, so a misplaced one shows."""
    scale, scaled = torch.empty([-(-size // 128) for size in weight.shape]), weight.clone()
    for at, block in blocks(weight):
        scale[at] = 2.0 ** -(6 + sum(at) % 3)
        scaled[block] /= scale[at]
    return scaled.to(torch.float8_e4m3fn), scale


def dequantize(values, scale):
    weight = values.float()
    for at, block in blocks(weight):
        weight[block] *= scale[at]
    return weight


def is_quantized(name):
    return name.endswith(("proj.weight", "mqa.weight", "wk.weight", "wq_b.weight")) and "weights_" not in name


def save_twins(model, folder, shards):
    """Save ``model`` in FP8 under ``folder / "fp8"``, and the same values unquantised under "plain"."""
    model.generation_config.repetition_penalty = 1.25
    model.save_pretrained(folder / "plain")
    plain, packed = load_file(folder / "plain/model.safetensors"), {}
    for name, weight in plain.items():
        packed[name] = weight
        if is_quantized(name):
            packed[name], packed[name + "_scale_inv"] = quantize(weight)
            plain[name] = dequantize(packed[name], packed[name + "_scale_inv"])
    plain, packed = copy.deepcopy((plain, packed))  # off the file that is about to be replaced
    save_file(plain, folder / "plain/model.safetensors", {"format": "pt"})

    model.config.quantization_config = QUANTIZATION
    model.config.save_pretrained(folder / "fp8")
    model.generation_config.save_pretrained(folder / "fp8")
    files = ["model.safetensors"] if shards == 1 else [f"part{n}.safetensors" for n in range(shards)]
    home = {name: files[n % shards] for n, name in enumerate(packed)}
    for file in files:
        save_file({name: packed[name] for name in packed if home[name] == file}, folder / "fp8" / file)
    if shards > 1:
        (folder / "fp8/model.safetensors.index.json").write_text(json.dumps({"weight_map": home}))


@pytest.mark.parametrize("shards", [1, 3])
def test_fp8_checkpoints_with_partial_blocks_load(make_model, tokens, tmp_path, family, device, shards):
    save_twins(make_model(family), tmp_path, shards)
    model, plain = (load_model(tmp_path / kind, device=device) for kind in ("fp8", "plain"))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert model.generation_config.repetition_penalty == 1.25
    ids = tokens(1, 12, device)
    for each in (model, plain):
        sparsify(each).set_experts_implementation("eager")
    torch.testing.assert_close(model(ids).logits, plain(ids).logits)


def test_fp8_linears_that_transformers_keeps_are_used(make_model, tokens, assert_same, monkeypatch, device):
    def fp8_linear(x, weight, scale, *args, **kwargs):  # transformers downloads its kernel for this
        return F.linear(x, dequantize(weight, scale))

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", fp8_linear)
    model, plain = make_model(), make_model()
    for name, linear in plain.named_modules():
        if is_quantized(name + ".weight"):
            kept = finegrained_fp8.FP8Linear(linear.in_features, linear.out_features, block_size=(128, 128))
            kept.weight.data, kept.weight_scale_inv.data = quantize(linear.weight)
            linear.weight.copy_(dequantize(kept.weight.data, kept.weight_scale_inv.data))
            model.set_submodule(name, kept)
    ids = tokens(1, 12, device)
    with torch.no_grad():
        assert_same(sparsify(model.to(device))(ids).logits, sparsify(plain.to(device))(ids).logits)
    assert model.model.layers[0].self_attn.kv_b_proj.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("lost", "message"),
    [("weight_scale_inv", r"scale_inv must have shape \[5, 1\]"), ("weight", "1 missing.*kv_a_proj")],
)
def test_an_incomplete_checkpoint_is_refused(make_model, tmp_path, lost, message):
    save_twins(make_model(), tmp_path, 1)
    state = copy.deepcopy(load_file(tmp_path / "fp8/model.safetensors"))
    del state[f"model.layers.0.self_attn.kv_a_proj_with_mqa.{lost}"]
    save_file(state, tmp_path / "fp8/model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "fp8")


def test_dense_loading_drops_the_indexers(make_model, tokens, assert_same, tmp_path):
    save_twins(make_model(), tmp_path, 1)
    dense, ids = load_model(tmp_path / "fp8", device="cpu", dense=True), tokens(1, 12)
    covered = sparsify(load_model(tmp_path / "plain", device="cpu"), budget=12)
    assert_same(dense(ids).logits, covered(ids).logits)


def test_dense_loading_needs_deepseek_v32(make_model, tmp_path):
    make_model("glm_moe_dsa").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="got glm_moe_dsa"):
        load_model(tmp_path, dense=True)


def test_the_example_model_retrieves_a_fact_through_a_pipeline(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = sparsify(load_model(EXAMPLE, device=device, dtype=dtype), budget=64, kv_cache="fp8")
    question = "\nThe secret code of the harbour is"
    filler = "".join(f"def add_{n}(value):\n    return value + {n}\n\n" for n in range(30))
    prompt = f"{filler}{question} 48213.\n{filler}{question}"
    generate = pipeline("text-generation", model=model, tokenizer=load_tokenizer(EXAMPLE), device=device)
    answer = generate(prompt, max_new_tokens=7, do_sample=False, return_full_text=False)
    assert answer[0]["generated_text"].startswith(" 48213")


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma2"])  # transformers fails on each differently
def test_a_folder_without_a_tokenizer_says_so(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="must hold a tokenizer"):
        load_tokenizer(tmp_path)


def test_a_multimodal_checkpoint_loads_with_its_wrapper(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("llava", text_config=sizes | {"vocab_size": 96}, vision_config=sizes)
    saved = AutoModelForImageTextToText.from_config(config)
    saved.save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path, device="cpu").state_dict(), saved.state_dict())
    assert type(load_outline(tmp_path)) is type(saved)
