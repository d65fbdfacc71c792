"""Random use of a ``ModelRunner`` whose model forgets: sliding windows, tails of pooled keys, linear layers.

The oracle is one plain pass over each sequence's whole text.
"""

import copy
import gc
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from sparse_attn import PoolFullError, SequencePool, sparsify
from sparse_attn.cache import Buffers
from sparse_attn.hf import ModelRunner, cache_bytes, linear
from tests.hf import test_families as dense
from tests.hf import test_sparse_families as sparse

SPARE, CHUNK, MOST_SEQUENCES, LONGEST = 8, 128, 5, 300
HYBRIDS = {
    "qwen3_next": lambda device: dense.make("qwen3_next", device),
    "glm5_next": lambda device: sparse.make("glm5_next", device, **sparse.HYBRID | sparse.FULL),
    "qwen4_exp": lambda device: sparse.make(
        "qwen4_exp", device, **sparse.QWEN_HYBRID | sparse.NGRAMS | sparse.FULL
    ),
}
AROUND = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
OTHER_HYBRIDS = {
    "olmo_hybrid": dense.HYBRID | AROUND,  # whose oldest release asks the last layer if there is a state
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(autouse=True)
def _small_rooms(monkeypatch):
    """A CPU runs the graph's padded batch too, eagerly."""
    monkeypatch.setattr("sparse_attn.hf.ring.SPARE_TOKENS", SPARE)
    monkeypatch.setattr("sparse_attn.hf.forward.CHUNK_TOKENS", CHUNK)
    monkeypatch.setattr("sparse_attn.hf.runner.can_replay", lambda model: True)


class Machine:
    def __init__(self, model, oracle):
        self.model, self.oracle, self.pool = model, oracle, SequencePool(22 * 64)
        self.runner, self.random = ModelRunner(model, self.pool, max_sequences=2), random.Random(0)
        self.texts, self.logits = {}, {}  # by sequence; by the text that they follow
        self.seen = Counter()

    def add(self, _):
        if len(self.texts) < MOST_SEQUENCES:
            self.texts[self.pool.add()] = ()

    def fork(self, sequence):
        if len(self.texts) < MOST_SEQUENCES:
            self.texts[self.pool.fork(sequence)] = self.texts[sequence]

    def free(self, sequence):
        self.pool.free(sequence)
        del self.texts[sequence]

    def truncate(self, sequence):
        length = max(0, len(self.texts[sequence]) - self.random.choice([1, 5, 40, 170]))
        try:
            self.pool.truncate(sequence, length)
        except ValueError as error:
            assert "fork" in str(error)
            self.seen["refused"] += 1
            return
        self.seen["truncated"] += length > 0
        self.texts[sequence] = self.texts[sequence][:length]

    def step(self, _):
        chosen = self.random.sample(list(self.texts), self.random.randint(1, min(3, len(self.texts))))
        trees = {s: self.tree() for s in chosen if self.random.random() < 0.2}
        new = {s: self.draw(len(trees[s]) if s in trees else self.count(s)) for s in chosen}
        try:
            rows = iter(self.runner.step(new, trees))
        except PoolFullError:
            return self.free(chosen[0])
        for sequence, ids in new.items():
            paths = {-1: self.texts[sequence]}
            for draft, parent in enumerate(trees.get(sequence, [])):
                paths[draft] = (*paths[parent], ids[draft])
            if sequence in trees:
                draft = self.random.choice(list(paths))
                self.pool.accept(sequence, draft)
                self.texts[sequence], row = paths[draft], [next(rows) for _ in ids][draft]
                self.logits |= {paths[draft]: row} if draft >= 0 else {}
            else:
                self.texts[sequence] += tuple(ids)
                self.logits[self.texts[sequence]] = next(rows)

    def fail(self, sequence):
        """Write NaN for two passes, and raise at the end of the second."""
        embed, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        results = [torch.zeros(1, 1, 96), KeyboardInterrupt]
        with (
            mock.patch.object(embed, "forward", lambda ids: embed.weight[ids] * torch.nan),
            mock.patch.object(head, "forward", side_effect=results),
            pytest.raises((KeyboardInterrupt, PoolFullError)),
        ):
            self.runner.step({sequence: self.draw(CHUNK + 2)})

    def tree(self):
        return [self.random.randint(-1, draft - 1) for draft in range(self.random.randint(1, 4))]

    def count(self, sequence):
        return self.random.choice([1, 1, 1, 1, 2, 2, 61, 150]) if len(self.texts[sequence]) < LONGEST else 1

    def draw(self, count):
        return [self.random.randrange(1, 96) for _ in range(count)]

    def run(self, changes):
        actions = [self.add, self.fork, self.truncate, self.free, self.fail, self.step]
        for action in self.random.choices(actions, [1, 2, 2.5, 0.7, 0.5, 7], k=changes):
            action(self.random.choice(list(self.texts))) if self.texts else self.add(None)
            assert all(self.pool.length(sequence) == len(text) for sequence, text in self.texts.items())

    def compare(self):
        found, expected = [], []
        while self.logits:
            whole = max(self.logits, key=len)
            logits = self.oracle(torch.tensor([whole], device=self.model.device), use_cache=False).logits[0]
            for text in [text for text in self.logits if whole[: len(text)] == text]:
                found.append(self.logits.pop(text))
                expected.append(logits[len(text) - 1])
        assert len(found) > 40
        sparse.assert_near(torch.stack(found), torch.stack(expected))


def window_pages(runner):
    return max(window.pages for window in runner.cache.rings.values())


@pytest.mark.filterwarnings("error:decoding without a CUDA graph")
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v4", "dots3_note", "kolibri1_1"])
def test_windows_lose_no_token_that_is_needed(monkeypatch, device, name):
    monkeypatch.setattr("sparse_attn.hf.models.kolibri1_1.nvfp4", torch.Tensor.detach)
    if name == "gpt_oss":
        oracle = dense.make(name, device)
        model = dense.with_budget(copy.deepcopy(oracle), 1024)
    else:
        model = oracle = sparse.steady(name, device)
    machine = Machine(model, oracle)
    before = window_pages(machine.runner)
    machine.run(100)
    machine.compare()
    assert machine.seen["truncated"] > 2 and machine.seen["refused"]
    assert before < window_pages(machine.runner) < machine.pool.pages


@pytest.mark.filterwarnings("error:decoding without a CUDA graph")
@pytest.mark.parametrize("name", HYBRIDS)
def test_each_sequence_has_the_linear_state_of_the_stock_model(device, name):
    stock = HYBRIDS[name](device)
    model = copy.deepcopy(stock)
    machine = Machine(dense.with_budget(model, 1024), stock)
    before = len(machine.runner.cache.linear.places)
    machine.run(80)
    machine.compare()
    assert machine.seen["refused"] and not machine.seen["truncated"]
    assert before < len(machine.runner.cache.linear.places) < 30


@pytest.mark.parametrize("name", OTHER_HYBRIDS)
def test_other_kinds_of_state_go_on_by_one_token_or_many(tokens, name):
    stock, ids = dense.make(name, **OTHER_HYBRIDS[name]), tokens(2, 30)
    expected, pool = stock(ids, use_cache=False).logits, SequencePool(256)
    runner, a, b = ModelRunner(dense.with_budget(stock, 512), pool), pool.add(), pool.add()
    for stop_a, stop_b in [(1, 9), (2, 10), (12, 12), (13, 13), (30, 14)]:
        found = runner.step({a: ids[0, pool.length(a) : stop_a], b: ids[1, pool.length(b) : stop_b]})
        dense.assert_near(found, expected[[0, 1], [stop_a - 1, stop_b - 1]])


@pytest.mark.filterwarnings("error:decoding without a CUDA graph")
@pytest.mark.parametrize(
    ("name", "kind", "owner", "allocation"),
    [
        ("gpt_oss", "sliding_attention", Buffers, "rebuild"),
        ("qwen3_next", "linear_attention", linear, "_resized"),
    ],
)
def test_no_graph_outlives_a_growth_that_ran_out_of_memory(tokens, device, name, kind, owner, allocation):
    stock = dense.make(name, device, num_hidden_layers=3, layer_types=[kind, kind, "full_attention"])
    ids, pool = tokens(1, 20, device), SequencePool(2048)
    expected = stock(ids, use_cache=False).logits[0]
    runner, sequence = ModelRunner(dense.with_budget(stock, 1024), pool, max_sequences=2), pool.add()
    found = [runner.step({sequence: part}) for part in ids[0, :13].split([9, 1, 1, 1, 1])]
    graph, allocate, second = runner._graph, getattr(owner, allocation), iter([False, True])

    def runs_out(*args):
        if next(second):
            raise torch.OutOfMemoryError
        return allocate(*args)

    with mock.patch.object(owner, allocation, runs_out), pytest.raises(torch.OutOfMemoryError):
        runner.step({pool.add(): [1] for _ in range(20)})
    found += [runner.step({sequence: part}) for part in ids[0, 13:].split([1, 1, 1, 1, 1, 2])]
    dense.assert_near(torch.cat(found), expected[[*range(8, 18), 19]])
    assert runner._graph is not graph and runner._graph.captured == ids.is_cuda


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v4"])
def test_a_long_sequence_costs_about_what_it_does_in_generate(tokens, name):
    fields = {"layer_types": ["sliding_attention"] * 2}
    model = sparsify(dense.make(name, **fields) if name == "gemma2" else sparse.make(name))
    ids, pool, cache = tokens(1, 1280), SequencePool(1280), DynamicCache(config=model.config)
    runner, sequence = ModelRunner(model, pool, max_sequences=1), pool.add()
    runner.step({sequence: ids[0]})
    with torch.no_grad():
        sparse.cached(model, ids, cache)
    assert runner.cache.nbytes <= 1.1 * cache_bytes(cache)

    with pytest.raises(ValueError, match="those before token 900 are gone"):
        pool.truncate(sequence, 900)
    pool.truncate(sequence, 1280 - SPARE)
    pool.truncate(sequence, 0)


def test_linear_layers_go_on_in_any_mode_and_are_stock_again_outside_a_step(tokens):
    stock, ids = HYBRIDS["qwen3_next"]("cpu"), tokens(1, 9)
    model, pool, expected = dense.with_budget(copy.deepcopy(stock), 512), SequencePool(256), stock(ids).logits
    runner, sequence = ModelRunner(model, pool), pool.add()
    with torch.inference_mode():
        runner.step({sequence: ids[0, :5]})
    dense.assert_near(runner.step({sequence: ids[0, 5:]}), expected[:, -1])
    dense.assert_near(model(ids).logits, expected)


def test_a_new_runner_takes_over_an_emptied_pool():
    model, pool = sparsify(dense.make("gemma2")), SequencePool(256)
    gc.disable()
    try:
        for _ in range(2):
            runner, sequence = ModelRunner(model, pool), pool.add()
            runner.step({sequence: [1, 2]})
            assert pool.length(sequence) == 2
            pool.free(sequence)
    finally:
        gc.enable()


def test_a_model_whose_scan_starts_anew_reads_a_prompt_whole_and_has_no_pool(tokens):
    stock = dense.make(
        "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=2, use_mamba_kernels=False
    )
    model, ids = dense.with_budget(copy.deepcopy(stock), 512), tokens(1, CHUNK + 9)
    with torch.no_grad():
        dense.assert_near(model(ids, use_cache=True).logits, stock(ids).logits)
    with pytest.raises(ValueError, match="go on from a cached state"):
        ModelRunner(model, SequencePool(64))
