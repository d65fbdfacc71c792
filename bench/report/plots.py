"""Plots of records from one card and backend."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.case import short_count
from bench.report.records import Record


def ratios(records: list[Record]) -> Figure:
    """The peer's time over ours, for every kernel case."""
    bars = {
        f"{record.suite}  {record.case}": ratio
        for record in records
        if record.peers and (ratio := record.ratio(record.peers[0]))
    }
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in bars.values()]
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.set(xlabel="Peer's time over ours (above 1, we are faster)", title=records[0].card)
    return figure


def latency(records: list[Record]) -> Figure:
    """The time of the three steps of a prefill, against the length of the context."""
    lines: dict[str, dict[int, float]] = {}
    for record in records:
        for side, figures in record.results.items():
            if record.suite == "prefill_pipeline" and "us" in figures:
                lines.setdefault(side, {})[record.params["keys"]] = figures["us"] / 1000
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    lengths = sorted({keys for points in lines.values() for keys in points})
    for side, points in lines.items():
        axes.plot(sorted(points), [points[keys] for keys in sorted(points)], marker="o", label=side)
    axes.set_xticks(lengths, map(short_count, lengths))
    axes.set(
        xlabel="Context", ylabel="Scores, top-k and attention (ms)", ylim=(0, None), title=records[0].card
    )
    axes.legend()
    return figure


def save(figure: Figure, path: Path) -> None:
    """The same results give the same bytes, so an unchanged plot is no change to commit."""
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": path.name, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
