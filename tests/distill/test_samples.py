import re
from random import Random

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from sparse_attn.distill.examples import draw_examples
from sparse_attn.distill.samples import draw_positions, draw_sample, hold_out
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.evals.facts import TASKS
from sparse_attn.evals.haystack import make_haystacks
from sparse_attn.evals.text import encode
from sparse_attn.hf import load_tokenizer


def test_a_sample_depends_on_its_seed_alone(tokenizer, text):
    first, again, other = (draw_sample(tokenizer, text, 700, seed).ids for seed in "aab")
    assert len(first) == 700 and torch.equal(first, again) and not torch.equal(first, other)


def test_what_a_recalling_token_predicts_stands_earlier_in_the_sample(tokenizer, text):
    sample = draw_sample(tokenizer, text, 2000, "seed")
    ids, rows = sample.ids.tolist(), sample.recalling.nonzero()[:, 0].tolist()
    assert len(rows) > 20
    for row in rows:
        assert any(ids[at : at + 3] == ids[row - 1 : row + 2] for at in range(row - 1))


def test_a_text_without_words_or_shorter_than_a_sample_still_fills_one(tokenizer):
    assert len(draw_sample(tokenizer, "1 2 3 ", 512, "seed").ids) == 512


def test_samples_open_with_a_start_token_only_if_prompts_do(tokenizer, text):
    def firsts(tokenizer):
        (haystack,) = make_haystacks(tokenizer, text, length=512, samples=1, facts=2)
        return [ids[0].item() for ids in (draw_sample(tokenizer, text, 512, "seed").ids, haystack.ids)]

    with_start = load_tokenizer(EXAMPLE_MODEL)
    with_start.backend_tokenizer.post_processor = TemplateProcessing(single="S $A", special_tokens=[("S", 0)])
    with_start.bos_token_id = 0
    assert firsts(with_start) == [0, 0] and 0 not in firsts(tokenizer)


def test_training_never_shows_the_unseen_form():
    lines = "".join(example.line for example in draw_examples(Random(0), ["plain", "words"], 5000))
    needles = TASKS["unseen-form"](Random(0), 16)
    assert all(re.fullmatch(r"[A-Z]-\d{4}", needle.value) for needle in needles)
    assert not re.search(r"[A-Z]-\d{4}", lines)
    assert set(needles[0].question.split()) & set(lines.split()) == set()
    assert "The secret code of the harbour is" in lines


def test_the_held_out_end_fills_a_sample_and_is_not_trained_on(tokenizer, text):
    training, held_out = hold_out(tokenizer, text, 2000)
    assert training + held_out == text
    assert 2000 <= len(encode(tokenizer, held_out)) < 3000


def test_too_little_text_is_refused(tokenizer, text):
    with pytest.raises(ValueError, match="two samples of 2,000 tokens"):
        hold_out(tokenizer, text[:8000], 2000)


@pytest.mark.parametrize("limit", [100, 512, 513, 1024, 4096])
def test_positions_start_at_zero_and_skip_at_most_once_within_the_limit(limit):
    drawn = torch.stack([draw_positions(512, limit, str(seed)) for seed in range(200)])
    steps, reach = drawn.diff(), min(max(512, limit), 2048)
    assert (drawn[:, 0] == 0).all() and (steps >= 1).all() and ((steps > 1).sum(1) <= 1).all()
    assert 0.9 * reach < drawn.max() < reach
    assert torch.equal(drawn[7], draw_positions(512, limit, "7"))
