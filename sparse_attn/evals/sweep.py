"""One model's quality under many settings, each beside dense attention on the same windows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparse_attn import sparsify
from sparse_attn.evals.haystack import Haystack
from sparse_attn.evals.intervals import ratio_interval, share_interval
from sparse_attn.evals.quality import Quality, evaluate
from sparse_attn.gates import Gate

DEPTHS = 5  # equal parts of a window, by which facts are also counted


@dataclass(frozen=True)
class Setting:
    name: str
    budget: int | None = None  # None is dense attention
    candidates: int | None = None
    gate: Gate | None = None
    reuse: int = 1
    indexer: str | None = None  # a file of them, for a dense MLA model

    def apply(self, model: Any) -> Any:
        return sparsify(
            model,
            budget=self.budget,
            gate=self.gate,
            candidates=self.candidates,
            indexer=self.indexer,
            reuse=self.reuse,
        )

    def reusing(self, layers: int) -> "Setting":
        return self if layers == 1 else replace(self, name=f"{self.name}, reuse {layers}", reuse=layers)


@dataclass(frozen=True)
class Retrieval:
    asked: int
    found: int
    found_by_both: int  # this setting and dense attention
    interval: tuple[float, float]  # of the share found
    by_depth: list[tuple[int, int]]  # found and asked


@dataclass(frozen=True)
class Result:
    attention: str
    length: int
    budget: int | None
    candidates: int | None
    perplexity: float
    perplexity_ratio: float  # over dense attention's
    ratio_interval: tuple[float, float]
    prefill_seconds: float
    retrieval: dict[str, Retrieval]


def measure_dense(
    model: Any, haystacks: Mapping[int, Sequence[Haystack]], on_window: Callable[[], object]
) -> dict[int, Quality]:
    return {length: _measure(model, windows, on_window) for length, windows in haystacks.items()}


def sweep(
    model: Any,
    settings: Sequence[Setting],
    haystacks: Mapping[int, Sequence[Haystack]],
    dense: Mapping[int, Quality],
    on_window: Callable[[], object],
) -> Iterator[Result]:
    """Yield for each length the dense result, then each setting's. ``model`` is left sparsified."""
    for length, windows in haystacks.items():
        yield _result(Setting("dense"), length, dense[length], dense[length])
        for setting in settings:
            yield _result(setting, length, _measure(setting.apply(model), windows, on_window), dense[length])


def _measure(model: Any, windows: Sequence[Haystack], on_window: Callable[[], object]) -> Quality:
    def reported() -> Iterator[Haystack]:
        for window in windows:
            yield window
            on_window()

    return evaluate(model, reported(), generate=False)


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
