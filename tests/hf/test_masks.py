"""Padding and packing, in each form that transformers takes."""

import pytest
import torch
from transformers import DynamicCache

from sparse_attn import sparsify
from sparse_attn.hf import CACHE_KEYWORD

CAUSAL = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()


def additive(mask, hidden):
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill(~mask, hidden)


def test_every_form_of_causal_mask_gives_the_same_logits(make_model, tokens, attended, family, device):
    model, ids, causal = sparsify(make_model(family, device)), tokens(1, 12, device), CAUSAL.to(device)
    expected = model(ids).logits
    for mask in (
        torch.ones_like(ids),
        torch.ones_like(ids, dtype=torch.float32),
        causal,
        causal.expand(1, 8, 12, 12),
        additive(causal, -torch.inf),
        additive(causal, torch.finfo(torch.float32).min),
    ):
        torch.testing.assert_close(model(ids, attention_mask=mask).logits, expected)
    assert all((indices.cpu() <= torch.arange(12)[:, None]).all() for indices in attended)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("square", [False, True])
def test_padded_rows_equal_their_solo_runs(make_model, tokens, assert_same, family, device, side, square):
    model, ids = sparsify(make_model(family, device)), tokens(2, 12, device)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[0, slice(0, 7) if side == "left" else slice(5, 12)] = False
    mask = CAUSAL.to(device) & real[:, None, None] if square else real.long()
    logits = model(ids, attention_mask=mask, position_ids=(real.cumsum(1) - 1).clamp(min=0)).logits
    for row in range(2):
        assert_same(logits[row, real[row]], model(ids[row, real[row]][None]).logits[0])
    assert logits.isfinite().all()


def test_no_padding_is_selected(make_model, tokens, attended, device):
    real = torch.arange(12, device=device) >= 7
    sparsify(make_model(device=device))(tokens(1, 12, device), attention_mask=real[None])
    for indices in attended:
        assert (indices >= 0).sum(1).tolist() == [0] * 7 + [1, 2, 3, 4, 4]
        assert indices.max() < 5


@pytest.mark.parametrize("form", ["position_ids", "position_ids and ones", "cu_seq_lens", "square"])
def test_packed_documents_equal_their_solo_runs(make_model, tokens, assert_same, family, device, form):
    model, ids, lengths = sparsify(make_model(family, device)), tokens(1, 20, device), [7, 1, 12]
    document = torch.arange(3).repeat_interleave(torch.tensor(lengths)).to(device)
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)[None]
    bounds = torch.tensor([0, 7, 8, 20], dtype=torch.int32, device=device)
    marks = {
        "position_ids": {},
        "position_ids and ones": {"attention_mask": torch.ones_like(ids)},
        "cu_seq_lens": {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 12},
        "square": {"attention_mask": (document[:, None] == document).tril()[None, None]},
    }[form]
    if form in ("cu_seq_lens", "square"):
        positions = positions + 1  # so that they alone mark nothing
    solo = [
        model(part, position_ids=at).logits
        for part, at in zip(ids.split(lengths, 1), positions.split(lengths, 1), strict=True)
    ]
    assert_same(model(ids, position_ids=positions, **marks).logits, torch.cat(solo, 1))


def test_a_square_mask_continues_a_cache(make_model, tokens, assert_same):
    model, ids, cache = sparsify(make_model()), tokens(1, 12), {CACHE_KEYWORD: DynamicCache()}
    mask = CAUSAL & (torch.arange(12) >= 2)
    model(ids[:, :7], attention_mask=mask[:, :, :7, :7], **cache)
    logits = model(ids[:, 7:], attention_mask=mask[:, :, 7:], **cache).logits
    assert_same(logits, model(ids, attention_mask=mask).logits[:, 7:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": CAUSAL.triu(-3)}, "sliding window"),
        ({"attention_mask": CAUSAL.tril(-1)}, "must be causal"),
        ({"attention_mask": CAUSAL | True}, "must be causal"),
        ({"attention_mask": torch.cat([CAUSAL, CAUSAL.triu(-3)], 1)}, "alike for all heads"),
        ({"attention_mask": additive(CAUSAL, -2.0)}, "only 0 and -inf"),
        ({"attention_mask": CAUSAL.float()}, r"attention_mask.bool\(\)"),
        ({"attention_mask": CAUSAL.long()}, "must be boolean"),
        ({"attention_mask": CAUSAL[0]}, r"attention_mask must be a tensor \[1, 12\]"),
        ({"attention_mask": torch.ones(1, 11)}, r"attention_mask must be .* got \[1, 11\]"),
        ({"attention_mask": {"full_attention": CAUSAL}}, "got dict"),
        ({"attention_mask": torch.tensor([[1] * 6 + [2] * 6])}, "0 and 1 only"),
        ({"position_ids": torch.arange(11)[None]}, "position_ids must be"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 11])}, "must rise from 0 to the 12"),
        ({"cu_seq_lens_q": torch.tensor([0, 12]), "cu_seq_lens_k": torch.tensor([0, 20])}, "must equal"),
        ({"cu_seq_lens_q": torch.tensor([0, 12]), "attention_mask": CAUSAL}, "pass one"),
        ({"cu_seq_lens_q": torch.tensor([0, 12]), "input_ids": torch.ones(2, 6).long()}, "one row"),
    ],
)
def test_masks_that_cannot_be_expressed_are_refused(make_model, tokens, arguments, message):
    with pytest.raises(ValueError, match=message):
        sparsify(make_model())(**{"input_ids": tokens(1, 12)} | arguments)


def test_hiding_a_cached_token_is_refused(make_model, tokens):
    model, ids, cache = sparsify(make_model()), tokens(1, 6), {CACHE_KEYWORD: DynamicCache()}
    model(ids[:, :5], **cache)
    with pytest.raises(ValueError, match="5 cached tokens as it did"):
        model(ids[:, 5:], attention_mask=torch.tensor([[1, 0, 1, 1, 1, 1]]), **cache)
