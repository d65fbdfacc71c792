"""Gated layers of the three families: GQA, MLA without an indexer, and MLA with one."""

import pytest
import torch

from sparse_attn import KVCache, LatentCache, SparseGQA, SparseGQAConfig, SparseMLA, ops
from sparse_attn.gates import BlockRange, FixedBudget, GateSpec, MeanGate, MLPGate, Phases, PlasGate
from sparse_attn.modules import layer as core
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import gate as gating

every_target = pytest.mark.parametrize("target", ["gqa", "mla", "indexer"])
every_kind = pytest.mark.parametrize("kind", [MLPGate, PlasGate, MeanGate])


@pytest.fixture
def chosen(monkeypatch):
    """The block lists of each call to the gate."""
    seen, select_blocks = [], gating.select_blocks

    def spy(*args, **kwargs):
        seen.append(select_blocks(*args, **kwargs))
        return seen[-1]

    monkeypatch.setattr(gating, "select_blocks", spy)
    return seen


def new_cache(target):
    return KVCache() if target == "gqa" else LatentCache()


def exact_gqa(layer, x, blocks=None, block_size=16, copies=None):
    """Float64 attention over one document ``x`` [seq, hidden], in ``blocks`` [seq, G or H, n] if given.

    ``copies`` [seq, G, seq] says how many times each key counts.
    """
    heads, position = layer.config.num_attention_heads, torch.arange(len(x))
    q, k, v = (
        (x.cpu().double() @ linear.weight.cpu().double().T).unflatten(1, (-1, 64))
        for linear in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    turn = torch.exp(1j * position[:, None, None] * 500000.0 ** (-torch.arange(32).double() / 32))
    q, k = (torch.complex(*part.chunk(2, -1)) * turn for part in (q, k))
    k, v = (part.repeat_interleave(heads // part.shape[1], 1) for part in (k, v))
    seen = (position <= position[:, None])[:, None]
    if blocks is not None:
        inside = (blocks.cpu()[..., None] == position // block_size).any(2)
        seen = seen & inside.repeat_interleave(heads // blocks.shape[1], 1)
    logits = torch.einsum("thd,shd->ths", q, k.conj()).real / 8
    if copies is not None:
        logits = logits + copies.log().repeat_interleave(heads // copies.shape[1], 1)
    weights = logits.masked_fill(~seen, -torch.inf).softmax(2)
    return torch.einsum("ths,shd->thd", weights, v).flatten(1) @ layer.o_proj.weight.cpu().double().T


def gate_inputs(layer, x, rows):
    """What docs/gates.md says that a gate sees."""
    rotation = Rotation.at(torch.arange(len(x)), layer.config)
    if isinstance(layer, SparseGQA):
        q, k = (project(x).unflatten(1, (-1, 64)) for project in (layer.q_proj, layer.k_proj))
        return rotation.apply(q, interleaved=False)[rows], rotation.apply(k, interleaved=False)
    if layer.indexer is not None:
        q, weights = layer.indexer.queries(x, layer.query_latent(x), rotation)
        return q[rows], layer.indexer.keys(x, rotation), weights[rows]
    nope, rope = layer.query_heads(layer.query_latent(x))
    absorbed = torch.einsum("thn,hnr->thr", nope, layer.kv_b_proj.weight.unflatten(0, (8, -1))[:, :16])
    q = torch.cat([absorbed, rotation.apply(rope, interleaved=True)], 2)
    return q[rows], layer.keys(layer.kv_a_proj_with_mqa(x), rotation)[:, None]


@pytest.mark.parametrize(("heads", "groups"), [(8, 8), (14, 2), (24, 4), (32, 1)])
def test_every_group_size_attends_to_its_blocks(
    make_gated, states, chosen, assert_same, device, heads, groups
):
    layer = make_gated(device=device, num_attention_heads=heads, num_key_value_heads=groups)
    x = states(1, 330, device)
    assert_same(layer(x)[0], exact_gqa(layer, x[0], chosen[0]))
    assert chosen[0].shape == (330, groups, 13)


@pytest.mark.parametrize(
    "selection",
    [BlockRange(2, 3), BlockRange(2, 3, tile_union=True, head_union=True), FixedBudget(512, shared=True)],
    ids=str,
)
def test_every_selection_is_attended_causally(make_gated, states, chosen, assert_same, device, selection):
    layer, x = make_gated(device=device, selection=selection), states(1, 600, device)
    assert_same(layer(x)[0], exact_gqa(layer, x[0], chosen[0]))


@pytest.mark.parametrize("length", [1, 15, 16, 17, 200])
def test_a_budget_that_covers_the_context_is_dense(make_gated, states, chosen, assert_same, device, length):
    layer, x, cache = make_gated(device=device, selection=1600), states(1, length + 3, device), KVCache()
    y = torch.cat([layer(part, cache=cache) for part in x.split([length, 2, 1], 1)], 1)
    assert_same(y[0], exact_gqa(layer, x[0]))
    assert not chosen


def test_a_plain_prompt_that_fits_takes_one_call_of_pytorchs_attention(
    make_gated, states, monkeypatch, assert_same
):
    layer, x = make_gated(), states(2, 200)
    monkeypatch.setattr(core, "CHUNK_TOKENS", 16)
    monkeypatch.delattr(ops, "block_sparse_attention")
    assert_same(layer(x)[1], exact_gqa(layer, x[1]))


def test_a_layer_without_a_gate_is_dense_across_padding(make_gated, states, assert_same, device):
    layer, x = make_gated(device=device), states(2, 300, device)
    dense = SparseGQA(layer.config).to(device).requires_grad_(False)
    dense.load_state_dict(layer.state_dict())
    y = dense(x, mask=torch.arange(300) >= torch.tensor([[0], [37]]))
    assert_same(y[0], exact_gqa(layer, x[0]))
    assert_same(y[1, 37:], exact_gqa(layer, x[1, 37:]))


def test_a_budget_of_one_block_keeps_the_own_block(make_gated, states, chosen, assert_same, device):
    layer, x = make_gated(device=device, selection=64, block_size=64), states(1, 192, device)
    assert_same(layer(x)[0, 129], exact_gqa(layer, x[0, 128:130])[1])  # RoPE is relative
    assert chosen[0][129].tolist() == [[2], [2]]


@every_target
@every_kind
def test_later_tokens_change_nothing(make_gated, states, chosen, assert_same, device, target, kind):
    layer, x = make_gated(target, device, 256, kind), states(1, 1024, device)
    before = layer(x)
    x[:, 650:] = 100 * states(1, 374, device, seed=2)
    assert_same(layer(x)[:, :650], before[:, :650])
    assert torch.equal(chosen[0][:-374], chosen[1][:-374]) and not torch.equal(*chosen)


@pytest.mark.parametrize(
    ("target", "kind"), [("gqa", MLPGate), ("gqa", PlasGate), ("mla", MLPGate), ("indexer", MLPGate)]
)
def test_packed_documents_have_blocks_of_their_own(
    make_gated, states, chosen, assert_same, device, target, kind
):
    layer, x = make_gated(target, device, 256, kind, block_size=32), states(1, 2048, device)
    packed = layer(x, position_ids=torch.cat([torch.arange(781), torch.arange(1267)])[None])
    assert (chosen[0][:781].max() + 1, chosen[0][781:].max() + 1) == (25, 40)
    assert_same(packed, torch.cat([layer(x[:, :781]), layer(x[:, 781:])], 1))


@every_target
@pytest.mark.parametrize("selection", [64, 128])
def test_a_restart_of_positions_opens_a_document(make_gated, states, assert_same, device, target, selection):
    layer, x = make_gated(target, device, selection), states(1, 128, device)
    y = layer(x, position_ids=torch.arange(128)[None] % 64)
    assert_same(y[:, 64], layer(x[:, 64:65])[:, 0])


@every_target
@every_kind
def test_decoding_agrees_with_one_prefill(make_gated, states, assert_same, device, target, kind):
    layer, x, cache = make_gated(target, device, kind=kind), states(2, 400, device), new_cache(target)
    mask = torch.arange(400) >= torch.tensor([[0], [21]])
    sizes = [150, *[1] * 20, 3, 207, *[1] * 20]  # blocks are finished by decoding, and scored later
    steps = zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True)
    y = torch.cat([layer(part, cache=cache, mask=real) for part, real in steps], 1)
    assert_same(y[:1], layer(x[:1]))
    assert_same(y[1:, 21:], layer(x[1:, 21:]))


@every_kind
@pytest.mark.parametrize("block_size", [16, 128])
def test_codes_follow_a_cropped_and_reordered_cache(make_gated, states, assert_same, kind, block_size):
    layer = make_gated(selection=192 + 2 * block_size + 64, kind=kind, block_size=block_size)
    x, other, cache = states(2, 900), states(3, 600, seed=2), KVCache()
    layer(x, cache=cache)
    cache.truncate(333)
    cache.select([1, 1, 0])
    assert_same(layer(other, cache=cache), layer(torch.cat([x[[1, 1, 0], :333], other], 1))[:, 333:])


@every_target
@every_kind
def test_cached_codes_choose_as_the_trained_forward_does(make_gated, states, chosen, target, kind):
    """Up to FP8's rounding. A gate that was shown other tensors would agree on about a seventh."""
    layer, x = make_gated(target, kind=kind, selection=256), states(1, 640)
    layer(x)
    gate = getattr(layer.selector, "gate", layer.selector).layer
    scores = gate(*gate_inputs(layer, x[0], slice(624, None))).unflatten(2, (40, -1)).amax(3)[..., :39]
    best = scores.softmax(2).unflatten(1, (chosen[0].shape[1], -1)).mean(2)[..., 4:32].topk(4).indices + 4
    assert (best[..., None] == chosen[0][-16:, :, None]).any(3).float().mean() > 0.85


def test_pooled_gates_read_an_fp8_cache(make_gated, states, chosen, device):
    layer, x = make_gated("mla", device, 256, MeanGate), states(1, 640, device)
    for kv_cache in ("auto", "fp8"):
        layer(x, cache=LatentCache(kv_cache))
    plain, packed = (blocks[-64:, 0, 4:8] for blocks in chosen)  # those that are not forced
    assert (plain[..., None] == packed[:, None]).any(2).float().mean() > 0.85


@pytest.mark.parametrize("target", ["mla", "indexer"])
def test_mla_attends_within_the_gates_blocks(make_gated, states, chosen, monkeypatch, device, target):
    attended, sparse_mla = [], ops.sparse_mla
    monkeypatch.setattr(
        ops, "sparse_mla", lambda *args, **options: attended.append(args[2]) or sparse_mla(*args, **options)
    )
    make_gated(target, device)(states(1, 400, device))
    for t in (0, 31, 207, 208, 399):
        picks = sorted(
            slot for slot in attended[0][t].tolist() if slot >= 0
        )  # with one row, slots are columns
        kept = [s for s in range(t + 1) if s // 16 in chosen[0][t, 0].tolist()]
        count = len(kept) if target == "mla" else min(32, t + 1)
        assert set(picks) <= set(kept) and len(set(picks)) == len(picks) == count


def test_candidates_that_cover_the_context_leave_the_indexer_alone(make_gated, make_layer, states):
    x = states(1, 300)
    ungated = make_layer(index_topk=32)(x)
    assert torch.equal(make_gated("indexer", selection=300)(x), ungated)
    gated = make_gated("indexer")(x)
    assert torch.equal(gated[:, :208], ungated[:, :208]) and not torch.equal(gated, ungated)


@every_target
@pytest.mark.parametrize("kind", [MLPGate, MeanGate])
def test_chunks_and_slices_of_a_padded_batch_change_nothing(
    make_gated, states, assert_same, monkeypatch, target, kind
):
    layer, x = make_gated(target, kind=kind), states(2, 600)
    mask = torch.arange(600) >= torch.tensor([[45], [0]])
    whole = layer(x, mask=mask)
    monkeypatch.setattr(core, "CHUNK_TOKENS", 512)
    monkeypatch.setattr("sparse_attn.gates.choosing.SCORES_AT_ONCE", 1)
    assert_same(layer(x, mask=mask), whole)


def test_the_phase_goes_by_the_call_and_not_the_chunk(make_gated, states, chosen, monkeypatch):
    layer, cache = make_gated(selection=Phases(prefill=192, decode=224)), KVCache()
    monkeypatch.setattr(core, "CHUNK_TOKENS", 256)
    layer(states(1, 257), cache=cache)
    layer(states(1, 1), cache=cache)
    assert [tuple(blocks.shape) for blocks in chosen] == [(256, 2, 12), (1, 2, 12), (1, 2, 14)]


def test_a_code_takes_its_width_in_bytes(make_gated, states):
    cache = KVCache()
    make_gated()(states(1, 128), cache=cache)
    assert cache.nbytes == 128 * 2 * (2 * 64 * 4 + 16)


@every_target
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_input(make_gated, states, target, shape):
    assert make_gated(target)(states(*shape)).shape == (*shape, 64)


def test_bad_arguments_are_refused(make_gated, make_layer, states):
    config, mla = make_gated().config, make_layer().config
    gate = MeanGate(GateSpec.of(config))
    for call, message in [
        (lambda: SparseGQAConfig(num_key_value_heads=5), "num_key_value_heads must divide"),
        (lambda: SparseGQAConfig(head_dim=63), "head_dim must be even"),
        (lambda: SparseGQA(config, selection=64), "selection needs a gate"),
        (lambda: SparseGQA(config, gate="mean"), "gate must be a Gate"),
        (lambda: SparseGQA(config, gate=gate, layer_idx=1), "layer_idx must be one of"),
        (lambda: SparseMLA(mla, gate=gate), "made for another model"),
        (lambda: make_gated("mla", selection=BlockRange(2, 3)), "needs a GQA model"),
        (lambda: make_gated()(states(1, 2), cache=LatentCache()), "cache must be a KVCache"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
