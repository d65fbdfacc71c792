"""A pool's sequences and drafts. ``test_pool_machine`` mixes them at random."""

import copy

import pytest
import torch

from sparse_attn import KVCache, LatentCache, PoolFullError, SequencePool, ragged
from sparse_attn.gates import BlockRange, FixedBudget, KeysGate, MeanGate, MLPGate, Phases, PlasGate, Sampling
from sparse_attn.modules import layer as core

TREE = [-1, 0, 0, 1, 2, -1, 4]
PATHS = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [5], [0, 2, 4, 6]]


class Server:
    def __init__(self, layer, tokens=2048):
        self.layer, self.pool = layer, SequencePool(tokens)
        self.kind = KVCache if hasattr(layer, "k_proj") else LatentCache
        self.cache = self.kind(pool=self.pool)

    def step(self, new, x):
        with self.pool.step(new):
            return self.layer(x, cache=self.cache)

    def start(self, x):
        sequence = self.pool.add()
        self.step({sequence: x.shape[1]}, x)
        return sequence

    def decode_alone(self, prompt, tokens):
        cache = self.kind()
        self.layer(prompt, cache=cache)
        return [self.layer(token, cache=cache) for token in tokens.split(1, 1)][-1][0, 0]


@pytest.mark.parametrize("target", ["gqa", "mla", "indexer"])
def test_one_call_mixes_prompts_chunks_and_decode_steps(
    make_gated, states, assert_same, monkeypatch, device, target
):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 256)
    server, texts = Server(make_gated(target, device)), states(5, 600, device)
    pasts, counts = [400, 0, 330, 7, 0], [1, 300, 200, 1, 200]
    named = [server.start(x[None, :n]) if n else server.pool.add() for x, n in zip(texts, pasts, strict=True)]
    spans = [slice(past, past + count) for past, count in zip(pasts, counts, strict=True)]
    new, expected = (
        torch.cat([x[span] for x, span in zip(t, spans, strict=True)]) for t in (texts, server.layer(texts))
    )
    assert_same(server.step(dict(zip(named, counts, strict=True)), new[None])[0], expected)
    assert [server.pool.length(sequence) for sequence in named] == [span.stop for span in spans]


def mixed_step(layer, texts, monkeypatch):
    """Return a step's results, those of each text read alone, and the groups that the step selected for."""
    monkeypatch.setattr(ragged, "TILED_DEVICES", ("cpu", "cuda"))
    server, pasts, counts = Server(layer), [400, 0, 330, 7, 500], [1, 70, 131, 1, 5]
    named = [server.start(x[None, :n]) if n else server.pool.add() for x, n in zip(texts, pasts, strict=True)]
    new = [x[None, past : past + count] for x, past, count in zip(texts, pasts, counts, strict=True)]
    expected = []
    for x, past, tokens in zip(texts, pasts, new, strict=True):
        cache = server.kind()
        layer(x[None, :past], cache=cache)
        expected.append(layer(tokens, cache=cache)[0])
    groups, select = [], layer.selector.select
    monkeypatch.setattr(layer.selector, "select", lambda *args: groups.append(args[3]) or select(*args))
    found = server.step(dict(zip(named, counts, strict=True)), torch.cat(new, 1))[0]
    return found, torch.cat(expected), groups


@pytest.mark.parametrize(
    ("target", "kind", "selection"),
    [
        ("gqa", KeysGate, "auto"),
        ("gqa", MeanGate, 208),
        ("mla", MLPGate, 208),
        ("indexer", MLPGate, 208),
        ("gqa", MLPGate, Sampling(0.1)),
        ("mla", MLPGate, Sampling(0.1)),
    ],
)
def test_a_small_mixed_step_selects_and_attends_once(
    make_gated, states, assert_same, monkeypatch, device, target, kind, selection
):
    layer = make_gated(target, device, kind=kind, selection=selection)
    found, expected, groups = mixed_step(layer, states(5, 600, device), monkeypatch)
    assert_same(found, expected)
    assert len(groups) == 1


@pytest.mark.parametrize(("target", "most_queries"), [("gqa", 128), ("mla", 100), ("indexer", 100)])
def test_only_the_large_groups_of_a_mixed_step_keep_launches_of_their_own(
    make_gated, states, assert_same, monkeypatch, device, target, most_queries
):
    monkeypatch.setattr(ragged, "TILED_QUERIES", most_queries)
    layer = make_gated(target, device, selection=208)
    found, expected, groups = mixed_step(layer, states(5, 600, device), monkeypatch)
    assert_same(found, expected)
    assert [group.chunked for group in groups] == [True, False]
    assert groups[1].new_tokens == 131


