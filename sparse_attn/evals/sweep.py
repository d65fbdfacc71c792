"""One model's quality under many settings, each beside dense attention on the same samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from sparse_attn.evals.agreement import Gap, gap
from sparse_attn.evals.environment import dtype_name
from sparse_attn.evals.haystack import Haystack
from sparse_attn.evals.intervals import ratio_interval, share_interval
from sparse_attn.evals.quality import Quality, measure_sample
from sparse_attn.evals.rounding import logits_in
from sparse_attn.evals.settings import Setting

ROUNDING_SAMPLES = 2  # its figures hardly differ between samples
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
    tolerance: float | None  # if one of those is "auto"
    kept: float  # tokens for a query, on average; in front of an indexer, the gate's candidates
    kl: float  # the mean KL divergence from dense attention, in nats
    same_top_token: float  # the share of positions at which dense attention has the same
    perplexity: float
    perplexity_ratio: float  # over dense attention's
    ratio_interval: tuple[float, float]
    prefill_seconds: float
    retrieval: dict[str, Retrieval]

    @property
    def selection(self) -> str:
        """The budget, candidates and tolerance, as a table shows them."""
        candidates = f" of {self.candidates}" if self.candidates else ""
        return f"{self.budget or 'all'}{candidates}" + (f" {self.tolerance:g}" if self.tolerance else "")


@dataclass(frozen=True)
class Rounding:
    """How far dense attention in a 16-bit ``dtype`` lies from the same in float32."""

    length: int
    dtype: str
    kl: float
    same_top_token: float


def sweep(
    dense: Any,
    model: Any,
    settings: Sequence[Setting],
    length: int,
    samples: Sequence[Haystack],
    on_sample: Callable[[], object],
) -> tuple[list[Result], Rounding]:
    """Return the result of ``dense``, then that of ``model`` under each setting. It is left sparsified.

    All settings read one sample before the next, so that only that sample's dense logits are held.
    """
    narrow = torch.bfloat16 if dense.dtype == torch.float32 else dense.dtype
    baselines: list[Quality] = []
    roundings: list[Gap] = []
    qualities: list[list[Quality]] = [[] for _ in settings]
    gaps: list[list[Gap]] = [[] for _ in settings]
    for sample in samples:
        quality, expected = measure_sample(dense, sample)
        baselines.append(quality)
        if len(roundings) < ROUNDING_SAMPLES:
            if dense.dtype == narrow:
                roundings.append(gap(logits_in(torch.float32, dense, sample), expected))
            else:
                roundings.append(gap(expected, logits_in(narrow, dense, sample)))
        on_sample()
        for number, setting in enumerate(settings):
            quality, logits = measure_sample(setting.apply(model), sample)
            qualities[number].append(quality)
            gaps[number].append(gap(expected, logits))
            on_sample()

    baseline = Quality.pooled(baselines)
    results = [_result(Setting("dense"), length, baseline, baseline, [Gap(0.0, 0.0, 1.0)])]
    for setting, own_qualities, own_gaps in zip(settings, qualities, gaps, strict=True):
        results.append(_result(setting, length, Quality.pooled(own_qualities), baseline, own_gaps))
    kl = fmean(one.mean_kl for one in roundings)
    return results, Rounding(length, dtype_name(narrow), kl, fmean(one.same_top_token for one in roundings))


def _result(setting: Setting, length: int, quality: Quality, dense: Quality, gaps: Sequence[Gap]) -> Result:
    tasks = sorted({answer.fact.task for answer in quality.answers})
    return Result(
        attention=setting.name,
        length=length,
        budget=_plain(setting.budget),
        candidates=_plain(setting.candidates),
        tolerance=setting.tolerance,
        kept=quality.kept,
        kl=fmean(one.mean_kl for one in gaps),
        same_top_token=fmean(one.same_top_token for one in gaps),
        perplexity=quality.perplexity,
        perplexity_ratio=quality.perplexity / dense.perplexity,
        ratio_interval=ratio_interval(quality.losses, dense.losses),
        prefill_seconds=quality.prefill.seconds,
        retrieval={task: _retrieval(task, length, quality, dense) for task in tasks},
    )


def _plain(selection: object) -> int | str | None:
    return selection if isinstance(selection, int | str | None) else repr(selection)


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
