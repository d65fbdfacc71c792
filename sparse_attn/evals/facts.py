"""The retrieval tasks, after RULER's needles: lines to plant in a text, and a question about each."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

PLACES = (
    *("harbour", "castle", "garden", "library", "bridge", "tower", "market", "forest"),
    *("river", "island", "temple", "mountain", "station", "village", "museum", "palace"),
)
SURNAMES = (
    *("Abbott", "Barnes", "Cooper", "Dawson", "Ellis", "Foster", "Gibson", "Hughes"),
    *("Irving", "Jenkins", "Keller", "Lawson", "Morgan", "Newton", "Osborne", "Parker"),
)
MAX_FACTS = 16  # of one task in one sample
CHAT = "chat"  # the task that needs a chat template
CHAT_FACTS = 4  # few, since each takes a whole reply

_LONE_PROMPTS = (
    "The pass key is",
    "The winning lottery ticket bears the number",
    "The combination of the safe is",
    "My telephone extension is",
)


@dataclass(frozen=True)
class Needle:
    key: str
    value: str
    line: str
    question: str  # outside a chat, the answer is a space and the value


def _single(rng: Random, count: int) -> list[Needle]:
    """Facts that are each the only one of their wording in the sample."""
    prompts = rng.sample(_LONE_PROMPTS, min(count, len(_LONE_PROMPTS)))
    return [_repeated(prompt, prompt, _digits(rng)) for prompt in prompts]


def _multi_key(rng: Random, count: int) -> list[Needle]:
    """Facts of one wording, told apart by their keys."""
    places = rng.sample(PLACES, count)
    return [_repeated(place, f"The secret code of the {place} is", _digits(rng)) for place in places]


def _multi_value(rng: Random, count: int) -> list[Needle]:
    """Each key has two values, stated apart. The question gives one and asks for the other."""
    needles = []
    for key in rng.sample(("red", "blue", "green", "black"), max(1, count // 4)):
        prompt, values = f"\nA lucky number of the {key} team is", [_digits(rng), _digits(rng)]
        for value, other in (values, values[::-1]):
            question = f"\nThe two lucky numbers of the {key} team are {other} and"
            needles.append(Needle(key, value, f"{prompt} {value}.\n", question))
    return rng.sample(needles, len(needles))


def _unseen_form(rng: Random, count: int) -> list[Needle]:
    """Like multi-key, in a wording and with keys and values of kinds that distillation never generates."""
    cabins = [f"{rng.choice(string.ascii_uppercase)}-{rng.randrange(1000, 10_000)}" for _ in range(count)]
    names = rng.sample(SURNAMES, count)
    return [
        _repeated(name, f"Passenger {name} sleeps in cabin", cabin)
        for name, cabin in zip(names, cabins, strict=True)
    ]


def _chat(rng: Random, count: int) -> list[Needle]:
    """Facts that a user asks about, in words of their own."""
    needles = []
    for name in rng.sample(SURNAMES, min(count, CHAT_FACTS)):
        room = _digits(rng)
        question = f"\n\nAccording to the text above, what is the number of Doctor {name}'s office?"
        needles.append(Needle(name, room, f"\nDoctor {name} works in office number {room}.\n", question))
    return needles


def _repeated(key: str, prompt: str, value: str) -> Needle:
    return Needle(key, value, f"\n{prompt} {value}.\n", f"\n{prompt}")


def _digits(rng: Random) -> str:
    return str(rng.randrange(10_000, 100_000))


TASKS: dict[str, Callable[[Random, int], list[Needle]]] = {
    "single": _single,
    "multi-key": _multi_key,
    "multi-value": _multi_value,
    "unseen-form": _unseen_form,
    CHAT: _chat,
}


def tasks_for(tokenizer: Any) -> list[str]:
    """Return the tasks that suit a model."""
    return [task for task in TASKS if task != CHAT or tokenizer.chat_template]
