"""The steps that the plugin calls, on vLLM's page layout and metadata. These tests need no vLLM."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch

from bench import engine
from bench.case import OURS
from bench.engine import Metadata, allocate
from sparse_attn import Buffers, GrowingPlanner, SparseMLAConfig
from sparse_attn.gates import GateSpec, KeysGate, MeanGate, MLPGate, Threshold
from sparse_attn.modules import GQAAttention, Indexer
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import GatedIndexerSelector, GateSelector, SlidingWindow
from sparse_attn.vllm.planner import EnginePlanner
from sparse_attn.vllm.steps import WORKING_BYTES, AttentionStep, IndexerStep

LENGTH, WIDTH, WINDOW = 700, 128, 100
SPEC = GateSpec(target="gqa", layers=(0,), heads=8, groups=2, head_dim=WIDTH, scale=WIDTH**-0.5)
INDEXED = SparseMLAConfig(hidden_size=64, q_lora_rank=32, index_topk=128)

# Each step lists a request, the tokens that it has before the step, and its new ones.
PREFILL = [
    [(0, 0, 150), (1, 0, 150), (2, 0, 1)],
    [(2, 1, 1), (1, 150, 41), (0, 150, 490)],
    [(0, 640, 1), (1, 191, 1), (2, 2, 598)],
]
DECODES = [[(0, 641, 1), (1, 192, 1), (2, 600, 1)], [(2, 601, 1)], [(1, 193, 1), (0, 642, 1)]]
DRAFTS = [
    [(0, 641, 3), (1, 192, 3), (2, 600, 3)],
    [(2, 601, 3)],
    [(1, 193, 3), (0, 644, 3)],
]  # some are rejected


class Attention:
    """A GQA layer's step, with three requests' tokens and what each gives when it runs alone."""

    def __init__(self, kind, kv_cache, device):
        torch.manual_seed(0)
        self.kind, self.device, self.heads = kind, device, SPEC.groups
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.tokens = torch.randn(3, LENGTH, 12, WIDTH).to(device, self.dtype)
        gates = {"keys": KeysGate(SPEC), "mlp": MLPGate(SPEC), "mean": MeanGate(SPEC, block_size=128)}
        self.gate = gates.get(kind, gates["keys"]).layer(0)
        self.step = AttentionStep(self.layer("auto"), kv_cache, scale=0.2)

    def layer(self, backend):
        selection = Threshold(0.9) if self.kind == "threshold" else 512 if self.kind == "mean" else 256
        selector = (
            SlidingWindow(WINDOW) if self.kind == "window" else GateSelector(self.gate, selection, backend)
        )
        return GQAAttention(SPEC.groups, WIDTH, selector, backend)

    def run(self, tokens, positions, batch, pages):
        q, keys, values = tokens.split([8, 2, 2], dim=1)
        out = torch.zeros_like(q)
        self.step.run(q, keys, values, batch, pages, out)
        return out

    def alone(self, tokens, backend):
        layer, planner, buffers = self.layer(backend), GrowingPlanner(), Buffers(kv_cache=self.step.kv_cache)
        batch = planner.plan((1, LENGTH), tokens.device).batch
        buffers.reserve(layer, planner, self.dtype, tokens.device)
        return layer.attend(*tokens.split([8, 2, 2], dim=1), batch, buffers, scale=0.2)

    def agree(self, found, expected):
        """In bfloat16, outputs of up to 4 round by 0.03."""
        return (found - expected).abs().amax(2).flatten() < (0.06 if found.is_cuda else 1e-4)


class Search:
    """The same for a gated indexer. Weights of whole numbers make its projections exact in any batch."""

    def __init__(self, kind, kv_cache, device):
        torch.manual_seed(0)
        self.kind, self.device, self.heads, self.dtype = kind, device, 1, torch.bfloat16
        self.tokens = torch.randint(-2, 3, (3, LENGTH, 96)).to(device, self.dtype) / 8
        self.gate, indexer = MLPGate(GateSpec.of(INDEXED)).layer(0), Indexer(INDEXED)
        for projection in (indexer.wq_b, indexer.wk, indexer.weights_proj):
            projection.weight.data.random_(-1, 2)
        indexer.to(device, self.dtype).requires_grad_(False)
        self.step = IndexerStep(indexer, GateSelector(self.gate, 320))
        self.rope = torch.cat(Rotation.at(torch.arange(LENGTH, device=device), INDEXED).tables(), dim=1)

    def run(self, tokens, positions, batch, pages, queries=None):
        out = torch.zeros(len(tokens), INDEXED.index_topk, dtype=torch.int32, device=self.device)
        self.step.run(
            *tokens.split([64, 32], dim=1), self.rope[positions], batch, pages, out=out, queries=queries
        )
        return out

    def alone(self, tokens, backend):
        """One sequence's pages are in order, so its slots are its columns."""
        indexer, planner, buffers = copy.deepcopy(self.step.indexer), GrowingPlanner(), Buffers()
        indexer.backend = indexer.selector.backend = backend
        selector = indexer.selector = GatedIndexerSelector(
            indexer.selector, GateSelector(self.gate, 320, backend)
        )
        batch = planner.plan((1, LENGTH), self.device).batch
        buffers.reserve(indexer, planner, self.dtype, self.device)
        rotation = Rotation.at(batch.positions, INDEXED)
        index = indexer.prepare(
            LayerInputs(*tokens.split([64, 32], dim=1), rotation, batch, buffers), True, True
        )
        state = index, selector.gate.update(index, batch, buffers)
        return selector.choose(tokens, state, batch, batch.groups[0], buffers).slots

    def agree(self, found, expected):
        listed = (found[:, :, None] == expected[:, None]).any(2)
        return (listed & ((found < 0) == (expected < 0))).flatten()


