"""Plots of records from one backend."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.case import OURS, short_count
from bench.report.records import Record

PLOTTED_BATCH = 16
PANELS = {"prefill_pipeline": "Prefill, 4096 queries", "decode_pipeline": f"Decode, batch {PLOTTED_BATCH}"}


def ratios(records: list[Record]) -> Figure:
    """The peer's time over ours, for every case on random inputs in which both do the same job."""
    bars = {
        f"{record.suite}  {record.case}": ratio
        for record in records
        if record.peers and "real" not in record.params and record.work_ratio(record.peers[0]) == 1
        if record.suite != "compat"  # whose other side is our own op
        if (ratio := record.ratio(record.peers[0]))
    }
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in bars.values()]
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.margins(x=0.15, y=0.01)
    axes.invert_yaxis()
    cards = " and ".join(dict.fromkeys(record.card for record in records))
    axes.set(xlabel="Peer's time over ours (above 1, we are faster)", title=cards)
    return figure


def latency(records: list[Record]) -> Figure:
    """The time of selection and attention against the length of the context, beside dense attention."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(records[0].card)
    for axes, (suite, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        lines = _lines(records, suite)
        for side, points in lines.items():
            axes.loglog(sorted(points), [points[keys] for keys in sorted(points)], marker="o", label=side)
        lengths = sorted({keys for points in lines.values() for keys in points})
        axes.set_xticks(lengths, map(short_count, lengths))
        axes.set_xticks([], minor=True)
        axes.set(xlabel="Context", ylabel="Time (ms)", title=title)
        if lines:
            axes.legend()
    return figure


def losses(records: list[Record]) -> Figure:
    """The training loss of one model, with dense attention and with NSA."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for record in records:
        if curve := record.results[OURS].get("losses"):
            label = "Dense" if record.params["dense"] else "NSA"
            axes.plot(list(map(int, curve)), list(curve.values()), marker="o", label=label)
    axes.set(xlabel="Step", ylabel="Mean loss since the last point")
    axes.legend()
    return figure


def _lines(records: list[Record], suite: str) -> dict[str, dict[int, float]]:
    """Return each side's milliseconds by the number of keys, on random inputs."""
    lines: dict[str, dict[int, float]] = {}
    for record in records:
        sides = {suite: record.results, f"gated_{suite}": {f"{OURS}, gated": record.results.get(OURS, {})}}
        if "real" not in record.params and record.params.get("batch", PLOTTED_BATCH) == PLOTTED_BATCH:
            for side, figures in sides.get(record.suite, {}).items():
                if "us" in figures:
                    lines.setdefault(side, {})[record.params["keys"]] = figures["us"] / 1000
    return lines


def save(figure: Figure, path: Path) -> None:
    """The same results give the same bytes, so an unchanged plot is no change to commit."""
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": path.name, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
