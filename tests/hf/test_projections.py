"""Whatever hooks, wraps or quantises a projection of MLA acts as it does in the stock model."""

import copy

import pytest
import torch
from torch import nn

from sparse_attn import sparsify, unsparsify
from sparse_attn.hf import CACHE_KEYWORD

RANK = 512


def rotated(attention):
    """A pre-hook rotates the input, and the weight is rotated to match."""
    rotation = torch.linalg.qr(torch.randn(RANK, RANK, generator=torch.Generator().manual_seed(0)))[0]
    rotation = rotation.to(attention.kv_b_proj.weight)
    attention.kv_b_proj.weight.copy_(attention.kv_b_proj.weight @ rotation)
    attention.kv_b_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] @ rotation)


def shifted(attention):
    attention.kv_b_proj.register_forward_hook(lambda _, __, result: 0.5 * result + 0.3)


def clamped(attention):
    attention.kv_b_proj.register_forward_hook(lambda _, __, result: result.clamp(-0.5, 0.5))


def wrapped(attention):
    attention.kv_b_proj = nn.Sequential(attention.kv_b_proj, nn.Tanh())


def patched(attention):
    linear = attention.kv_b_proj
    linear.forward = lambda x: nn.functional.linear(x.flip(-1), linear.weight)


def int8(attention):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(attention, quantization.Int8WeightOnlyConfig())


def in_steps(model, ids, sizes):
    cache, logits = None, []
    for part in ids.split(sizes, 1):
        output = model(part, **{CACHE_KEYWORD: cache})
        cache = output[CACHE_KEYWORD]
        logits.append(output.logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("change", [rotated, shifted, clamped, wrapped, patched, int8])
@pytest.mark.parametrize("prompt", [9, 200])  # by absorbed queries, and by expanded keys
def test_prompts_and_decoding_equal_stock(make_model, tokens, assert_same, device, change, prompt):
    model, ids = make_model(device=device, index_topk=256), tokens(2, prompt + 5, device)
    for layer in model.model.layers:
        change(layer.self_attn)
    expected = model(ids).logits
    assert_same(in_steps(sparsify(model), ids, [prompt, 1, 1, 3]), expected)


def test_decoding_measures_no_matrix_unless_the_module_changes(make_model, tokens, assert_same):
    model, ids, factor, rows = make_model(index_topk=30), tokens(1, 12), [2.0], []

    def scale(_, inputs, result):
        rows.append(inputs[0].shape[-2])
        return factor[0] * result

    # The hook is in the last layer, so no cached latent depends on it, and whole passes are the oracle.
    model.model.layers[-1].self_attn.kv_b_proj.register_forward_hook(scale)
    before = model(ids).logits[:, 8:10]
    factor[0] = 0.5
    after = model(ids).logits[:, 10:]

    factor[0], rows[:] = 2.0, []
    cache = {CACHE_KEYWORD: sparsify(model)(ids[:, :8])[CACHE_KEYWORD]}
    assert_same(torch.cat([model(ids[:, t, None], **cache).logits for t in (8, 9)], 1), before)
    factor[0] = 0.5
    assert_same(torch.cat([model(ids[:, t, None], **cache).logits for t in (10, 11)], 1), after)
    assert [count if count < RANK else "matrix" for count in rows] == [8, "matrix", 1, 1, 1, "matrix", 1]


def test_hooks_survive_and_projections_see_the_stock_shapes(make_model, tokens, architecture):
    model, ids, seen = make_model(architecture), tokens(2, 12), []
    attention = model.model.layers[1].self_attn
    handle = attention.register_forward_hook(lambda _, __, result: (0 * result[0], *result[1:]))
    for name, module in attention.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: seen.append((name, inputs[0].shape))
            )
    silenced, expected = model(ids).logits, sorted(seen)
    seen.clear()
    silenced_too = sparsify(model, gate="mean")(ids).logits
    assert sorted(seen) == expected
    handle.remove()
    assert (model(ids).logits - silenced_too).abs().max() > 0.1
    assert (unsparsify(copy.deepcopy(model))(ids).logits - silenced).abs().max() > 0.1
