"""Samples of a long text, with facts planted in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from sparse_attn.evals.facts import MAX_FACTS, TASKS, Needle
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN, encode, opening

MAX_SAMPLES = 10_000
WHOLE_TEXT = 1 << 21  # characters; of a longer text only some passages are tokenised


@dataclass(frozen=True)
class Fact:
    task: str
    key: str
    value: str
    position: int  # of its first token in the sample
    question: list[int]
    answer: list[int]


@dataclass(frozen=True)
class Haystack:
    ids: Tensor  # [tokens]
    planted: Tensor  # [tokens], true where a token is part of a fact
    facts: list[Fact]


def make_haystacks(
    tokenizer: Any, text: str, *, length: int, samples: int, facts: int, tasks: Sequence[str] = ("multi-key",)
) -> list[Haystack]:
    """Spread ``samples`` over ``text``, overlapping if they must, and each task's facts through each.

    A task plants up to ``facts`` in a sample. With any one of its questions and that question's answer, a
    sample is at most ``length`` tokens.
    """
    if not 1 <= facts <= MAX_FACTS:
        raise ValueError(f"facts must be from 1 to {MAX_FACTS}, got {facts}")
    tokens = encode(tokenizer, _thinned(text, samples, 2 * length * CHARACTERS_PER_TOKEN))
    if len(tokens) < length:
        raise ValueError(f"the text must have at least {length} tokens, got {len(tokens)}")
    starts = torch.linspace(0, len(tokens) - length, samples).long().tolist()
    return [
        _plant(tokenizer, tokens[start : start + length], _draw(tasks, facts, Random(seed)))
        for seed, start in enumerate(starts)
    ]


def _thinned(text: str, passages: int, size: int) -> str:
    if len(text) <= max(WHOLE_TEXT, passages * size):
        return text
    return "".join(text[number * len(text) // passages :][:size] for number in range(passages))


def _draw(tasks: Sequence[str], count: int, rng: Random) -> list[tuple[float, str, Needle]]:
    """Return facts in the order of their depths. A task has one in each equal part of the sample."""
    drawn = []
    for task in tasks:
        needles = TASKS[task](rng, count)
        drawn += [((part + rng.random()) / len(needles), task, needle) for part, needle in enumerate(needles)]
    return sorted(drawn, key=lambda fact: fact[0])


def _plant(tokenizer: Any, filler: list[int], drawn: list[tuple[float, str, Needle]]) -> Haystack:
    lines = [encode(tokenizer, needle.line) for *_, needle in drawn]
    asked = [encode(tokenizer, f"{needle.question} {needle.value}") for *_, needle in drawn]
    ids = opening(tokenizer)
    room = len(filler) - len(ids) - sum(map(len, lines)) - max(map(len, lines + asked))
    if room < len(drawn):
        raise ValueError(f"{len(filler)} tokens are too few to hide {len(drawn)} facts in")
    cuts = [int(depth * room) for depth, *_ in drawn] + [room]
    planted = torch.zeros(len(ids) + room + sum(map(len, lines)), dtype=torch.bool)
    ids, facts = ids + filler[: cuts[0]], []
    for number, (_, task, needle) in enumerate(drawn):
        line, question = lines[number], encode(tokenizer, needle.question)
        facts.append(Fact(task, needle.key, needle.value, len(ids), question, asked[number][len(question) :]))
        planted[len(ids) : len(ids) + len(line)] = True
        ids += line + filler[cuts[number] : cuts[number + 1]]
    return Haystack(torch.tensor(ids), planted, facts)
