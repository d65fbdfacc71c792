"""Continuous batching: a whole model serves requests that come and go, from one pool of pages.

    python examples/continuous_batching.py

A step that reads part of a prompt runs eagerly. On a GPU, every other step replays the same CUDA graph,
whichever sequences it holds. On a CPU, all steps run eagerly.
"""

import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparse_attn import SequencePool, sparsify
from sparse_attn.hf import ModelRunner, load_model, load_tokenizer

MODEL = Path(__file__).parent / "tiny-dsa"
PAGE_SIZE = 64


@dataclass
class Request:
    """A prompt, and the tokens that have been generated for it."""

    prompt: list[int]
    max_new_tokens: int
    output: list[int] = field(default_factory=list)

    @property
    def room(self) -> int:
        """The tokens of the pool that it may come to hold, in whole pages."""
        return -(-(len(self.prompt) + self.max_new_tokens) // PAGE_SIZE) * PAGE_SIZE


def serve(
    model: Any,
    requests: Iterable[Request],
    *,
    pool_tokens: int = 4096,
    max_sequences: int = 4,
    chunk: int = 2048,
    stop_ids: Collection[int] = (),
) -> Iterator[Request]:
    """Decode greedily, and start each request as soon as there is room for it.

    Args:
        model: A sparsified language model.
        requests: They start in this order.
        pool_tokens: The size of the cache that all of them share.
        max_sequences: The most that run at once, and so the batch size of the CUDA graph.
        chunk: The most tokens of one prompt in a step, so that a long one does not hold up the others.
        stop_ids: Tokens that end a request.

    Yields:
        Each request when it has finished.
    """
    pool = SequencePool(pool_tokens)
    runner = ModelRunner(model, pool, max_sequences=max_sequences)
    waiting = deque(requests)
    running: dict[int, Request] = {}  # by the number of its sequence

    while waiting or running:
        # Admit a request only if it fits at its longest, so that no step finds the pool full.
        room = pool.tokens - sum(request.room for request in running.values())
        while waiting and len(running) < max_sequences and waiting[0].room <= room:
            room -= waiting[0].room
            running[pool.add()] = waiting.popleft()
        if not running:
            raise ValueError(f"a request needs {waiting[0].room} tokens, and the pool has {pool.tokens}")

        # Each sequence brings the next chunk of its prompt, or else the token that it generated last.
        new = {}
        for sequence, request in running.items():
            cached = pool.length(sequence)
            new[sequence] = request.prompt[cached : cached + chunk] or request.output[-1:]
        best = runner.step(new).argmax(1).tolist()

        for sequence, token in zip(new, best, strict=True):
            request = running[sequence]
            if pool.length(sequence) < len(request.prompt):
                continue
            request.output.append(token)
            if token in stop_ids or len(request.output) >= request.max_new_tokens:
                pool.free(sequence)
                yield running.pop(sequence)


def main() -> None:
    """Hide a code in each of six texts of different lengths, and ask for it."""
    model = sparsify(load_model(MODEL), budget=128)
    tokenizer = load_tokenizer(MODEL)
    rng = random.Random(0)
    requests = []
    for sentences in (12, 1, 20, 4, 2, 7):
        fact = f"\nThe secret code of the harbour is {rng.randrange(10000, 100000)}.\n"
        filler = "It was a dark and stormy night. " * sentences
        prompt = tokenizer.encode(f"{fact}{filler}\nThe secret code of the harbour is")
        requests.append(Request(prompt, max_new_tokens=7))

    for request in serve(model, requests, chunk=128, stop_ids=[tokenizer.eos_token_id]):
        fact = tokenizer.decode(request.prompt).strip().splitlines()[0]
        print(f"{len(request.prompt):4} tokens | {fact} | {tokenizer.decode(request.output).strip()}")


if __name__ == "__main__":
    main()