def test_a_prompt_behind_padded_tiles_attends_to_its_own_keys(make_gated, states, assert_same, monkeypatch):
    monkeypatch.setattr(ragged.RaggedBatch, "_is_small", lambda _, group, size: group.new_tokens < 70)
    found, expected, groups = mixed_step(make_gated("gqa", selection=208), states(5, 600), monkeypatch)
    assert_same(found, expected)
    assert len(groups) == 2  # the prompt takes dense attention


@pytest.mark.parametrize("selection", [Phases(prefill=320, decode=208), FixedBudget(512, shared=True)])
def test_a_rule_that_tiles_would_change_takes_a_group_for_each_length(
    make_gated, states, assert_same, monkeypatch, selection
):
    found, expected, groups = mixed_step(make_gated("gqa", selection=selection), states(5, 600), monkeypatch)
    assert_same(found, expected)
    assert [group.new_tokens for group in groups] == [1, 5, 131]  # the prompt of 70 takes dense attention


def test_an_indexer_on_its_own_selects_within_each_sequence(make_layer, states):
    indexer, x, pool = make_layer().indexer, states(1, 100), SequencePool(256)
    cache = LatentCache(pool=pool)
    with pool.step({pool.add(): 70, pool.add(): 30}):
        found = indexer(x, x[..., :32], cache=cache)
    expected = torch.cat([indexer(part, part[..., :32]) for part in x.split([70, 30], 1)], 1)
    assert torch.equal(found.sort().values, expected.sort().values)


@pytest.mark.parametrize(
    ("target", "kind", "selection"),
    [
        ("indexer", MLPGate, 208),
        ("mla", MeanGate, 208),
        ("gqa", PlasGate, Phases(prefill=BlockRange(2, 3, tile_union=True), decode=208)),
    ],
)
@pytest.mark.parametrize("past", [318, 320])
def test_each_draft_is_a_decode_step_after_its_ancestors(
    make_gated, states, assert_same, device, target, kind, selection, past
):
    dtype = (
        torch.float64 if device.type == "cpu" else torch.float32
    )  # lest the batch's size flip an FP8 digit
    server = Server(make_gated(target, device, selection, kind).to(dtype))
    prompt, drafts = states(1, past + 7, device).to(dtype).split([past, 7], 1)
    mask = torch.tensor([[draft in path for draft in range(7)] for path in PATHS])
    expected = torch.stack([server.decode_alone(prompt, drafts[:, path]) for path in PATHS])
    sequence = server.start(prompt)
    for tree in (TREE, torch.tensor(TREE), mask):
        assert_same(server.step({sequence: tree}, drafts)[0], expected)
        server.pool.accept(sequence, -1)


@pytest.mark.parametrize(("target", "kind"), [("indexer", MLPGate), ("mla", MeanGate), ("gqa", PlasGate)])
@pytest.mark.parametrize("accepted", [-1, 1, 4, 5])
def test_rejected_drafts_leave_no_trace(make_gated, states, device, target, kind, accepted):
    layer, kept = make_gated(target, device, kind=kind), PATHS[accepted] if accepted >= 0 else []
    prompt, drafts, rest = states(1, 395, device).split([318, 7, 70], 1)
    poisoned = torch.full_like(drafts, torch.nan)
    poisoned[:, kept] = drafts[:, kept]

    def go_on(drafts):
        server = Server(layer)
        sequence = server.start(prompt)
        server.step({sequence: TREE}, drafts)
        server.pool.accept(sequence, accepted)
        assert server.pool.length(sequence) == 318 + len(kept)
        assert server.pool.tokens - server.pool.free_tokens == (384 if len(kept) > 2 else 320)
        return torch.cat([server.step({sequence: x.shape[1]}, x) for x in rest.split([1, 68, 1], 1)], 1)

    assert torch.equal(go_on(poisoned), go_on(drafts))


def test_forks_share_pages_and_a_full_pool_changes_nothing(make_layer, states, assert_same):
    server, x = Server(make_layer(), tokens=256), states(1, 131)
    pool, first = server.pool, server.start(x[:, :130])
    forks = [pool.fork(first) for _ in range(9)]
    assert pool.free_tokens == 64
    with pytest.raises(PoolFullError, match="needs 2 more pages of 64 tokens, and 1 of the pool's 4"):
        server.step({forks[0]: 1, forks[1]: 1}, x[:, :2])
    assert_same(server.step({forks[0]: 1}, x[:, 130:]), server.layer(x)[:, 130:])
    assert [pool.length(sequence) for sequence in (first, *forks[:2])] == [130, 131, 130]


