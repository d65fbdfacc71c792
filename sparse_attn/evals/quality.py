"""One model's perplexity and retrieval over some haystacks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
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
    generated: list[int] | None  # if it was asked for

    @property
    def found(self) -> bool:
        return self.forced == self.fact.answer


@dataclass(frozen=True)
class Quality:
    losses: Tensor  # of each scored token
    answers: list[Answer]
    prefill: Cost  # of the fastest sample, since the first may compile kernels
    cache_bytes: int

    @property
    def perplexity(self) -> float:
        return self.losses.mean().exp().item()

    @property
    def found_forced(self) -> int:
        return sum(answer.found for answer in self.answers)

    @property
    def found_generated(self) -> int:
        return sum(answer.generated == answer.fact.answer for answer in self.answers)


@torch.no_grad()
def measure_quality(model: Any, haystacks: Iterable[Haystack], *, generate: bool = True) -> Quality:
    """Read each haystack once, then ask for each of its facts: in one pass, and by ``generate()`` too."""
    losses, answers, costs, size = [], [], [], 0
    for haystack in haystacks:
        chunk = len(haystack.ids) if model.device.type == "cuda" else CPU_CHUNK
        with measure(model.device) as cost:
            cache, loss = prefill_with_losses(model, haystack, chunk)
        losses.append(loss)
        costs.append(cost)
        size = max(size, cache_bytes(cache))
        with sdpa_kernel(NOT_CUDNN):
            for fact in haystack.facts:
                generated = generated_answer(model, cache, haystack, fact) if generate else None
                answers.append(Answer(fact, forced_answer(model, cache, fact), generated))
        del cache  # or the next sample's would be made beside it
    return Quality(torch.cat(losses).cpu(), answers, min(costs, key=lambda cost: cost.seconds), size)
