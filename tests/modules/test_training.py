"""Gradients of the layers, and the indexer's loss, against float64 attention under a dense mask."""

import copy
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from sparse_attn import KVCache, LatentCache, indexer_loss, ops, tie_indexer_loss
from sparse_attn.modules import layer as core
from sparse_attn.modules import mla

ROPE = {"rope_type": "default", "rope_theta": 100.0}


def rope(x, interleaved):
    pairs = x.shape[2] // 2
    turn = torch.exp(
        1j * torch.arange(len(x))[:, None, None] * 100 ** (-torch.arange(pairs).double() / pairs)
    )
    turned = torch.complex(*((x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, 2))) * turn
    return torch.cat([turned.real, turned.imag], 2)


def exact_mla(layer, x, seen):
    """Return the output for ``x`` [seq, hidden] under bool ``seen`` [seq, seq], and the indexer's loss."""
    q_latent = layer.q_a_layernorm(layer.q_a_proj(x))
    q = layer.q_b_proj(q_latent).unflatten(1, (8, 80))
    latent, k_rope = layer.kv_a_proj_with_mqa(x).split([512, 64], 1)
    k, v = layer.kv_b_proj(layer.kv_a_layernorm(latent)).unflatten(1, (8, 40)).split([16, 24], 2)
    q = torch.cat([q[..., :16], rope(q[..., 16:], True)], 2)
    k = torch.cat([k, rope(k_rope[:, None], True).expand(-1, 8, -1)], 2)
    p = (torch.einsum("thd,shd->hts", q, k) / math.sqrt(80)).masked_fill(~seen, -torch.inf).softmax(2)
    y = layer.o_proj(torch.einsum("hts,shd->thd", p, v).flatten(1))
    if (indexer := layer.indexer) is None:
        return y, 0
    x, target = x.detach(), p.detach().mean(0)
    q, k = indexer.wq_b(q_latent.detach()).unflatten(1, (16, 128)), indexer.k_norm(indexer.wk(x))[:, None]
    q, k = (torch.cat([rope(part[..., :64], False), part[..., 64:]], 2) for part in (q, k))
    scores = torch.einsum("th,ths->ts", indexer.weights_proj(x), (q @ k[:, 0].T).relu()) / math.sqrt(16 * 128)
    guess = scores.masked_fill(~seen, -torch.inf).log_softmax(1)
    return y, (target[seen] * (target[seen].log() - guess[seen])).sum() / (len(x) - 1)