def test_a_copy_of_a_pool_and_its_caches_goes_its_own_way(make_layer, states, assert_same):
    server, x = Server(make_layer()), states(1, 9)
    sequence = server.start(x[:, :8])
    twin = copy.deepcopy(server)
    server.step({sequence: 2}, states(1, 2, seed=2))
    assert_same(twin.step({sequence: 1}, x[:, 8:]), server.layer(x)[:, 8:])
    assert (server.pool.length(sequence), twin.pool.length(sequence)) == (10, 9)


@pytest.mark.parametrize("budget", [None, 256])
def test_dense_prompts_under_inference_mode_can_be_continued_outside(make_layer, states, assert_same, budget):
    server, x = Server(make_layer(index_topk=budget)), states(1, 400)
    first, second, expected = server.pool.add(), server.pool.add(), server.layer(x)
    with torch.inference_mode():
        prompts = server.step({first: 300, second: 300}, x[:, :300].repeat(1, 2, 1))
    assert_same(prompts[:, 300:], expected[:, :300])
    assert_same(server.step({server.pool.fork(first): 100}, x[:, 300:]), expected[:, 300:])


def test_a_step_must_reach_every_cache(make_layer, states):
    server = Server(make_layer())
    other, sequence = LatentCache(pool=server.pool), server.pool.add()
    with pytest.raises(ValueError, match="2 caches, got one that missed 1"):
        server.step({sequence: 3}, states(1, 3))
    assert server.pool.length(sequence) == other.nbytes == 0


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (0, "count of new tokens"),
        (True, "count of new tokens"),
        (2.0, "must be a count"),
        ([], "from 1 to 1024 drafts"),
        ([-1] * 1025, "from 1 to 1024 drafts"),
        ([-1, 1], "got 1 for draft 1"),
        (torch.ones(2, 3).bool(), "must be square"),
        (torch.ones(2, 2).bool(), r"row 0 .* got \[0, 1\]"),
        (torch.tensor([[1, 0, 0], [1, 1, 0], [0, 1, 1]]).bool(), r"\[0, 1, 2\], got \[1, 2\]"),
        (1 << 24, "length of a sequence"),
        (3, r"as \[1, 3, hidden\]"),
    ],
)
def test_bad_steps_are_refused(make_layer, states, new, message):
    server = Server(make_layer())
    sequence = server.start(states(1, 5))
    with pytest.raises(ValueError, match=message):
        server.step({sequence: new}, states(1, 2))
    assert (server.pool.length(sequence), server.pool.free_tokens) == (5, 2048 - 64)


def test_misuse_is_refused(make_layer, states):
    server, x = Server(make_layer()), states(1, 2)
    pool, layer, cache = server.pool, server.layer, server.cache
    sequence, drafting, freed = server.start(x), pool.add(), pool.add()
    server.step({drafting: [-1, 0]}, x)
    pool.free(freed)

    def in_a_step(call):
        with pool.step({sequence: 2}):
            call()

    for call, message in [
        (lambda: pool.fork(freed), "not freed"),
        (lambda: pool.truncate(sequence, 3), "from 0 to 2"),
        (lambda: pool.accept(sequence, 0), "no drafts"),
        (lambda: pool.accept(drafting, 2), "from -1 to 1"),
        (lambda: pool.fork(drafting), "call accept first"),
        (lambda: server.step({}, x), "one or more sequences"),
        (lambda: layer(x, cache=cache), "inside `with pool.step"),
        (lambda: in_a_step(lambda: pool.free(sequence)), "while a step is open"),
        (lambda: in_a_step(lambda: layer(x, cache=cache, mask=torch.ones(1, 2).bool())), "leave out mask"),
        (lambda: in_a_step(lambda: layer.indexer(x, x[..., :32], cache=cache)), "another layer"),
        (lambda: cache.truncate(0), "truncate does not serve"),
        (lambda: cache.select([0]), "select does not serve"),
        (lambda: LatentCache(pool=pool), "before the first step"),
        (lambda: LatentCache(pool=SequencePool(1), capacity=9), "size of its own"),
        (lambda: KVCache(pool=64), "must be a SequencePool"),
        (lambda: SequencePool(0), "tokens must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert pool.length(sequence) == 2


def test_no_gradient_passes(make_layer, states):
    server = Server(make_layer().requires_grad_())
    y = server.step({server.pool.add(): 4}, states(1, 4))
    with pytest.raises(NotImplementedError, match="a pool's cache"):
        y.sum().backward()


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(make_layer, states):
    server, x = Server(make_layer("cuda")), states(1, 70, "cuda")
    first = server.start(x)
    steps = [
        {server.pool.fork(first): 62, server.pool.fork(first): TREE, server.pool.add(): 1} for _ in range(2)
    ]
    expected = server.step(steps[0], x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = server.step(steps[1], x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(found, expected)
