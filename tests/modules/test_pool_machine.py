"""Thousands of random changes to a pool, against each sequence's whole text run alone, from nothing."""

import random
from collections import Counter

import pytest
import torch

from sparse_attn import KVCache, LatentCache, PoolFullError, SequencePool
from sparse_attn.gates import MeanGate, MLPGate

POOL, MOST_SEQUENCES, LONGEST = 14 * 64, 6, 330


class Machine:
    def __init__(self, layer, make_cache):
        self.layer, self.make_cache, self.pool = layer, make_cache, SequencePool(POOL)
        self.cache, self.random = make_cache(pool=self.pool), random.Random(0)
        self.texts, self.seen = {}, Counter()
        self.like = next(layer.parameters())

    def draw(self, count):
        return torch.randn(count, 64).to(self.like)

    def add(self, _):
        if len(self.texts) < MOST_SEQUENCES:
            self.texts[self.pool.add()] = self.draw(0)

    def fork(self, sequence):
        if len(self.texts) < MOST_SEQUENCES:
            self.texts[self.pool.fork(sequence)] = self.texts[sequence]

    def truncate(self, sequence):
        length = max(0, len(self.texts[sequence]) - self.random.choice([0, 1, 3, 20, 64, 150]))
        self.pool.truncate(sequence, length)
        self.texts[sequence] = self.texts[sequence][:length]

    def free(self, sequence):
        self.pool.free(sequence)
        del self.texts[sequence]

    def step(self, _):
        chosen = self.random.sample(list(self.texts), self.random.randint(1, min(3, len(self.texts))))
        new = {sequence: self.choose_new(sequence) for sequence in chosen}
        inputs = [self.draw(n if isinstance(n, int) else len(n)) for n in new.values()]
        fails = self.random.random() < 0.1
        try:
            with self.pool.step(new):
                outputs = self.layer(torch.cat(inputs)[None] + (torch.nan if fails else 0), cache=self.cache)[
                    0
                ]
                if fails:
                    raise KeyboardInterrupt
        except (PoolFullError, KeyboardInterrupt) as error:
            self.seen[type(error)] += 1
            return
        for sequence, x, y in zip(new, inputs, outputs.split([len(x) for x in inputs]), strict=True):
            if isinstance(new[sequence], list):
                x, y = self.accept(sequence, new[sequence], x, y)
            self.texts[sequence] = text = torch.cat([self.texts[sequence], x])
            if len(x):
                alone = self.layer(text[None], cache=self.make_cache())[0, -len(x) :]
                self.seen["outputs"] += len(x)
                self.seen["wrong"] += int(
                    (~((y - alone).abs() <= (0.04 if y.is_cuda else 1e-5)).all(1)).sum()
                )

    def choose_new(self, sequence):
        if self.random.random() < 0.25:
            return [self.random.randint(-1, draft - 1) for draft in range(self.random.randint(1, 5))]
        return self.random.choice([1, 1, 1, 2, 17, 64, 100]) if len(self.texts[sequence]) < LONGEST else 1

    def accept(self, sequence, parents, x, y):
        path, draft = [], self.random.randint(-1, len(parents) - 1)
        self.pool.accept(sequence, draft)
        while draft >= 0:
            path, draft = [draft, *path], parents[draft]
        return x[path], y[path]

    def run(self, changes):
        actions = [self.add, self.fork, self.truncate, self.free, self.step]
        for action in self.random.choices(actions, [1, 2, 3, 1.5, 4], k=changes):
            action(self.random.choice(list(self.texts))) if self.texts else self.add(None)
            assert all(self.pool.length(sequence) == len(text) for sequence, text in self.texts.items())
            pages = [-(-len(text) // 64) for text in self.texts.values()]
            assert max(pages, default=0) <= (POOL - self.pool.free_tokens) // 64 <= sum(pages)
        for sequence in list(self.texts):
            self.free(sequence)


@pytest.mark.parametrize(
    ("target", "kind", "options"),
    [("indexer", MLPGate, {"offload": True}), ("gqa", MeanGate, {"kv_cache": "fp8"})],
)
@pytest.mark.slow
def test_every_output_is_that_of_the_sequence_alone_and_no_page_leaks(
    make_gated, device, target, kind, options
):
    layer = make_gated(target, device, kind=kind).to(torch.float64 if device.type == "cpu" else torch.float32)
    machine = Machine(layer, lambda **pool: (KVCache if target == "gqa" else LatentCache)(**options, **pool))
    machine.run(2000)
    seen = machine.seen
    assert machine.pool.free_tokens == POOL
    assert min(seen[PoolFullError], seen[KeyboardInterrupt]) > 10 and seen["outputs"] > 10_000
    # On CUDA, runs of other shapes round their sums otherwise, which can flip a near-tie between picks.
    assert seen["wrong"] <= (0.005 * seen["outputs"] if device.type == "cuda" else 0)