class Engine:
    """Keeps vLLM's side of a layer: shuffled pages full of NaN, with page 0 for what no query may read."""

    def __init__(self, layer):
        self.layer, device = layer, layer.device
        self.table = (1 + torch.randperm(36)).view(3, 12).int().to(device)
        self.pages = allocate(37, layer.heads, layer.step.cache_spec(layer.dtype, device), device)
        self.planner = EnginePlanner(1024, device)
        self.found, self.places = [], []

    def prepare(self, step, rows=0):
        """Return a step's tokens, positions and metadata, padded to ``rows`` requests or by two tokens."""
        requests, pasts, new = map(list, zip(*step, strict=True))
        spare = max(0, rows - len(step))
        table = torch.cat([self.table[requests], self.table.new_zeros(spare, 12)])
        if self.layer.kind == "window":  # vLLM frees the pages that have left the window
            for row, past in zip(table, pasts, strict=False):
                row[: max(0, past + 1 - WINDOW) // 64] = 0
        lengths = [past + count for _, past, count in step]
        padding = spare * new[0] if rows else 2
        metadata = Metadata.of(new + [0] * spare, lengths + [0] * spare, table, padding)
        places = torch.tensor([(request, past + n) for request, past, count in step for n in range(count)])
        self.places.append(places)
        places = torch.cat([places, places.new_zeros(padding, 2)]).to(table.device)
        return self.layer.tokens[places[:, 0], places[:, 1]], places[:, 1], metadata

    def run(self, step, optimism=0):
        tokens, positions, metadata = self.prepare(step)
        metadata.seq_lens_cpu_upper_bound += optimism
        self.keep(self.layer.run(tokens, positions, self.planner.plan(metadata), self.pages))

    def keep(self, out):
        assert out.isfinite().all()
        self.found.append(out[: len(self.places[-1])].clone())

    def check(self):
        """Kernels sum in another order than the reference, which flips a few near ties in a selection."""
        found, (requests, columns) = torch.cat(self.found), torch.cat(self.places).T
        for backend, least in {"auto": 1.0, "reference": 0.98}.items() if found.is_cuda else [("auto", 1.0)]:
            expected = torch.stack([self.layer.alone(tokens, backend) for tokens in self.layer.tokens])
            assert self.layer.agree(found, expected[requests, columns]).double().mean() >= least, backend


LAYERS = pytest.mark.parametrize(
    ("make", "kind", "kv_cache"),
    [
        (Attention, "keys", "auto"),
        (Attention, "keys", "fp8"),
        (Attention, "threshold", "auto"),
        (Attention, "mlp", "auto"),
        (Attention, "mean", "auto"),
        (Attention, "window", "auto"),
        (Search, "indexer", "auto"),
    ],
)


@LAYERS
def test_mixed_steps_give_each_request_what_it_gets_alone(make, kind, kv_cache, device):
    served = Engine(make(kind, kv_cache, device))
    for step in PREFILL:
        served.run(step)
    for step in DRAFTS:
        served.run(step, optimism=2)
    served.check()


@LAYERS
@pytest.mark.parametrize("steps", [DECODES, DRAFTS], ids=["decodes", "drafts"])
def test_one_graph_serves_changing_batches(make, kind, kv_cache, steps, device):
    """A CPU has no graphs, so there the captured batch is run again."""
    served, new = Engine(make(kind, kv_cache, device)), steps[0][0][2]
    tokens, positions, fixed = served.prepare([(0, 0, new)] * 4, rows=4)
    fixed.slot_mapping.fill_(-1)  # as in vLLM's dummy step
    served.places.clear()
    batch = served.planner.plan_for_graph(fixed)

    def run():
        return served.layer.run(tokens, positions, batch, served.pages)

    out = run()
    if out.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = run()
    for step in PREFILL:
        served.run(step)
    for step in steps:
        own_tokens, own_positions, metadata = served.prepare(step, rows=4)
        tokens.copy_(own_tokens)
        positions.copy_(own_positions)
        fixed.block_table_tensor.copy_(metadata.block_table_tensor)
        fixed.slot_mapping.copy_(metadata.slot_mapping)
        served.planner.plan(metadata)
        if out.is_cuda:
            graph.replay()
        else:
            out = run()
        served.keep(out)
    served.check()


@pytest.mark.parametrize(("make", "kind"), [(Attention, "keys"), (Search, "indexer")])
def test_a_shared_prefix_brings_its_codes(make, kind, device):
    served = Engine(make(kind, "auto", device))
    served.layer.tokens[1, :576] = served.layer.tokens[0, :576]
    served.table[1, :9] = served.table[0, :9]
    served.run([(0, 0, 600)])
    served.run([(0, 600, 1), (1, 576, 100)])
    served.check()


def test_a_ranks_share_of_the_queries_gets_their_lists(device):
    served = Engine(Search("indexer", "auto", device))
    tokens, positions, metadata = served.prepare([(2, 0, 1), (0, 0, 400), (1, 0, 400)])
    inputs = tokens, positions, served.planner.plan(metadata), served.pages
    queries = np.r_[0, 1:20, 350:420, 700:701, 760:801]  # one run passes from a request to the next
    share = served.layer.run(*inputs, queries)
    assert torch.equal(share[: len(queries)], served.layer.run(*inputs)[queries])
    assert (share[len(queries) :] == -1).all()


def test_pages_that_vllm_drops_are_freed():
    served = Engine(Attention("keys", "auto", torch.device("cpu")))
    served.run(PREFILL[0])
    storage = weakref.ref(served.pages.untyped_storage())
    del served.pages
    gc.collect()
    assert storage() is None


def test_pages_without_room_for_the_codes_are_refused():
    layer = Attention("keys", "auto", torch.device("cpu"))
    with pytest.raises(ValueError, match="139264 bytes for keys, values, codes, got 131072"):
        layer.step.buffers(torch.zeros(3, 2, 64, 2 * WIDTH), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (engine.attention, {"budget": Threshold(0.1)}),
        (engine.attention, {"budget": Threshold(0.1), "fp8": 1}),
        (engine.attention, {"budget": 4096, "fp8": 1}),
        (engine.indexer, {"candidates": 8192}),
    ],
)
def test_a_long_step_stays_within_the_memory_reserved_for_it(build, sizes):
    with torch.device("cuda"):
        contest = build("auto", batch=1, chunk=16384, keys=131072, **sizes)
    torch.cuda.reset_peak_memory_stats()
    before, outputs = torch.cuda.memory_allocated(), contest.ours()
    assert torch.cuda.max_memory_allocated() - before <= WORKING_BYTES
    contest.check(OURS, outputs)


@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (engine.attention, {"budget": 192}),
        (engine.indexer, {"candidates": 256, "index_topk": 64, "hidden_size": 64, "q_lora_rank": 32}),
    ],
)
def test_the_benchmarks_checks_pass_both_sides_and_refuse_swapped_rows(build, sizes):
    contest = build("auto", batch=2, chunk=5, keys=512, **sizes)
    (out,) = contest.ours()
    contest.check(OURS, (out,))
    contest.check(engine.POOL, contest.peers[engine.POOL]()())
    with pytest.raises(ValueError, match="wrong output"):
        contest.check(OURS, (out.roll(1, 0),))
