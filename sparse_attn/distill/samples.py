"""Training samples. Each is a function of its seed alone, so a resumed run reads the same ones."""

import re
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from sparse_attn.distill.examples import draw_examples
from sparse_attn.evals.corpus import held_out_size
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN, encode, fills, opening

TOKENS_PER_EXAMPLE = 160  # an example and its repeat take about 40
MAX_REACH = 4  # spread much further, a short run's samples teach a gate less about their own length


@dataclass(frozen=True)
class Sample:
    ids: Tensor  # [tokens]
    recalling: Tensor  # [tokens], true where the next token repeats the value of an earlier example


def hold_out(tokenizer: Any, text: str, length: int) -> tuple[str, str]:
    """Split ``text`` into a start to train on and an end to validate on, each a sample or more."""
    cut = len(text) - _end_with(tokenizer, text, length)
    if cut <= 0 or not fills(tokenizer, text[:cut], length):
        raise ValueError(
            f"the text must fill two samples of {length:,} tokens, one to train on and one to hold out, got "
            f"{len(encode(tokenizer, text)):,} tokens; add text or lower --length"
        )
    return text[:cut], text[cut:]


def draw_sample(tokenizer: Any, text: str, length: int, seed: str) -> Sample:
    """Return ``length`` tokens from anywhere in ``text``, with examples stated and repeated among them."""
    rng = Random(seed)
    passage, filler = _passage(tokenizer, text, rng.randrange(len(text)), length)
    examples = draw_examples(rng, re.findall(r"\b\w{4,12}\b", passage), length // TOKENS_PER_EXAMPLE)
    inserts = []  # of a depth, tokens, and which of them are recalling
    for example in examples:
        line, asked = encode(tokenizer, example.line), len(encode(tokenizer, example.prompt)) - 1
        repeated = rng.random() ** (1 / 3)  # mostly late, so that there is much to search
        inserts.append((rng.uniform(0, repeated), line, [False] * len(line)))
        inserts.append((repeated, line, [asked <= index < len(line) - 2 for index in range(len(line))]))

    ids = opening(tokenizer)
    recalling, used = [False] * len(ids), 0
    room = max(0, length - len(ids) - sum(len(line) for _, line, _ in inserts))
    for depth, line, flags in [*sorted(inserts), (1.0, [], [])]:
        between = filler[used : int(depth * room)]
        ids += between + line
        recalling += [False] * len(between) + flags
        used += len(between)
    return Sample(torch.tensor(ids[:length]), torch.tensor(recalling[:length]))


def draw_positions(length: int, limit: int, seed: str) -> Tensor:
    """Return ``length`` ascending positions below ``limit``, which skip ahead at one place.

    The last lies within ``MAX_REACH`` times the length, and each doubling of it is equally likely.
    """
    rng = Random(f"{seed} positions")
    reach = min(max(1.0, limit / length), MAX_REACH)
    skip = int(length * reach ** rng.random()) - length
    positions = torch.arange(length)
    positions[rng.randrange(1, length) :] += skip
    return positions


def _passage(tokenizer: Any, text: str, start: int, length: int) -> tuple[str, list[int]]:
    """Return text of at least ``length`` tokens, and those. Past its end, the text starts again."""
    passage, ids, size = "", list[int](), length * CHARACTERS_PER_TOKEN // 2
    while len(ids) < length:
        more = text[start : start + size]
        passage, start = passage + more, (start + len(more)) % len(text)
        ids += encode(tokenizer, more)
    return passage, ids


def _end_with(tokenizer: Any, text: str, length: int) -> int:
    """Return how much to hold out: the usual share, or more if that is not ``length`` tokens."""
    size = held_out_size(text)
    while size < len(text) and not fills(tokenizer, text[-size:], length):
        size += size // 4 + 1
    return size
