"""Pictures of a sweep's results. Both pool the facts of all tasks."""

import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from sparse_attn.evals.intervals import share_interval
from sparse_attn.evals.sweep import DEPTHS, Result

MAPS_IN_A_ROW = 4
_NAMES_ARE_TEXT: Any = {"text.parse_math": False, "text.usetex": False}


@rc_context(_NAMES_ARE_TEXT)
def draw_depths(results: Sequence[Result], path: Path) -> None:
    """For each setting, a heat map of the facts found by depth and length."""
    settings = _grouped(results, lambda result: (result.attention, result.budget))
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
        budget = "" if runs[0].budget is None else f"\nbudget {runs[0].budget:,}"
        axes.set_title(runs[0].attention + budget, fontsize="medium")
        axes.set_xticks(range(len(runs)), [f"{run.length:,}" for run in runs])
        axes.set_yticks(
            [y - 0.5 for y in range(DEPTHS + 1)], [f"{y / DEPTHS:.0%}" for y in range(DEPTHS + 1)]
        )
        axes.set(xlabel="Length", ylabel="Depth of the fact")
    figure.colorbar(image, ax=figure.axes, label="Share found")
    figure.savefig(path, dpi=130)


@rc_context(_NAMES_ARE_TEXT)
def draw_budgets(results: Sequence[Result], path: Path) -> None:
    """For each length, perplexity and retrieval against the budget, with 95% intervals."""
    lengths = _grouped(results, lambda result: result.length)
    budgets = sorted({result.budget for result in results if result.budget})
    figure = Figure((11, 3.5 * len(lengths)), layout="constrained")
    for panels, runs in zip(figure.subplots(len(lengths), 2, squeeze=False), lengths, strict=True):
        (dense,), *sparse = _grouped(runs, lambda result: (result.attention, result.budget is None))
        for axes, (title, measure) in zip(panels, _MEASURES.items(), strict=True):
            lines = [axes.axhline(measure(dense)[0], color="grey", linestyle="--")]
            for series in sparse:
                points = [measure(run) for run in series]
                errors = [
                    [max(0, y - low) for y, low, _ in points],
                    [max(0, top - y) for y, _, top in points],
                ]
                xs, ys = [run.budget for run in series], [y for y, *_ in points]
                lines.append(axes.errorbar(xs, ys, errors, marker="o", capsize=3))
            axes.set(xscale="log", xlabel="Budget", ylabel=title, title=f"{dense.length:,} tokens")
            axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
            axes.minorticks_off()
    figure.legend(lines, ["dense", *(series[0].attention for series in sparse)], loc="outside right upper")
    figure.savefig(path, dpi=130)


def _perplexity(result: Result) -> list[float]:
    return [100 * (ratio - 1) for ratio in (result.perplexity_ratio, *result.ratio_interval)]


def _facts(result: Result) -> list[float]:
    tasks = result.retrieval.values()
    found, asked = sum(task.found for task in tasks), sum(task.asked for task in tasks)
    return [100 * share for share in (found / asked, *share_interval(found, asked))]


_MEASURES = {"Perplexity above dense, %": _perplexity, "Facts found, %": _facts}


def _at_depth(result: Result, depth: int) -> tuple[int, int]:
    counts = [task.by_depth[depth] for task in result.retrieval.values()]
    return sum(found for found, _ in counts), sum(asked for _, asked in counts)


def _grouped(results: Sequence[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups: dict[Hashable, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return list(groups.values())