def exact_gqa(layer, x, seen):
    """``seen`` is [groups, seq, seq]."""
    q, k, v = (project(x).unflatten(1, (-1, 64)) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
    logits = torch.einsum("tghd,sgd->ghts", rope(q, False).unflatten(1, (2, 2)), rope(k, False)) / 8
    p = logits.masked_fill(~seen[:, None], -torch.inf).softmax(3)
    return layer.o_proj(torch.einsum("ghts,sgd->tghd", p, v).flatten(1)), 0


@pytest.fixture
def seen(monkeypatch):
    """Return the mask that the last call, of one plain row, attended under."""
    calls, sparse_mla, block_sparse = [], ops.sparse_mla, ops.block_sparse_attention

    def tokens(q, kv, indices, *args, **options):
        calls.append((indices[:, None].cpu(), 1))
        return sparse_mla(q, kv, indices, *args, **options)

    def blocks(q, keys, values, listed, size, **options):
        calls.append((listed.cpu(), size))
        return block_sparse(q, keys, values, listed, size, **options)

    def mask(seq):
        rows = torch.cat([(ids[..., None] == torch.arange(seq) // size).any(2) for ids, size in calls])
        dense_head = rows.new_ones(seq - len(rows), *rows.shape[1:])
        return torch.cat([dense_head, rows]).transpose(0, 1).tril()

    monkeypatch.setattr(ops, "sparse_mla", tokens)
    monkeypatch.setattr(ops, "block_sparse_attention", blocks)
    return mask


def gradients(layer, loss, *inputs):
    leaves = {name: weight for name, weight in layer.named_parameters() if weight.requires_grad}
    leaves |= {f"input {number}": x for number, x in enumerate(inputs)}
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def assert_near(actual, expected):
    """On the CPU the error is float32's. On CUDA every operand of attention is bfloat16, with 8 bits.

    The indexer's gradient is a difference of two such distributions, through ReLUs that rounding can flip.
    """
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        exact = expected[name].cpu().double()
        error = (value.cpu().double() - exact).norm() / exact.norm()
        assert error < ((0.1 if "indexer" in name else 0.03) if value.is_cuda else 1e-4), name


def check_against_float64(layer, x, seen):
    twin, exact_x = copy.deepcopy(layer).cpu().double(), x[0].cpu().double().requires_grad_(x.requires_grad)
    push = torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(2)) / x.shape[1]
    actual = gradients(layer, (layer(x) * push.to(x)).sum(), *[x][: x.requires_grad])
    mask = seen(x.shape[1])
    y, kl = exact_gqa(twin, exact_x, mask) if hasattr(twin, "k_proj") else exact_mla(twin, exact_x, mask[0])
    expected = gradients(twin, (y * push).sum() + kl, *[exact_x][: x.requires_grad])
    assert_near({name: value.squeeze(0) for name, value in actual.items()}, expected)
    if kl:
        assert_near({"loss": indexer_loss(layer)}, {"loss": kl.detach()})
    return mask


@pytest.mark.parametrize("learner", ["", "indexer"])  # with the rest frozen, CUDA stores latents by a kernel
@pytest.mark.parametrize(("budget", "seq"), [(4, 131), (128, 140), (128, 70)])  # sparse, both, and dense
def test_mla_and_its_indexer_learn_from_their_own_losses(
    make_layer, states, seen, monkeypatch, device, budget, seq, learner
):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 50 if budget == 4 else 128)
    monkeypatch.setattr(mla, "DENSE_FROM", 64)
    layer = make_layer(device, index_topk=budget, rope_parameters=ROPE)
    layer.get_submodule(learner).requires_grad_()
    x = states(1, seq, device).requires_grad_(not learner)
    check_against_float64(layer, x, seen if seq > budget else lambda _: torch.ones(1, seq, seq).tril().bool())


@pytest.mark.parametrize("target", ["gqa", "mla", "indexer"])
def test_gated_layers_are_differentiable(make_gated, states, seen, monkeypatch, device, target):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 128)
    layer = make_gated(target, device, rope_parameters=ROPE).requires_grad_()
    mask = check_against_float64(layer, states(1, 270, device).requires_grad_(), seen)
    assert mask[:, -1].sum(1).max() <= 208


def test_only_the_queries_may_learn(make_gated, states, seen, monkeypatch, device):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 128)
    layer = make_gated("gqa", device, rope_parameters=ROPE)
    layer.q_proj.requires_grad_()
    check_against_float64(layer, states(1, 270, device), seen)


@pytest.mark.parametrize("target", ["gqa", "indexer"])
@pytest.mark.parametrize("real", [[0, 1, 2, 3, 4], [3, 4, 5, 6, 7], [1, 2, 7, 9, 15]])
def test_padding_changes_no_loss_and_no_gradient(
    make_layer, make_gated, states, monkeypatch, device, target, real
):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 6)  # later tokens take the slots of earlier chunks' padding
    layer = (make_gated("gqa", device) if target == "gqa" else make_layer(device)).requires_grad_()
    x = states(2, 8 if max(real) < 8 else 16, device).requires_grad_()
    mask = torch.zeros(x.shape[:2], dtype=torch.bool, device=device)
    mask[1, real] = True
    expected, loss = gradients(layer, layer(x[1:, real]).square().sum(), x), indexer_loss(layer)
    actual = gradients(layer, layer(x, mask=mask)[mask].square().sum(), x)
    assert_near(actual, expected)
    assert not actual["input 0"][~mask].any()
    if target == "indexer":
        assert_near({"loss": indexer_loss(layer)}, {"loss": loss})


def test_a_batch_of_padding_has_no_loss(make_layer, states, device):
    layer, x = make_layer(device).requires_grad_(), states(2, 8, device)
    found = gradients(layer, layer(x, mask=torch.zeros(2, 8, dtype=torch.bool)).sum())
    assert indexer_loss(layer) == 0
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.filterwarnings("ignore:Mismatch dtype")  # torch's RMSNorm, about its float32 weight
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_reaches_every_weight(make_layer, states, monkeypatch, device, dtype):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 16)
    layer, x = make_layer(device, index_topk=65).requires_grad_(), states(1, 40, device)
    expected = gradients(layer, layer(x).square().sum())
    with torch.autocast(device.type, dtype):
        loss = layer(x).float().square().sum()
    tie_indexer_loss(layer, loss)
    for name, gradient in gradients(layer, 16 * loss).items():  # every product has 16-bit operands
        assert (gradient / 16 - expected[name]).norm() < 0.15 * expected[name].norm(), name


