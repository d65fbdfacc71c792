from collections import Counter
from dataclasses import replace

import pytest
import torch

from sparse_attn import sparsify
from sparse_attn.evals import EXAMPLE_MODEL, evaluate
from sparse_attn.evals.agreement import gap
from sparse_attn.evals.facts import tasks_for
from sparse_attn.evals.haystack import make_haystacks
from sparse_attn.evals.quality import measure_quality, measure_sample
from sparse_attn.evals.reading import read
from sparse_attn.evals.rounding import logits_in
from sparse_attn.evals.text import standard_library_text
from sparse_attn.gates import MeanGate
from sparse_attn.hf import describe, load_model, load_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(EXAMPLE_MODEL)


@pytest.fixture(scope="module")
def text():
    return standard_library_text(20_000)


@pytest.fixture
def haystack(tokenizer, text):
    return make_haystacks(tokenizer, text, length=300, samples=1, facts=2)[0]


def test_facts_are_spread_through_samples_that_leave_room_to_ask(tokenizer, text):
    first, last = make_haystacks(tokenizer, text, length=4000, samples=2, facts=16)
    assert (
        tokenizer.decode(first.ids[~first.planted])
        == text[: len(tokenizer.decode(first.ids[~first.planted]))]
    )
    assert not torch.equal(first.ids[~first.planted][:50], last.ids[~last.planted][:50])
    assert len({fact.key for fact in last.facts}) == 16
    for index, fact in enumerate(last.facts):
        told = fact.question + fact.answer
        assert last.ids[fact.position :][: len(told)].tolist() == told
        assert tokenizer.decode(fact.answer) == f" {fact.value}"
        assert index - 0.5 < 16 * fact.position / len(last.ids) < index + 1.5
        assert len(last.ids) + len(told) <= 4000


def test_every_task_plants_its_answers_and_asks_each_question_once(tokenizer, text):
    (haystack,) = make_haystacks(
        tokenizer, text, length=2000, samples=1, facts=16, tasks=tasks_for(tokenizer)
    )
    counts = Counter(fact.task for fact in haystack.facts)
    assert counts == {"single": 4, "multi-key": 16, "multi-value": 8, "unseen-form": 16}
    assert len({tuple(fact.question) for fact in haystack.facts}) == len(haystack.facts)
    for fact in haystack.facts:
        line = tokenizer.decode(haystack.ids[fact.position :]).split("\n")[1]
        assert fact.key in line and line.endswith(f"{tokenizer.decode(fact.answer)}.")
        assert fact.value not in tokenizer.decode(fact.question)
        assert len(haystack.ids) + len(fact.question + fact.answer) <= 2000


@pytest.mark.parametrize(
    ("length", "facts", "reason"),
    [(100_000, 1, "at least 100000"), (100, 8, "too few"), (999, 17, "1 to 16")],
)
def test_a_haystack_that_cannot_be_made_is_refused(tokenizer, text, length, facts, reason):
    with pytest.raises(ValueError, match=reason):
        make_haystacks(tokenizer, text, length=length, samples=1, facts=facts)


