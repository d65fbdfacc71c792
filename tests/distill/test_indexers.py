"""The dense warm-up, and ``sparse-attn convert`` around it."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from sparse_attn import sparsify
from sparse_attn.cli import main
from sparse_attn.distill import distiller as distilling
from sparse_attn.distill import loop
from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.distill.indexer import IndexerDistiller
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.hf import load_model, load_tokenizer
from sparse_attn.hf.indexers import open_indexers

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 512}


@pytest.fixture
def make_distiller(tokenizer, text, monkeypatch):
    monkeypatch.setattr(distilling, "VALIDATION_SAMPLES", 1)
    monkeypatch.setattr(loop, "VALIDATIONS", 1)

    def make(model, length=512):
        torch.manual_seed(0)
        indexers = open_indexers("new", model.model, 32)
        return IndexerDistiller(
            model, indexers, distilling.Corpus(tokenizer, text[:-5000], text[-5000:], length, 0)
        )

    return make


def test_the_example_model_starts_well_and_learns_while_it_stays_as_it_was(make_distiller, device, tmp_path):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = load_model(EXAMPLE_MODEL, dense=True, device=device, dtype=dtype)
    distiller, before = make_distiller(model), {name: w.clone() for name, w in model.state_dict().items()}
    untrained = distiller.validate()
    loop.train(distiller, Checkpoint(tmp_path), loop.Duration(steps=10))
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    first, last = log[0]["validation"], log[-1]["validation"]
    assert first["recall"] > 3 * untrained["recall"] and last["loss"] < 0.7 * first["loss"]
    assert all(weight.dtype == torch.float32 for weight in distiller.indexers.parameters())
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)

    # At inference, with FP8 and the fused kernels, they select as they learned to.
    ids = (
        distiller.corpus.tokenizer(distiller.corpus.held_out, return_tensors="pt")
        .input_ids[:, :256]
        .to(device)
    )
    with torch.no_grad():
        dense = model(ids, labels=ids).loss
        sparsify(model, indexer=distiller.finish().save(tmp_path), budget=64)
        assert model(ids, labels=ids).loss < dense + 0.15


@pytest.mark.parametrize(
    "fields", [{"q_lora_rank": None, "rope_interleave": False}, {"rope_parameters": YARN}], ids=str
)
def test_the_loss_is_the_divergence_from_the_stock_attention(make_distiller, make_model, fields):
    model = make_model("deepseek_v3", **fields)
    distiller = make_distiller(model, length=160)
    model.set_attn_implementation("eager")
    ids, rows = torch.arange(160), torch.tensor([3, 80, 159])
    batch = distilling.TeacherBatch(rows, rows < 0, distiller._capture(ids, rows, ""))
    expected = []
    for attention, (q, keys, weights, *_) in zip(
        model(ids[None], output_attentions=True).attentions,
        distiller._operands(batch, torch.arange(3)),
        strict=True,
    ):
        scores = (weights[..., None] * (q @ keys.T).relu()).sum(1).masked_fill(ids > rows[:, None], -1e9)
        target = attention[0, :, rows].mean(0)
        expected.append(torch.nn.functional.kl_div(scores.log_softmax(1), target, reduction="batchmean"))
    torch.testing.assert_close(list(distiller._losses(batch, torch.arange(3))), expected, atol=1e-4, rtol=0)
    losses = [loss for loss, _ in distiller._metrics(batch, torch.arange(3))]
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=0)


def test_the_rows_of_a_batch_read_different_samples(make_distiller, make_model):
    distiller = make_distiller(make_model("deepseek_v3"), length=160)
    assert sum(distiller.losses(0, 0)) == sum(distiller.losses(0, 0)) != sum(distiller.losses(0, 1))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model is too narrow for the kernels")
def test_the_command_saves_what_eval_generate_and_stock_transformers_take(
    mla_folder, text_file, tmp_path, capsys
):
    out, reading = tmp_path / "out", ["--model", str(mla_folder), "--data", str(text_file)]
    shape = ["--length", "512", "--steps", "2", "--budget", "16", "--heads", "3", "--learning-rate", "0.5e-3"]
    assert main(["convert", *reading, *shape, "--out", str(out), "--export"]) == 0
    assert json.loads((out / "log.jsonl").read_text().splitlines()[1])["learning_rate"] == pytest.approx(
        0.5e-4
    )
    config = AutoModelForCausalLM.from_pretrained(out / "model").config
    assert (config.model_type, config.index_topk, config.index_n_heads) == ("deepseek_v32", 16, 3)
    assert load_tokenizer(out / "model").encode("a text") == load_tokenizer(mla_folder).encode("a text")
    capsys.readouterr()

    sizes = ["--lengths", "256", "--windows", "1", "--tasks", "single", "--budgets", "8", "256"]
    assert main(["eval", *reading, *sizes, "--indexer", str(out)]) == 0
    *_, few, every = capsys.readouterr().out.splitlines()
    assert str(out) in few and "0.0% [" in every and "0.0% [" not in few

    (prompt := tmp_path / "prompt.txt").write_text(text_file.read_text()[:200])
    answers = []
    for model in (["--model", str(out / "model")], ["--model", str(mla_folder), "--indexer", str(out)]):
        assert main(["generate", *model, "--prompt-file", str(prompt), "--max-new-tokens", "4"]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]


def test_a_model_that_does_not_suit_is_refused_before_its_weights_load(
    make_model, text_file, tmp_path, capsys
):
    load_tokenizer(EXAMPLE_MODEL).save_pretrained(tmp_path)
    flags = [
        "--model",
        str(tmp_path),
        "--data",
        str(text_file),
        "--length",
        "512",
        "--out",
        str(tmp_path / "out"),
    ]
    for model, reason in [
        (make_model("llama"), "use a gate"),
        (make_model("deepseek_v32"), "--without-indexer"),
        (make_model("deepseek_v3", q_lora_rank=None), "q_lora_rank is None"),
    ]:
        model.config.save_pretrained(tmp_path)
        assert main(["convert", *flags, "--export"]) == 1
        assert reason in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model is too narrow for the kernels")
def test_an_export_replaces_only_its_own_unchanged_export(mla_folder, text_file, tmp_path, capsys):
    def convert(model, *more):
        flags = ["--model", model, "--data", text_file, "--length", 512, "--steps", 1, "--out", tmp_path]
        return main(["convert", *map(str, flags), *more])

    def refused(model, reason):
        before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
        assert convert(model, "--export") == 1 and reason in capsys.readouterr().err
        assert {file: file.read_bytes() for file in before} == before

    export = shutil.copytree(mla_folder, tmp_path / "model")
    assert convert(export) == 0
    refused(export, "would replace the model itself")
    refused(mla_folder, "this run did not write it")
    shutil.rmtree(export)
    assert convert(mla_folder, "--export") == 0
    (export / "README.md").write_text("mine")
    assert convert(mla_folder, "--export") == 0 and (export / "README.md").read_text() == "mine"
    shutil.copy(mla_folder / "model.safetensors", export)
    refused(mla_folder, "model.safetensors has been changed")
