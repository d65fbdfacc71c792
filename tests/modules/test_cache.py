import copy

import pytest
import torch

from sparse_attn import LatentCache, ops
from sparse_attn.cache import planners


def test_decoding_across_pages_equals_one_call(make_layer, states, assert_same, device):
    layer, x, cache = make_layer(device), states(2, 131, device), LatentCache()
    parts = [layer(part, cache=cache) for part in x.split([63, 1, 1, 62, 1, 1, 2], 1)]
    assert_same(torch.cat(parts, 1), layer(x))
    assert cache.length == 131


def test_truncated_tokens_leave_no_trace(make_layer, states, assert_same, device):
    layer, x, cache = make_layer(device), states(2, 70, device), LatentCache()
    layer(torch.cat([x[:, :60], torch.full_like(x, torch.nan)], 1), cache=cache)
    cache.truncate(60)
    assert_same(layer(x[:, 60:], cache=cache), layer(x)[:, 60:])
    cache.truncate(0)
    assert cache.nbytes == 0
    assert_same(layer(x[:1], cache=cache), layer(x[:1]))


@pytest.mark.parametrize("rows", [[2, 0, 1], [1], [2, 2, 0, 2]])
def test_selected_rows_continue_independently(make_layer, states, assert_same, device, rows):
    layer, cache = make_layer(device), LatentCache()
    x, new = states(3, 70, device), states(len(rows), 3, device, seed=2)
    mask = torch.arange(73, device=device) >= torch.tensor([[0], [9], [66]], device=device)
    layer(x, mask=mask[:, :70], cache=cache)
    cache.select(rows)
    assert_same(layer(new, cache=cache), layer(torch.cat([x[rows], new], 1), mask=mask[rows])[:, 70:])


@pytest.mark.parametrize("cached", [0, 60])
def test_a_call_that_raises_leaves_the_cache_as_it_was(make_layer, states, monkeypatch, cached):
    layer, x, cache = make_layer(), states(2, 70), LatentCache()
    layer(x[:, :cached], cache=cache)
    untouched = copy.deepcopy(cache)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ops, "sparse_mla", lambda *args, **kwargs: 1 / 0)
        layer(states(2 if cached else 3, 20, seed=2), cache=cache)
    assert cache.length == cached
    assert torch.equal(layer(x[:, cached:], cache=cache), layer(x[:, cached:], cache=untouched))


def test_a_cache_filled_in_inference_mode_continues_outside_it(make_layer, states, assert_same):
    layer, x, cache = make_layer(), states(1, 12), LatentCache()
    with torch.inference_mode():
        layer(x[:, :8], cache=cache)
    assert_same(layer.requires_grad_()(x[:, 8:], cache=cache), layer(x)[:, 8:])


def test_misuse_is_refused(make_layer, states, monkeypatch):
    layer, cache = make_layer(), LatentCache()
    layer(states(2, 5), cache=cache)
    monkeypatch.setattr(planners, "MAX_LENGTH", 64)
    for misuse, message in [
        (lambda: LatentCache("int8"), "kv_cache must be"),
        (lambda: make_layer(kv_lora_rank=64)(states(1, 2), cache=LatentCache("fp8")), "kv_lora_rank 512"),
        (lambda: layer(states(3, 1), cache=cache), "cache's 2 rows"),
        (lambda: layer(states(2, 60), cache=cache), "at most 64 tokens"),
        (lambda: make_layer().double()(states(2, 1).double(), cache=cache), "must hold latents"),
        (lambda: cache.truncate(6), "from 0 to the 5 cached"),
        (lambda: cache.truncate(-1), "from 0 to the 5 cached"),
        (lambda: cache.select([2]), "from 0 to 1"),
        (lambda: cache.select([]), "one or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    assert cache.length == 5
