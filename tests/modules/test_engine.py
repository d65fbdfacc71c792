"""The layers under another engine: ``run`` on hand-made tensors, with no cache class."""

import pytest
import torch

from sparse_attn import Batch, Buffers, Group, GrowingPlanner, KVCache, LatentCache
from sparse_attn.gates import MeanGate, MLPGate

LAYERS = [("gqa", MLPGate), ("gqa", MeanGate), ("mla", MLPGate), ("indexer", MLPGate)]
TABLES = [[7, 2, 9, 4, 0], [3, 8, 1, 6, 5]]


def engine_buffers(layer, kv_cache, device):
    """Ten pages of garbage, with room between them for whatever else an engine keeps there."""
    tensors = {}
    for name, spec in layer.cache_spec(kv_cache).items():
        whole = torch.full((10, 2, spec.page_rows, *spec.row), 77.0, device=device)
        tensors[name] = whole.to(spec.dtype)[:, 0]
    return Buffers(tensors, kv_cache=kv_cache)


def engine_batch(steps, device):
    """``steps`` has a sequence, its past and its new tokens for each group. A token of padding follows."""
    columns, slots, groups = [], [], []
    for sequence, past, new in steps:
        table = torch.tensor([TABLES[sequence]], dtype=torch.int32, device=device)
        groups.append(Group(slice(len(slots), len(slots) + new), table, past + new))
        columns += range(past, past + new)
        slots += [TABLES[sequence][column // 64] * 64 + column % 64 for column in range(past, past + new)]
    groups.append(Group(slice(len(slots), len(slots) + 1), table, 1))
    ends = torch.tensor([column + 1 for column in columns] + [0], dtype=torch.int32, device=device)
    slots = torch.tensor([*slots, -1], device=device)
    return Batch((ends - 1).clamp(min=0), slots, torch.zeros_like(ends), ends, tuple(groups))


@pytest.mark.parametrize(("target", "kind"), LAYERS)
@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_run_gives_each_sequence_its_own_output(
    make_gated, states, assert_agree, device, target, kind, kv_cache
):
    layer, x = make_gated(target, device, kind=kind), states(2, 320, device)
    buffers, padding = engine_buffers(layer, kv_cache, device), torch.full_like(x[0, :1], torch.nan)
    found = []
    for steps in ([(0, 0, 300), (1, 0, 20)], [(1, 20, 299), (0, 300, 1)], [(0, 301, 19), (1, 319, 1)]):
        tokens = [x[sequence, past : past + new] for sequence, past, new in steps]
        y = layer.run(torch.cat([*tokens, padding]), engine_batch(steps, device), buffers)
        found += zip(steps, y[:-1].split([new for *_, new in steps]), strict=True)
    y = torch.cat([y for _, y in sorted(found, key=lambda one: one[0])]).view_as(x)
    assert_agree(y, lambda x: layer(x, cache=layer.cache_type(kv_cache)), x)


def test_one_planner_serves_several_layers(make_layer, states, assert_same):
    layers, x, planner = [make_layer(seed=seed) for seed in range(2)], states(2, 70), GrowingPlanner()
    buffers, parts = [Buffers() for _ in layers], []
    for part in x.split([69, 1], 1):
        batch = planner.plan(part.shape[:2], x.device).batch
        for layer, own in zip(layers, buffers, strict=True):
            own.reserve(layer, planner, x.dtype, x.device)
            part = layer.run(part, batch, own)
        planner.commit()
        parts.append(part)
    assert_same(torch.cat(parts, 1), layers[1](layers[0](x)))


@pytest.mark.parametrize("target", ["gqa", "indexer"])
def test_a_cache_that_is_given_to_two_layers_is_refused(make_gated, states, target):
    first, second, x = make_gated(target), make_gated(target), states(1, 5)
    cache = KVCache() if target == "gqa" else LatentCache()
    first(x, cache=cache)
    with pytest.raises(ValueError, match="belongs to another layer"):
        second(x, cache=cache)
    assert cache.length == 5
    cache.truncate(0)
    assert torch.equal(second(x, cache=cache), second(x))


def test_bad_batches_and_buffers_are_refused(make_layer, states):
    layer, batch, x = make_layer(), engine_batch([(0, 0, 3)], "cpu"), states(1, 4)[0]
    tensors = batch.positions, batch.slots, batch.starts, batch.ends
    for call, message in [
        (lambda: Batch(*tensors, batch.groups[::-1]), "must begin at token 0"),
        (lambda: Batch(*tensors, batch.groups[:1]), r"positions must be .* \[3\]"),
        (lambda: Batch(*tensors[:3], batch.ends.long(), batch.groups), "ends must be torch.int32"),
        (lambda: layer.run(x[:3], batch, engine_buffers(layer, "auto", "cpu")), "batch's 4 tokens"),
        (lambda: layer.run(x, batch, Buffers()), "must hold latents"),
        (lambda: Batch.for_graph(4, 64, "cpu").fill(batch), "one token each"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