def test_the_indexers_loss_is_scaled_with_the_loss_it_is_tied_to(make_layer, states):
    layer, x = make_layer().requires_grad_(), states(1, 12)
    plain = gradients(layer, layer(x).sum())
    loss = checkpoint(layer, x, use_reentrant=False).sum()
    tie_indexer_loss(layer, loss, weight=9)
    tie_indexer_loss(layer, loss, weight=0.5)
    layer(x.flip(1))  # a later pass has a loss of its own
    loss *= 8
    assert_near(gradients(layer, loss), {n: (4 if "indexer" in n else 8) * g for n, g in plain.items()})
    with pytest.raises(ValueError, match="loss must be a tensor of one number"):
        tie_indexer_loss(layer, layer(x))
    with pytest.raises(ValueError, match="model must be a model"):
        indexer_loss(loss)


def test_an_indexer_that_does_not_learn_costs_nothing(make_layer, states, monkeypatch):
    layer, x, cache = make_layer().requires_grad_(), states(1, 12), LatentCache()
    layer(x, cache=cache)
    assert indexer_loss(copy.deepcopy(layer)) > 0
    monkeypatch.setattr(layer.indexer, "keys", None)
    with torch.no_grad():
        layer(x)
    assert indexer_loss(layer) > 0
    layer(x, cache=cache)
    assert indexer_loss(layer) is None
    layer.eval()(x)
    layer.indexer.requires_grad_(False)
    layer.train()(x).sum().backward()
    assert indexer_loss(layer) is None


@pytest.mark.parametrize("capacity", [None, 100])
def test_gradients_pass_through_a_cache(make_gated, states, device, capacity):
    layer, x = make_gated("gqa", device).requires_grad_(), states(2, 70, device).requires_grad_()
    cache = KVCache(capacity=capacity)
    for _ in range(2):
        cache.truncate(0)
        y = torch.cat([layer(part, cache=cache) for part in x.split([60, 1, 9], 1)], 1)
        assert_near(gradients(layer, y.square().sum(), x), gradients(layer, layer(x).square().sum(), x))


def test_backward_refuses_a_cache_whose_tokens_were_replaced(make_gated, states, monkeypatch):
    layer, x, cache = make_gated().requires_grad_(), states(1, 12), KVCache()
    monkeypatch.setattr(ops, "block_sparse_attention", lambda q, keys, *_, **__: [q * keys.square().sum()])
    y = layer(x, cache=cache, mask=torch.arange(12)[None] > 0)
    cache.truncate(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class LargeResults(TorchDispatchMode):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.count += getattr(result, "shape", None) == self.shape
        return result


def test_chunks_share_one_pool_and_make_no_whole_gradients(make_layer, states, monkeypatch):
    layer, x, pools, sparse_mla = (
        make_layer().requires_grad_(),
        states(1, 60).requires_grad_(),
        [],
        ops.sparse_mla,
    )
    monkeypatch.setattr(core, "CHUNK_TOKENS", 6)
    monkeypatch.setattr(
        ops, "sparse_mla", lambda q, kv, *a, **k: pools.append(kv) or sparse_mla(q, kv, *a, **k)
    )
    loss = layer(x).sum()
    assert len(pools) == 10
    assert len({(pool.data_ptr(), pool._version) for pool in pools}) == 1
    with LargeResults(x.shape) as large:
        loss.backward()
    assert large.count < 5


@pytest.mark.parametrize("learner", ["q_proj", ""])
def test_no_chunk_spoils_what_an_earlier_one_saved(make_gated, states, monkeypatch, learner):
    """The kernels save the pool itself, as this stand-in does, where the reference saves copies of rows."""
    monkeypatch.setattr(core, "CHUNK_TOKENS", 4)
    monkeypatch.setattr(ops, "block_sparse_attention", lambda q, keys, *_, **__: [q * keys[0, 0, 0]])
    layer = make_gated()
    layer.get_submodule(learner).requires_grad_()
    layer(states(1, 12), mask=torch.arange(12)[None] < 11).sum().backward()
    assert layer.q_proj.weight.grad.any()


@pytest.mark.parametrize("target", ["gqa", "mla"])
def test_every_weight_gets_its_gradient_under_torch_compile(make_gated, states, device, target):
    layer, x = make_gated(target, device).requires_grad_(), states(1, 70, device)
    mask = torch.arange(70, device=device)[None] > 2
    torch.compiler.reset()
    found, expected = (
        gradients(layer, call(x, mask=mask).square().sum())
        for call in (torch.compile(layer, backend="aot_eager"), layer)
    )
    assert_near(found, expected)


def test_a_tie_holds_under_torch_compile(make_layer, states):
    layer, x = make_layer().requires_grad_(), states(1, 12)
    loss = torch.compile(layer, backend="eager")(x).sum()
    tie_indexer_loss(layer, loss)
    assert_near(gradients(layer, 4 * loss), {n: 4 * g for n, g in gradients(layer, layer(x).sum()).items()})
