"""One model's perplexity and retrieval over some haystacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparse_attn.evals.cost import Cost, measure
from sparse_attn.evals.haystack import ChatFact, Fact, Haystack
from sparse_attn.evals.reading import read
from sparse_attn.evals.retrieval import forced_answer, generated_answer
from sparse_attn.hf import cache_bytes

# cuDNN builds a plan for each new length, which would cost far more than the questions themselves.
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Answer:
    fact: Fact
    found: bool
    generated: list[int] | None  # if it was asked for


@dataclass(frozen=True)
class Quality:
    losses: Tensor  # of each scored token
    answers: list[Answer]
    kept: float  # tokens for a query, on average
    prefill: Cost  # of the fastest sample, since the first may compile kernels
    cache_bytes: int

    @classmethod
    def pooled(cls, samples: Sequence["Quality"]) -> "Quality":
        return cls(
            losses=torch.cat([sample.losses for sample in samples]),
            answers=[answer for sample in samples for answer in sample.answers],
            kept=fmean(sample.kept for sample in samples),
            prefill=min((sample.prefill for sample in samples), key=lambda cost: cost.seconds),
            cache_bytes=max(sample.cache_bytes for sample in samples),
        )

    @property
    def perplexity(self) -> float:
        return self.losses.mean().exp().item()

    @property
    def found_forced(self) -> int:
        return sum(answer.found for answer in self.answers)

    @property
    def found_generated(self) -> int:
        return sum(answer.generated == answer.fact.answer for answer in self.answers)


def measure_quality(model: Any, haystacks: Iterable[Haystack]) -> Quality:
    """Read each haystack once, then ask for each of its facts: in one pass, and by ``generate()`` too."""
    return Quality.pooled([measure_sample(model, haystack, generate=True)[0] for haystack in haystacks])


@torch.no_grad()
def measure_sample(model: Any, haystack: Haystack, *, generate: bool = False) -> tuple[Quality, Tensor]:
    """Return the quality on one haystack, and the logits by which two models are compared."""
    with measure(model.device) as cost:
        cache, losses, logits, kept = read(model, haystack)
    size = cache_bytes(cache)
    with sdpa_kernel(NOT_CUDNN):
        answers = [_ask(model, cache, haystack, fact, generate) for fact in haystack.facts]
    return Quality(losses.cpu(), answers, kept, cost, size), logits


def _ask(model: Any, cache: Any, haystack: Haystack, fact: Fact, generate: bool) -> Answer:
    if isinstance(fact, ChatFact):
        reply = generated_answer(model, cache, haystack, fact)
        return Answer(fact, fact.is_in(reply), reply)
    generated = generated_answer(model, cache, haystack, fact) if generate else None
    return Answer(fact, forced_answer(model, cache, fact) == fact.answer, generated)
