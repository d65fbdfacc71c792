"""Windows of a long text, with facts planted in them."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PLACES = (
    *("harbour", "castle", "garden", "library", "bridge", "tower", "market", "forest"),
    *("river", "island", "temple", "mountain", "station", "village", "museum", "palace"),
)


@dataclass(frozen=True)
class Fact:
    place: str
    code: str
    position: int  # of its first token in the window
    question: list[int]
    answer: list[int]


@dataclass(frozen=True)
class Haystack:
    ids: Tensor  # [tokens]
    planted: Tensor  # [tokens], true where a token is part of a fact
    facts: list[Fact]


def make_haystacks(tokenizer: Any, text: str, *, length: int, windows: int, facts: int) -> list[Haystack]:
    """Spread ``windows`` windows over ``text``, overlapping if they must, and ``facts`` facts through each.

    A window with any one of its questions and that question's answer is at most ``length`` tokens.
    """
    if not 1 <= facts <= len(PLACES):
        raise ValueError(f"facts must be from 1 to {len(PLACES)}, got {facts}")
    tokens = _encode(tokenizer, text)
    if len(tokens) < length:
        raise ValueError(f"the text must have at least {length} tokens, got {len(tokens)}")
    starts = torch.linspace(0, len(tokens) - length, windows).long().tolist()
    return [
        _plant(tokenizer, tokens[start : start + length], facts, random.Random(seed))
        for seed, start in enumerate(starts)
    ]


def _plant(tokenizer: Any, filler: list[int], count: int, rng: random.Random) -> Haystack:
    codes = {place: str(rng.randrange(10_000, 100_000)) for place in rng.sample(PLACES, count)}
    lines = [_encode(tokenizer, f"{_question(place)} {code}.\n") for place, code in codes.items()]
    room = len(filler) - sum(map(len, lines)) - max(map(len, lines))
    if room < count:
        raise ValueError(f"{len(filler)} tokens are too few to hide {count} facts in")
    cuts = [int((index + rng.random()) * room / count) for index in range(count)]  # one in each equal part
    ids, facts = filler[: cuts[0]], []
    planted = torch.zeros(room + sum(map(len, lines)), dtype=torch.bool)
    for (place, code), line, cut, next_cut in zip(codes.items(), lines, cuts, [*cuts[1:], room], strict=True):
        question = _encode(tokenizer, _question(place))
        answer = _encode(tokenizer, f"{_question(place)} {code}")[len(question) :]
        facts.append(Fact(place, code, len(ids), question, answer))
        planted[len(ids) : len(ids) + len(line)] = True
        ids += line + filler[cut:next_cut]
    return Haystack(torch.tensor(ids), planted, facts)


def _question(place: str) -> str:
    return f"\nThe secret code of the {place} is"


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)
