"""One model's quality under many settings, each beside dense attention on the same samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparse_attn.evals.haystack import Haystack
from sparse_attn.evals.intervals import ratio_interval, share_interval
from sparse_attn.evals.quality import Quality, measure_quality
from sparse_attn.evals.settings import Setting

DEPTHS = 5  # equal parts of a sample, by which facts are also counted


@dataclass(frozen=True)
class Retrieval:
    """How many of one task's facts a setting finds."""

    asked: int
    found: int
    found_by_both: int  # this setting and dense attention
    interval: tuple[float, float]  # of the share found
    by_depth: list[tuple[int, int]]  # found and asked


@dataclass(frozen=True)
class Result:
    """One setting's quality at one length: a row of the table."""

    attention: str
    length: int
    budget: int | str | None
    candidates: int | str | None
    perplexity: float
    perplexity_ratio: float  # over dense attention's
    ratio_interval: tuple[float, float]
    prefill_seconds: float
    retrieval: dict[str, Retrieval]


def measure_dense(
    model: Any, haystacks: Mapping[int, Sequence[Haystack]], on_sample: Callable[[], object]
) -> dict[int, Quality]:
    return {length: _measure(model, samples, on_sample) for length, samples in haystacks.items()}


def sweep(
    model: Any,
    settings: Sequence[Setting],
    haystacks: Mapping[int, Sequence[Haystack]],
    dense: Mapping[int, Quality],
    on_sample: Callable[[], object],
) -> Iterator[Result]:
    """Yield for each length the dense result, then each setting's. ``model`` is left sparsified."""
    for length, samples in haystacks.items():
        yield _result(Setting("dense"), length, dense[length], dense[length])
        for setting in settings:
            yield _result(setting, length, _measure(setting.apply(model), samples, on_sample), dense[length])


def _measure(model: Any, samples: Sequence[Haystack], on_sample: Callable[[], object]) -> Quality:
    def reported() -> Iterator[Haystack]:
        for sample in samples:
            yield sample
            on_sample()

    return measure_quality(model, reported(), generate=False)


def _result(setting: Setting, length: int, quality: Quality, dense: Quality) -> Result:
    tasks = sorted({answer.fact.task for answer in quality.answers})
    return Result(
        attention=setting.name,
        length=length,
        budget=setting.budget,
        candidates=setting.candidates,
        perplexity=quality.perplexity,
        perplexity_ratio=quality.perplexity / dense.perplexity,
        ratio_interval=ratio_interval(quality.losses, dense.losses),
        prefill_seconds=quality.prefill.seconds,
        retrieval={task: _retrieval(task, length, quality, dense) for task in tasks},
    )


def _retrieval(task: str, length: int, quality: Quality, dense: Quality) -> Retrieval:
    pairs = [pair for pair in zip(quality.answers, dense.answers, strict=True) if pair[0].fact.task == task]
    depths: list[list[bool]] = [[] for _ in range(DEPTHS)]
    for answer, _ in pairs:
        depths[answer.fact.position * DEPTHS // length].append(answer.found)
    found = sum(map(sum, depths))
    return Retrieval(
        asked=len(pairs),
        found=found,
        found_by_both=sum(ours.found and theirs.found for ours, theirs in pairs),
        interval=share_interval(found, len(pairs)),
        by_depth=[(sum(outcomes), len(outcomes)) for outcomes in depths],
    )
