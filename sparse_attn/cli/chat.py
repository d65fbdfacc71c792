"""``sparse-attn chat``: the answers go to standard output, all else to standard error."""

import copy
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers import Cache

from sparse_attn import sparsify
from sparse_attn.cli.streaming import Printer, encode_within, rate, read_prompt
from sparse_attn.cli.terminal import tell
from sparse_attn.evals.cost import measure
from sparse_attn.hf import CACHE_KEYWORD
from sparse_attn.hf.cache import can_rewind
from sparse_attn.hf.source import ModelSource

HISTORY_TOKENS = 16384  # room for the questions and earlier answers, if the model's limit leaves that much
ZERO_WIDTH_SPACE = "\u200b"

Turn = tuple[str, str]  # a question and its answer


def chat(
    source: ModelSource,
    document: str,
    questions: Iterable[str],
    *,
    new_tokens: int,
    sparsity: Mapping[str, Any],
) -> None:
    """Stream an answer to each of ``questions``. ``sparsity`` holds the keywords of ``sparsify``."""
    limit = source.context_limit
    if not source.tokenizer.chat_template:
        raise ValueError(
            f"chat needs a model with a chat template, got {source.name}, which has none; choose an instruct "
            "model, or continue a text with `sparse-attn generate`"
        )
    prompts = Prompts(source.tokenizer, document)
    opening = encode_within(
        lambda part: Prompts(source.tokenizer, part).opening(), document, limit, "document"
    )
    sparsify(source.outline(), **sparsity)  # a bad setting waits for no weights
    model = sparsify(source.model(), **sparsity)
    capacity = min(limit, len(opening) + HISTORY_TOKENS + new_tokens)
    reader = Reader(model, opening, capacity)

    turns: list[Turn] = []
    for question in questions:
        ids = prompts.encode(turns, question)
        while turns and len(ids) + new_tokens > capacity:
            del turns[0]
            ids = prompts.encode(turns, question)
        if len(ids) >= capacity:
            raise ValueError(
                f"a question must fit the {capacity - len(opening):,} tokens that the document leaves, got "
                f"{len(ids) - len(opening):,}; shorten one of them"
            )
        most = min(new_tokens, capacity - len(ids))
        answer = reader.answer(
            ids, most, Printer(source.tokenizer, skip_prompt=True, skip_special_tokens=True)
        )
        if len(answer) == most:
            bound = "--max-new-tokens" if most == new_tokens else f"the limit of {capacity:,} tokens"
            tell("note", f"the answer reached {bound}")
        turns.append((question, source.tokenizer.decode(answer, skip_special_tokens=True)))


def typed_questions() -> Iterator[str]:
    """Yield the lines of standard input that hold something. A terminal gets a prompt for each."""
    while True:
        if sys.stdin.isatty():
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


class Prompts:
    """Puts conversations through the chat template. The document stands before the first question."""

    def __init__(self, tokenizer: Any, document: str) -> None:
        self._tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._document = self._as_text(document)

    def opening(self) -> list[int]:
        """Return the ids with which every prompt begins."""
        pairs = zip(self.encode([], "Who?"), self.encode([], "1?"), strict=False)
        return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def encode(self, turns: list[Turn], question: str) -> list[int]:
        texts = [self._as_text(text) for turn in [*turns, [question]] for text in turn]
        texts[0] = f"{self._document}\n\n{texts[0]}"
        roles = ("user", "assistant")
        messages = [{"role": roles[place % 2], "content": text} for place, text in enumerate(texts)]
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(prompt, add_special_tokens=False, verbose=False)

    def _as_text(self, text: str) -> str:
        """Keep a quoted ``<|im_end|>`` or its like from ending the message."""
        return self._special.sub(lambda token: token[0][0] + ZERO_WIDTH_SPACE + token[0][1:], text)


class Reader:
    """A model that has read the ``opening`` of its prompts, and goes back to there for each of them."""

    def __init__(self, model: Any, opening: list[int], capacity: int) -> None:
        self._model, self._capacity = model, capacity
        self._read(opening)

    def answer(self, prompt: list[int], new_tokens: int, printer: Printer) -> list[int]:
        ids = torch.tensor([prompt], device=self._model.device)
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            num_beams=1,
            streamer=printer,
            cache_implementation=None,
            **{CACHE_KEYWORD: self._cache_for(prompt)},
        )
        return output[0, len(prompt) :].tolist()

    def _cache_for(self, prompt: list[int]) -> Cache:
        if prompt[: len(self._cached)] != self._cached:  # some templates hold today's date
            self._read(prompt[: len(self._cached) + 1])
        if not can_rewind(self._cache):
            return copy.deepcopy(self._cache)
        self._cache.crop(len(self._cached) - self._cache.get_seq_length())
        return self._cache

    def _read(self, opening: list[int]) -> None:
        device = self._model.device
        with measure(device) as reading:
            self._cache = read_prompt(self._model, torch.tensor([opening], device=device), self._capacity)
        self._cached = opening[:-1]
        print(f"read {rate(len(opening), reading.seconds)}", file=sys.stderr)
