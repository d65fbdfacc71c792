"""Sparsified models in training: against stock models, and against themselves under each tool."""

import copy

import pytest
import torch
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from sparse_attn import indexer_loss, sparsify
from sparse_attn.modules import layer as core
from sparse_attn.modules import mla

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable", "ignore:.*pin_memory")


def gradients(model, *losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_near(actual, expected, tolerance=1e-4):
    """On CUDA attention's operands are bfloat16, and the rounding adds up over the layers."""
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        limit = (0.06 if value.is_cuda else tolerance) * expected[name].norm()
        assert (value - expected[name]).norm() <= limit, name


def without_indexers(found):
    return {name: value for name, value in found.items() if "indexer" not in name}


def test_padded_chunks_have_the_stock_models_gradients(make_model, tokens, monkeypatch, device, architecture):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 10)
    stock, ids = (
        make_model(architecture, device, index_topk=12).requires_grad_().train(),
        tokens(2, 12, device),
    )
    has_indexer = hasattr(stock.model.layers[0].self_attn, "indexer")
    model = sparsify(copy.deepcopy(stock), gate=None if has_indexer else "mean")
    mask = torch.arange(12, device=device) < torch.tensor([[12], [7]], device=device)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask, -100)}
    losses = model(**batch).loss, stock(**batch).loss
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=0.02 if ids.is_cuda else 1e-5)
    actual = gradients(model, losses[0])
    assert_near(without_indexers(actual), gradients(stock, losses[1]))
    assert len(actual) == len(list(model.parameters()))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("family", "reuse"), [("deepseek_v32", 2), ("glm_moe_dsa", 1)])
def test_checkpointing_with_borrowed_picks_and_two_passes_open(
    make_model, tokens, monkeypatch, device, family, reuse, reentrant
):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 5)
    model = sparsify(make_model(family, device), reuse=reuse).train().requires_grad_()
    first, second = tokens(1, 12, device), tokens(1, 9, device, seed=2)
    one = gradients(model, model(first, labels=first).loss)
    other, loss = gradients(model, model(second, labels=second).loss), indexer_loss(model)
    assert len(one) == len(list(model.parameters()))  # DDP needs that, of indexers that rest too
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    actual = gradients(model, 1024 * model(first, labels=first).loss, 512 * model(second, labels=second).loss)
    assert_near(actual, {name: 1024 * one[name] + 512 * other[name] for name in one})
    assert_near({"loss": indexer_loss(model)}, {"loss": loss})


def test_generating_in_training_mode_keeps_the_cache_under_checkpointing(make_model, tokens):
    model, ids = sparsify(make_model()), tokens(1, 12)
    expected = model.generate(ids, max_new_tokens=6)
    model.train().gradient_checkpointing_enable()
    assert torch.equal(model.generate(ids, max_new_tokens=6), expected)


def test_trainer_takes_one_step_from_padded_packed_or_accumulated_rows(make_model, tokens, tmp_path):
    start = sparsify(make_model()).requires_grad_()
    rows = [{"input_ids": tokens(1, n, seed=n)[0].tolist()} for n in (12, 5, 9, 7)]

    def padded(rows):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    def step(collator, batch, **options):
        model = copy.deepcopy(start)
        arguments = TrainingArguments(
            tmp_path,
            max_steps=1,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=4 // batch,
            optim="sgd",
            learning_rate=1,
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            **options,
        )
        Trainer(model, arguments, collator, rows).train()
        return {name: before - model.get_parameter(name) for name, before in start.named_parameters()}

    expected = gradients(start, start.train()(**padded(rows)).loss)
    for update in (
        step(padded, 4),
        step(padded, 1, gradient_checkpointing=True),
        step(DataCollatorWithFlattening(), 2),
    ):
        assert_near(update, expected, 2e-3)  # a difference of float32 weights
    assert all(update.any() and update.isfinite().all() for update in step(padded, 2, bf16=True).values())


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    return model.train()


@pytest.mark.parametrize("dense_from", [4, 192])  # expanded keys and values, and absorbed ones
@pytest.mark.parametrize("dora", [False, True])
def test_adapters_get_the_stock_models_gradients(make_model, tokens, monkeypatch, device, dora, dense_from):
    monkeypatch.setattr(mla, "DENSE_FROM", dense_from)
    options, ids = {"target_modules": ["kv_b_proj", "q_b_proj"], "use_dora": dora}, tokens(2, 12, device)
    stock = adapted(make_model(device=device, index_topk=12), **options)
    expected = gradients(stock, stock(ids, labels=ids).loss)
    before = adapted(sparsify(make_model(device=device, index_topk=12)), **options)
    for model in (before, sparsify(stock)):
        assert_near(gradients(model, model(ids, labels=ids).loss), expected)
        assert indexer_loss(model) is None


def test_adapters_of_indexers_learn_with_dropout_and_checkpointing(make_model, tokens):
    options = {"target_modules": ["kv_b_proj", "wq_b", "wk", "weights_proj"], "lora_dropout": 0.3}
    model, ids = adapted(sparsify(make_model()), **options), tokens(2, 12)
    torch.manual_seed(1)
    expected = gradients(model, model(ids, labels=ids).loss)
    assert len(expected) == 16 and all(gradient.any() for gradient in expected.values())
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_near(gradients(model, model(ids, labels=ids).loss / 4), {n: g / 4 for n, g in expected.items()})


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_with_a_bias_is_absorbed(make_model, tokens, assert_same):
    stock, ids = (
        adapted(make_model(index_topk=12), target_modules=["kv_b_proj"], lora_bias=True),
        tokens(1, 12),
    )
    expected = stock(ids).logits
    assert_same(sparsify(stock)(ids).logits, expected)
