"""A model that is saved while it is sparse comes back sparse, with the logits that it had."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, utils

from sparse_attn import sparsify, unsparsify
from sparse_attn.gates import BlockRange, MLPGate, Phases
from sparse_attn.hf import describe, load_model, provenance_of, saved

peft = pytest.importorskip("peft")

LENGTH = 300


def trained_gate(model):
    """Random weights that bfloat16, in which a gate is saved, holds exactly."""
    torch.manual_seed(0)
    gate = MLPGate(describe(model), block_size=16, budget=64).bfloat16().float()
    gate.provenance = provenance_of(model)
    return gate


def lora(targets=("o_proj",)):
    torch.manual_seed(0)
    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM")


@pytest.fixture
def logits(tokens):
    return torch.no_grad()(lambda model: model(tokens(1, LENGTH)).logits)


@pytest.fixture
def base(make_model, tmp_path):
    """A stock model that knows the folder it came from."""

    def load(family="llama"):
        make_model(family).save_pretrained(tmp_path / "base")
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    return load


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", lambda _: {"tolerance": 0.05}),
        ("llama", lambda _: {"gate": "mean", "budget": Phases(prefill=BlockRange(1, 2), decode=64)}),
        ("qwen3", lambda model: {"gate": trained_gate(model), "budget": 96, "kv_cache": "fp8"}),
        ("deepseek_v3", lambda model: {"gate": trained_gate(model)}),
        ("deepseek_v3", lambda _: {"tolerance": 0.5}),
        ("deepseek_v32", lambda model: {"budget": 8, "reuse": 2, "gate": trained_gate(model)}),
    ],
)
def test_a_moved_model_comes_back_with_its_settings(make_model, logits, family, settings, tmp_path):
    model = make_model(family)
    sparsify(model, **settings(model)).save_pretrained(tmp_path / "first")
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    stock = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(logits(stock), logits(make_model(family)))
    assert not torch.allclose(logits(stock), logits(model), atol=1e-3)
    torch.testing.assert_close(logits(sparsify(stock)), logits(model))

    load_model(folder, device="cpu").save_pretrained(tmp_path / "again")
    shutil.rmtree(folder)
    torch.testing.assert_close(logits(load_model(tmp_path / "again", device="cpu")), logits(model))


@pytest.mark.filterwarnings("ignore:the model is not saved as deepseek_v32")
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_added_indexers_come_back(make_model, logits, family, tmp_path):
    model = sparsify(make_model(family), indexer="new", budget=8).bfloat16().float()
    sparsify(model, budget=16, reuse=2).save_pretrained(tmp_path)
    loaded = load_model(tmp_path, device="cpu").bfloat16().float()
    torch.testing.assert_close(logits(loaded), logits(model))


def test_arguments_win_over_saved_settings(make_model, logits, tmp_path):
    model = make_model("llama")
    gate = trained_gate(model)
    sparsify(model, gate=gate, budget=96).save_pretrained(tmp_path)
    for given, whole in [
        ({"budget": 128}, {"gate": gate, "budget": 128}),
        ({"tolerance": 0.05}, {"gate": gate, "tolerance": 0.05}),
        ({"gate": "mean"}, {"gate": "mean"}),
    ]:
        loaded = sparsify(load_model(tmp_path, device="cpu"), **given)
        torch.testing.assert_close(logits(loaded), logits(sparsify(model, **whole)))


def test_a_dense_model_stays_dense(make_model, logits, tmp_path):
    dense = logits(make_model("llama"))
    sparsify(make_model("llama"), budget=64).save_pretrained(tmp_path / "sparse")
    switched = load_model(tmp_path / "sparse", device="cpu")
    switched.set_attn_implementation("sdpa")
    for model in (
        switched,
        unsparsify(load_model(tmp_path / "sparse", device="cpu")),
        load_model(tmp_path / "sparse", device="cpu", dense=True),
    ):
        model.save_pretrained(tmp_path / "dense")
        torch.testing.assert_close(logits(load_model(tmp_path / "dense", device="cpu")), dense)


def test_the_saved_gate_serves_however_far_the_model_was_trained(make_model, logits, tmp_path):
    model = make_model("llama")
    sparsify(model, gate=trained_gate(model))
    for weight in model.parameters():
        weight.neg_()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(load_model(tmp_path, device="cpu")), logits(model))


@pytest.mark.parametrize("through_peft", [True, False])
def test_a_lora_comes_back_at_its_budget(base, logits, through_peft, tmp_path):
    model = base()
    sparsify(model, gate=trained_gate(model), budget=32)
    if through_peft:
        model = peft.get_peft_model(model, lora())
    else:
        model.add_adapter(lora())
    model.eval().save_pretrained(tmp_path / "lora")

    adapted = peft.PeftModel.from_pretrained(base(), tmp_path / "lora")
    assert not torch.allclose(logits(adapted), logits(model), atol=1e-3)
    torch.testing.assert_close(logits(sparsify(adapted)), logits(model))
    moved = (tmp_path / "lora").rename(tmp_path / "moved")
    torch.testing.assert_close(logits(load_model(moved, device="cpu")), logits(model))


def test_a_lora_takes_added_indexers_along(base, logits, tmp_path):
    model = sparsify(base("deepseek_v3"), indexer="new", budget=8)
    for name, weight in model.named_parameters():
        if ".indexer." in name:
            weight.data = weight.data.bfloat16().float()
    peft.get_peft_model(model, lora()).eval().save_pretrained(tmp_path / "lora")
    torch.testing.assert_close(logits(load_model(tmp_path / "lora", device="cpu")), logits(model))


def test_a_lora_on_added_indexers_is_not_loaded_without_them(base, tmp_path):
    model = peft.get_peft_model(sparsify(base("deepseek_v3"), indexer="new"), lora(["o_proj", "wk"]))
    with pytest.warns(UserWarning, match="add them to the base model again"):
        model.save_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match="must adapt only what its base model has"):
        load_model(tmp_path / "lora", device="cpu")


def test_a_model_comes_back_from_the_hub(make_model, logits, tmp_path, monkeypatch):
    model, commit = make_model("llama"), "a" * 40
    repository = tmp_path / "models--someone--sparse"
    sparsify(model, gate=trained_gate(model)).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert utils.cached_file("someone/sparse", "config.json")
    torch.testing.assert_close(logits(load_model("someone/sparse", device="cpu")), logits(model))


def test_a_push_comes_after_the_settings(make_model, tmp_path):
    model, pushed = sparsify(make_model("llama"), budget=64), []
    config = tmp_path / "name/config.json"
    model.push_to_hub = lambda repo_id, private=None: pushed.append((repo_id, private, config.read_text()))
    model.save_pretrained(config.parent, push_to_hub=True, private=True)
    assert pushed == [("name", True, config.read_text())]
    assert json.loads(config.read_text())[saved.KEY]["budget"] == 64


def rewrite_record(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config[saved.KEY] |= changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder: (folder / saved.GATE_PATH).unlink(), "has none"),
        (lambda folder: (folder / saved.GATE_PATH).write_bytes(b"other"), "is not the gate"),
        (lambda folder: rewrite_record(folder, version=2), "upgrade"),
        (lambda folder: rewrite_record(folder, budget={"rule": "Other"}), "damaged"),
    ],
)
def test_damaged_settings_are_refused(make_model, spoil, reason, tmp_path):
    model = make_model("llama")
    sparsify(model, gate=trained_gate(model)).save_pretrained(tmp_path)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=reason):
        load_model(tmp_path, device="cpu")


def test_another_file_in_the_gates_place_is_kept(make_model, tmp_path):
    (tmp_path / saved.GATE_PATH).parent.mkdir()
    (tmp_path / saved.GATE_PATH).write_text("notes")
    with pytest.raises(ValueError, match="must be new or a gate file"):
        sparsify(make_model("llama")).save_pretrained(tmp_path)
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["notes"]