@torch.no_grad()
def test_chunked_losses_are_transformers_own_over_the_span(haystack):
    model = load_model(EXAMPLE_MODEL, device="cpu", dtype=torch.float32, dense=True)
    position, length = torch.arange(len(haystack.ids)), len(haystack.ids)
    scored = (position >= length // 2) & (position < length * 9 // 10) & ~haystack.planted
    expected = model(haystack.ids[None], labels=haystack.ids.where(scored, -100)[None]).loss
    cache, losses, logits, _ = read(model, haystack, chunk=70)
    torch.testing.assert_close(
        logits, model(haystack.ids[None]).logits[0, scored.roll(-1)], atol=1e-4, rtol=0
    )
    assert (cache.get_seq_length(), len(losses)) == (length, scored.sum())
    torch.testing.assert_close(losses.mean(), expected)


@pytest.mark.parametrize("dense", [True, False])
def test_only_a_fact_that_is_in_the_sample_is_found(haystack, tokenizer, device, dense):
    model = load_model(EXAMPLE_MODEL, device=device, dtype=torch.float32, dense=dense)
    model = model if dense else sparsify(model, budget=96)
    false = replace(haystack.facts[0], answer=tokenizer.encode(" 11111"))
    quality = measure_quality(model, [replace(haystack, facts=[false, *haystack.facts])])
    assert (quality.found_forced, quality.found_generated, len(quality.answers)) == (2, 2, 3)


@pytest.mark.parametrize(("dense", "dense_layers"), [(True, ()), (True, (1,)), (False, ())])
def test_the_tokens_kept_are_those_that_a_fixed_budget_leaves(haystack, dense, dense_layers):
    model = load_model(EXAMPLE_MODEL, device="cpu", dtype=torch.float32, dense=dense)
    gate = MeanGate(describe(model), block_size=16, budget=160, dense_layers=dense_layers)
    contexts = range(len(haystack.ids) // 2, len(haystack.ids) * 9 // 10)
    whole = sum(contexts) / len(contexts)
    assert read(model, haystack).kept == pytest.approx(whole)
    sparsify(model, gate=gate, budget=None if dense else 32)
    gated = sum(min(n, 160 - -n % 16) for n in contexts) / len(contexts)  # the own block is only part full
    share = len(dense_layers) / 4
    assert read(model, haystack, chunk=70).kept == pytest.approx(share * whole + (1 - share) * gated)


@pytest.mark.parametrize(("own", "other"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_another_precision_errs_as_a_model_loaded_in_it_does(haystack, own, other):
    models = [load_model(EXAMPLE_MODEL, device="cpu", dtype=dtype, dense=True) for dtype in (own, other)]
    logits, loaded = (read(model, haystack).logits for model in models)
    cast = logits_in(other, models[0], haystack)
    assert (cast.dtype, {weight.dtype for weight in models[0].parameters()}) == (other, {own})
    assert 0 < gap(logits, cast).mean_kl == pytest.approx(gap(logits, loaded).mean_kl, rel=0.3)


def test_a_chat_question_goes_through_the_template_and_any_reply_with_the_value_counts(text):
    tokenizer = load_tokenizer(EXAMPLE_MODEL)
    with pytest.raises(ValueError, match="needs a tokenizer with a chat template"):
        make_haystacks(tokenizer, text, length=300, samples=1, facts=2, tasks=["chat"])
    tokenizer.chat_template = "User: {{ messages[0].content }}{% if add_generation_prompt %} Bot:{% endif %}"
    assert "chat" in tasks_for(tokenizer)
    (haystack,) = make_haystacks(tokenizer, text, length=300, samples=1, facts=2, tasks=["chat"])
    fact = haystack.facts[0]
    chat = tokenizer.decode(haystack.ids.tolist() + fact.question)
    assert chat.startswith("User: ") and chat.endswith(f"Doctor {fact.key}'s office? Bot:")
    assert f"Doctor {fact.key} works in office number {fact.value}." in chat

    model = load_model(EXAMPLE_MODEL, device="cpu", dtype=torch.float32, dense=True)
    reply = torch.tensor([tokenizer.encode(f" It is **{fact.value}**.")])
    model.generate = lambda ids, **options: torch.cat([ids, reply], 1)
    assert [answer.found for answer in measure_sample(model, haystack)[0].answers] == [True, False]


@pytest.mark.gpu
def test_the_example_model_loaded_dense_meets_the_default_tolerance_with_a_fifth_of_32k():
    _, sampled = evaluate(load_model(EXAMPLE_MODEL, dense=True), samples=2, tasks=["multi-key"]).results
    assert sampled.kl < 0.003 and sampled.kept < 4000
    assert sampled.retrieval["multi-key"].found == 32
