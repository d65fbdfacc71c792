"""Generated retrieval examples: a statement, and a later line that can only be finished by finding it.

Plain text seldom needs one exact token from far back, so a gate that saw nothing else would lose those.
A form is a template, a kind of key and a kind of value, drawn independently.
"""

import string
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from sparse_attn.evals.facts import PLACES

# The evaluation's "unseen-form" task must stay out of these: no template or kind of value is like it.
TEMPLATES = (
    "The secret code of the {key} is {value}.",
    "The {noun} of the {key} is {value}.",
    "One of the special {noun}s for {key} is: {value}.",
    "Remember that {key} has the {noun} {value}.",
    "{key}'s {noun} was {value}, they said.",
    "To open the {key}, enter {value}.",
    "Q: What is the {noun} of {key}? A: {value}",
    "{key} = {value}",
    "{noun}['{key}'] = '{value}'",
    '{{"{noun}": "{key}", "id": "{value}"}}',
    "| {key} | {noun} | {value} |",
    "- {key} ({noun}): {value}",
    "{noun} {key} -> {value};",
    "On the day of the {key} she wrote down {value}.",
)
NOUNS = ("number", "password", "key", "serial", "name", "address", "price", "label", "token", "motto")

Draw = Callable[[Random, Sequence[str]], str]  # from the words of the text around

KEYS: tuple[Draw, ...] = (
    lambda rng, words: rng.choice(PLACES),
    lambda rng, words: rng.choice(words).lower(),
    lambda rng, words: " ".join(rng.choices(words, k=2)).title(),
    lambda rng, words: "_".join(rng.choices(words, k=2)).lower(),
    lambda rng, words: "".join(rng.choices(string.ascii_lowercase, k=5)),
)
VALUES: tuple[Draw, ...] = (
    lambda rng, words: str(rng.randrange(10_000, 100_000)),
    lambda rng, words: str(rng.randrange(10 ** rng.randint(3, 8))),
    lambda rng, words: f"{rng.uniform(0, 1000):.2f}",
    lambda rng, words: f"{rng.randint(1700, 2099)}/{rng.randint(1, 12):02}/{rng.randint(1, 28):02}",
    lambda rng, words: uuid.UUID(int=rng.getrandbits(128)).hex[:8],
    lambda rng, words: "".join(rng.choices(string.ascii_uppercase, k=6)),
    lambda rng, words: " ".join(rng.choices(words, k=3)),
    lambda rng, words: ", ".join(str(rng.randrange(1000)) for _ in range(3)),
)
MAX_ALIKE = 8  # examples of one form, which the gate must tell apart by their keys


@dataclass(frozen=True)
class Example:
    line: str
    prompt: str  # the start of the line, before the value


def draw_examples(rng: Random, words: Sequence[str], count: int) -> list[Example]:
    """Return ``count`` examples, in runs of one form."""
    words = [*words, *NOUNS]  # a text may have none
    examples: list[Example] = []
    while len(examples) < count:
        template, noun = f"\n{rng.choice(TEMPLATES)}\n", rng.choice(NOUNS)
        draw_key, draw_value = rng.choice(KEYS), rng.choice(VALUES)
        for _ in range(rng.randint(1, MAX_ALIKE)):
            parts = {"noun": noun, "key": draw_key(rng, words), "value": draw_value(rng, words)}
            prompt = template.partition("{value}")[0].format(**parts).rstrip(" ")
            examples.append(Example(template.format(**parts), prompt))
    return examples[:count]
