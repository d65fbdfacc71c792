"""One model's perplexity and retrieval over some haystacks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparse_attn.evals.cost import Cost, measure
from sparse_attn.evals.haystack import Fact, Haystack
from sparse_attn.evals.perplexity import prefill_with_losses
from sparse_attn.evals.retrieval import forced_answer, generated_answer
from sparse_attn.hf import cache_bytes

# On the CPU dense MLA builds its score matrix, so it reads in chunks. On a GPU one causal pass is fastest.
CPU_CHUNK = 512
# cuDNN builds a plan for each new length, which would cost far more than the questions themselves.
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Answer:
    fact: Fact
    forced: list[int]
    generated: list[int]


@dataclass(frozen=True)
class Quality:
    perplexity: float
    answers: list[Answer]
    prefill: Cost  # of the fastest window, since the first may compile kernels
    cache_bytes: int

    @property
    def found_forced(self) -> int:
        return sum(answer.forced == answer.fact.answer for answer in self.answers)

    @property
    def found_generated(self) -> int:
        return sum(answer.generated == answer.fact.answer for answer in self.answers)


@torch.no_grad()
def evaluate(model: Any, haystacks: Iterable[Haystack]) -> Quality:
    """Read each haystack once, then ask for each of its facts."""
    losses, answers, costs, size = [], [], [], 0
    for haystack in haystacks:
        chunk = len(haystack.ids) if model.device.type == "cuda" else CPU_CHUNK
        with measure(model.device) as cost:
            cache, loss = prefill_with_losses(model, haystack, chunk)
        losses.append(loss)
        costs.append(cost)
        size = max(size, cache_bytes(cache))
        with sdpa_kernel(NOT_CUDNN):
            answers += [
                Answer(
                    fact, forced_answer(model, cache, fact), generated_answer(model, cache, haystack, fact)
                )
                for fact in haystack.facts
            ]
    perplexity = torch.cat(losses).mean().exp().item()
    return Quality(perplexity, answers, min(costs, key=lambda cost: cost.seconds), size)
