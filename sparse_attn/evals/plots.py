"""Pictures of a sweep's results. Both pool the facts of all tasks."""

import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from sparse_attn.evals.intervals import share_interval
from sparse_attn.evals.sweep import DEPTHS, Result, Rounding

MAPS_IN_A_ROW = 4
NEGLIGIBLE_KL = 1e-4  # the axis is logarithmic above it
_NAMES_ARE_TEXT: Any = {"text.parse_math": False, "text.usetex": False}


@rc_context(_NAMES_ARE_TEXT)
def draw_depths(results: Sequence[Result], path: Path) -> None:
    """For each setting, a heat map of the facts found by depth and length."""
    settings = _grouped(results, lambda result: (result.attention, result.selection))
    columns, rows = min(len(settings), MAPS_IN_A_ROW), -(-len(settings) // MAPS_IN_A_ROW)
    figure = Figure((1 + columns * (2 + 0.7 * len(settings[0])), 3 * rows), layout="constrained")
    for place, runs in enumerate(settings, 1):
        axes = figure.add_subplot(rows, columns, place)
        counts = [[_at_depth(run, depth) for run in runs] for depth in range(DEPTHS)]
        shares = [[found / asked if asked else math.nan for found, asked in row] for row in counts]
        image = axes.imshow(shares, vmin=0, vmax=1, cmap="RdYlBu", aspect="auto", alpha=0.7)
        for y, row in enumerate(counts):
            for x, (found, asked) in enumerate(row):
                axes.text(x, y, f"{found}/{asked}", ha="center", va="center")
        axes.set_title(f"{runs[0].attention}\nbudget: {runs[0].selection}", fontsize="medium")
        axes.set_xticks(range(len(runs)), [f"{run.length:,}" for run in runs])
        axes.set_yticks(
            [y - 0.5 for y in range(DEPTHS + 1)], [f"{y / DEPTHS:.0%}" for y in range(DEPTHS + 1)]
        )
        axes.set(xlabel="Length", ylabel="Depth of the fact")
    figure.colorbar(image, ax=figure.axes, label="Share found")
    figure.savefig(path, dpi=130)


@rc_context(_NAMES_ARE_TEXT)
def draw_budgets(results: Sequence[Result], roundings: Sequence[Rounding], path: Path) -> None:
    """For each length, the error, perplexity and retrieval against the tokens kept."""
    lengths = _grouped(results, lambda result: result.length)
    figure = Figure((15, 3.5 * len(lengths)), layout="constrained")
    rows = figure.subplots(len(lengths), len(_MEASURES), squeeze=False)
    for panels, runs, rounding in zip(rows, lengths, roundings, strict=True):
        dense = runs[0]
        curves = _grouped(runs[1:], _curve_name)
        for axes, (title, measure) in zip(panels, _MEASURES.items(), strict=True):
            level = rounding.kl if measure is _divergence else measure(dense)[0]
            lines = [axes.axhline(level, color="grey", linestyle="--")]
            for curve in curves:
                curve.sort(key=lambda run: run.kept)
                points = [measure(run) for run in curve]
                errors = [
                    [max(0, y - low) for y, low, _ in points],
                    [max(0, top - y) for y, _, top in points],
                ]
                xs, ys = [run.kept for run in curve], [y for y, *_ in points]
                lines.append(axes.errorbar(xs, ys, errors, marker="o", capsize=3))
            axes.set(xlabel="Tokens kept", ylabel=title, title=f"{dense.length:,} tokens")
            axes.set_xlim(left=0)
        panels[0].set_yscale("symlog", linthresh=NEGLIGIBLE_KL)
        panels[0].yaxis.set_major_formatter("{x:g}")  # the default is a formula, and those are not parsed
        panels[0].set_ylim(0, 2 * max(NEGLIGIBLE_KL, rounding.kl, *(run.kl for run in runs)))
    names = [f"dense (for KL, in {rounding.dtype})", *(_curve_name(curve[0]) for curve in curves)]
    figure.legend(lines, names, loc="outside right upper")
    figure.savefig(path, dpi=130)


def _curve_name(result: Result) -> str:
    budget = "" if result.candidates is None else f", top {result.budget}"
    return result.attention + budget + ("" if result.tolerance is None else ", auto")


def _divergence(result: Result) -> list[float]:
    return [result.kl] * 3  # it has no interval


def _perplexity(result: Result) -> list[float]:
    return [100 * (ratio - 1) for ratio in (result.perplexity_ratio, *result.ratio_interval)]


def _facts(result: Result) -> list[float]:
    tasks = result.retrieval.values()
    found, asked = sum(task.found for task in tasks), sum(task.asked for task in tasks)
    return [100 * share for share in (found / asked, *share_interval(found, asked))]


_MEASURES = {
    "KL divergence from dense": _divergence,
    "Perplexity above dense, %": _perplexity,
    "Facts found, %": _facts,
}


def _at_depth(result: Result, depth: int) -> tuple[int, int]:
    counts = [task.by_depth[depth] for task in result.retrieval.values()]
    return sum(found for found, _ in counts), sum(asked for _, asked in counts)


def _grouped(results: Sequence[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups: dict[Hashable, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return list(groups.values())
