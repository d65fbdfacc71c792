"""Samples of a long text, with facts planted in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from sparse_attn.evals.facts import CHAT, MAX_FACTS, TASKS, Needle
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN, encode, opening

MAX_SAMPLES = 10_000
WHOLE_TEXT = 1 << 21  # characters; of a longer text only some passages are tokenised
REPLY_TOKENS = 32  # in a chat
_MESSAGE = "<the user's message>"


@dataclass(frozen=True)
class Fact:
    task: str
    key: str
    value: str
    position: int  # of its first token in the sample
    question: list[int]
    answer: list[int]

    @property
    def reply_tokens(self) -> int:
        return len(self.answer)


@dataclass(frozen=True)
class ChatFact(Fact):
    """Its question ends the user's turn, and the model replies as it likes."""

    tokenizer: Any

    @property
    def reply_tokens(self) -> int:
        return REPLY_TOKENS

    def is_in(self, reply: list[int]) -> bool:
        return self.value in self.tokenizer.decode(reply)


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
    sample is at most ``length`` tokens. With the chat task, it is the start of a user's turn.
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
    ids, closing = opening(tokenizer), ""
    if any(task == CHAT for _, task, _ in drawn):
        start, closing = _around_a_message(tokenizer)
        ids = encode(tokenizer, start)
    lines = [encode(tokenizer, needle.line) for *_, needle in drawn]
    facts = [_fact(tokenizer, task, needle, closing) for _, task, needle in drawn]
    longest = max([0, *map(len, lines), *(len(fact.question) + fact.reply_tokens for fact in facts)])
    room = len(filler) - len(ids) - sum(map(len, lines)) - longest
    if room < len(drawn):
        raise ValueError(f"{len(filler)} tokens are too few to hide {len(drawn)} facts in")
    cuts = [int(depth * room) for depth, *_ in drawn] + [room]
    planted = torch.zeros(len(ids) + room + sum(map(len, lines)), dtype=torch.bool)
    ids += filler[: cuts[0]]
    for number, line in enumerate(lines):
        facts[number] = replace(facts[number], position=len(ids))
        planted[len(ids) : len(ids) + len(line)] = True
        ids += line + filler[cuts[number] : cuts[number + 1]]
    return Haystack(torch.tensor(ids), planted, facts)


def _fact(tokenizer: Any, task: str, needle: Needle, closing: str) -> Fact:
    """Return a fact that has no position yet."""
    if task == CHAT:
        question, answer = (encode(tokenizer, text) for text in (needle.question + closing, needle.value))
        return ChatFact(task, needle.key, needle.value, 0, question, answer, tokenizer)
    question = encode(tokenizer, needle.question)
    answer = encode(tokenizer, f"{needle.question} {needle.value}")[len(question) :]
    return Fact(task, needle.key, needle.value, 0, question, answer)


def _around_a_message(tokenizer: Any) -> tuple[str, str]:
    """Return what the chat template puts before a user's message, and between that and the reply."""
    if not tokenizer.chat_template:
        raise ValueError(f"the task {CHAT!r} needs a tokenizer with a chat template, got none; leave it out")
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": _MESSAGE}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    start, message, closing = chat.partition(_MESSAGE)
    if not message:
        raise ValueError(
            f"the chat template must repeat the user's message, got {chat!r:.200}; leave out {CHAT!r}"
        )
    return start, closing
