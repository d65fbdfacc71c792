"""Markdown tables of records from one card and backend."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from bench.case import DISTILLED, OURS, K
from bench.report.records import Record

Figures = dict[str, Any]

WORK = {"flops": "TFLOPS", "fp8_flops": "TFLOPS", "bytes": "TB/s"}
HEADLINE_MODEL = "Llama-3.1-8B"
HEADLINE = {
    ("prefill_pipeline", "keys=128K real=1"): "Prefill at 128K",
    ("decode_pipeline", "batch=64 keys=128K real=1"): "Decode at 128K, batch 64",
    ("gated_prefill_pipeline", "keys=128K candidates=8K real=1"): "Gated prefill at 128K",
    ("gated_prefill_pipeline", "keys=1M candidates=8K real=1"): "Gated prefill at 1M",
    ("gated_decode_pipeline", "batch=64 keys=128K candidates=8K real=1"): "Gated decode at 128K, batch 64",
}
RECALL = "Exact selection kept"


def suite_table(records: list[Record], ceilings: Figures) -> str:
    """``ceilings`` are the figures of that suite on the same card, or empty."""
    rows = _OWN_ROWS.get(records[0].suite, lambda record: _contest_rows(record, ceilings))
    return f"{_markdown([row for record in records for row in rows(record)])}\n\n{_caption(records)}"


def headline_table(records: list[Record]) -> str:
    by_case = {(record.suite, record.case): record for record in records}
    chosen = {title: by_case[case] for case, title in HEADLINE.items() if case in by_case}
    if not chosen:
        raise ValueError("the results hold none of the headline's cases")
    columns = (OURS, "Peer", "Peer's time", "Peer's time over ours", RECALL)
    rows = [
        {"Step": title} | {column: _contest_rows(record, {})[0].get(column, "") for column in columns}
        for title, record in chosen.items()
    ]
    return f"{_markdown(rows)}\n\n{_caption(list(chosen.values()))}"


def models_table(groups: list[list[Record]]) -> str:
    """Return the speed-ups of ``generate()`` on the headline's model, on the card with most of them."""
    measured = (
        [one for one in group if one.suite == "generate" and one.case.startswith(HEADLINE_MODEL)]
        for group in groups
    )
    if not (chosen := max(measured, key=len)):
        raise ValueError(f"the results hold no case of generate for {HEADLINE_MODEL}")
    columns = {
        "First token": (OURS, "first_token_us"),
        "First token, MLP gate": (DISTILLED, "first_token_us"),
        "Decoding": (OURS, "step_us"),
        "Decoding, MLP gate": (DISTILLED, "step_us"),
    }
    rows = [
        {"Prompt": f"{record.params['tokens'] // K}K", "Layers": str(record.params["layers"])}
        | {
            title: _shown(record.results[side], partial(_speed_up, record, phase))
            for title, (side, phase) in columns.items()
        }
        for record in sorted(chosen, key=lambda record: record.params["tokens"])
    ]
    return f"{_markdown(rows)}\n\n{_caption(chosen)}"


def versions_table(records: list[Record]) -> str:
    packages = dict.fromkeys(package for record in records for package in record.versions)
    return _markdown(
        [
            {"Package": package, "Version": _distinct(record.versions.get(package) for record in records)}
            for package in packages
        ]
    )


def _contest_rows(record: Record, ceilings: Figures) -> list[dict[str, str]]:
    ours = record.results[OURS]
    start = {"Case": record.case, OURS: _shown(ours, _time)}
    rates = {work: ours[work] / ours["us"] for work in WORK if work in ours}
    start |= {WORK[work]: _rate(work, rate) for work, rate in rates.items()}
    if rates and ceilings:
        start["Of roofline"] = f"{max(rate / ceilings[f'{work}_per_us'] for work, rate in rates.items()):.0%}"
    if "recall" in ours:
        start[RECALL] = f"{ours['recall']:.1%}"
    if "blocks_visited" in ours:
        start["Blocks a tile visits"] = f"{ours['blocks_visited']:.0f}"
    if "tokens_kept" in ours:
        start["Tokens kept"] = f"{ours['tokens_kept']:,}"
    rows = []
    for peer in record.peers:
        theirs, ratio = record.results[peer], record.ratio(peer)
        row = start | {"Peer": peer, "Peer's time": _shown(theirs, _time)}
        column = "Peer's time over ours" if record.work_ratio(peer) == 1 else "Our TFLOPS over the peer's"
        row[column] = f"{ratio * record.work_ratio(peer):.2f}" if ratio else ""
        for column, figures in (("Our picks right", ours), ("Peer's picks right", theirs)):
            if "wrong_picks" in figures:
                row[column] = f"{1 - figures['wrong_picks']:.2%}"
        rows.append(row)
    return rows or [start]


def _ceiling_rows(record: Record) -> list[dict[str, str]]:
    jobs = {"flops": "bfloat16 GEMM", "fp8_flops": "FP8 GEMM", "bytes": "Reading memory"}
    return [
        {
            f"{job}, {WORK[work]}": _shown(record.results[OURS], partial(_ceiling, work))
            for work, job in jobs.items()
        }
    ]


def _ceiling(work: str, figures: Figures) -> str:
    return _rate(work, figures[f"{work}_per_us"])


def _rate(work: str, per_microsecond: float) -> str:
    return f"{per_microsecond / 1e6:.{2 if work == 'bytes' else 0}f}"


def _layer_rows(job: str, record: Record) -> list[dict[str, str]]:
    return [
        {
            "Layer": side,
            "Tokens": _shown(figures, lambda f: f"{f['tokens']:,}"),
            job: _shown(figures, lambda f: f"{f['ms']:,.0f} ms"),
            "Working memory": _shown(figures, lambda f: f"{f['working_bytes'] / 2**30:.2f} GiB"),
        }
        for side, figures in record.results.items()
    ]


def _family_rows(record: Record) -> list[dict[str, str]]:
    ours = record.results[OURS]
    row = {
        "Layer": record.case.partition(" tokens=")[0],
        f"{record.params['tokens'] // K}K tokens": _shown(ours, _milliseconds),
        "Working memory": _shown(ours, lambda f: f"{f['working_bytes'] / 2**30:.2f} GiB"),
    }
    if stock := record.results.get("transformers"):
        row["Stock's longest prompt"] = f"{stock['tokens']:,}"
        row["Stock's time there"] = _milliseconds(stock)
        row["Ours"] = _milliseconds(record.results[f"{OURS}, as long as stock"])
    return [row]


def _milliseconds(figures: Figures) -> str:
    return f"{figures['ms']:,.{1 if figures['ms'] < 100 else 0}f} ms"


def _twin_rows(record: Record) -> list[dict[str, str]]:
    figures, row = record.results[OURS], {"Attention": "Dense" if record.params["dense"] else "NSA"}
    if "error" in figures:
        return [row | {"Final loss": "failed"}]
    row["Final loss"] = f"{list(figures['losses'].values())[-1]:.3f}"
    row["On held-out text"] = f"{figures['held-out loss']:.3f}"
    return [
        row | {f"Facts {where}": f"{found} of {count}" for where, (found, count) in figures["facts"].items()}
    ]


def _generate_rows(record: Record) -> list[dict[str, str]]:
    return [
        {
            "Case": "" if number else record.case,
            "Attention": side,
            "First token": _shown(figures, lambda f: f"{f['first_token_us'] / 1e6:.3f} s"),
            "Stock's fastest over it": _shown(figures, partial(_speed_up, record, "first_token_us")),
            "Tokens a second": _shown(figures, lambda f: f"{1e6 / f['step_us']:.0f}"),
            "Over stock's fastest": _shown(figures, partial(_speed_up, record, "step_us")),
            "Working memory": _shown(figures, lambda f: f"{f['working_bytes'] / 2**30:.1f} GiB"),
        }
        for number, (side, figures) in enumerate(record.results.items())
    ]


def _speed_up(record: Record, phase: str, figures: Figures) -> str:
    """Return the time of stock's fastest mode over that of ``figures``. If a mode failed, that is unknown."""
    stock = [theirs for side, theirs in record.results.items() if not side.startswith(OURS)]
    if not stock or any("error" in theirs for theirs in stock):
        return ""
    return f"{min(theirs[phase] for theirs in stock) / figures[phase]:.2f}"


def _offload_rows(record: Record) -> list[dict[str, str]]:
    return [
        {
            "Cache": "Latents in host memory" if side == OURS else side,
            "Case": record.case,
            "Step": _shown(figures, _time),
            "On the GPU": _shown(figures, lambda f: f"{f['gpu_bytes'] / 2**20:,.0f} MiB"),
        }
        for side, figures in record.results.items()
    ]


def _quality_rows(record: Record) -> list[dict[str, str]]:
    return [
        {
            "Attention": side,
            "Case": record.case,
            "Text": _shown(figures, lambda f: f["text"]),
            "Perplexity": _shown(figures, lambda f: f"{f['perplexity']:.2f}"),
            "Facts, teacher-forced": _shown(figures, lambda f: f"{f['found_forced']} of {f['facts']}"),
            "Facts, generated": _shown(figures, lambda f: f"{f['found_generated']} of {f['facts']}"),
            "Prefill": _shown(figures, lambda f: f"{f['prefill_ms']:,.0f} ms"),
            "Cache": _shown(figures, lambda f: f"{f['cache_bytes'] / 2**20:,.0f} MiB"),
        }
        for side, figures in record.results.items()
    ]


_OWN_ROWS: dict[str, Callable[[Record], list[dict[str, str]]]] = {
    "generate": _generate_rows,
    "layer": partial(_layer_rows, "Prefill"),
    "training_layer": partial(_layer_rows, "Forward and backward"),
    "families": _family_rows,
    "nsa_twins": _twin_rows,
    "offload": _offload_rows,
    "quality": _quality_rows,
    "ceilings": _ceiling_rows,
}


def _shown(figures: Figures, show: Callable[[Figures], str]) -> str:
    return "failed" if "error" in figures else show(figures)


def _time(figures: Figures) -> str:
    if figures["us"] >= 1e6:
        return f"{figures['us'] / 1e6:.2f} s"
    return f"{figures['us']:.1f} µs" if figures["us"] < 1000 else f"{figures['us'] / 1000:.2f} ms"


def _caption(records: list[Record]) -> str:
    first, commits = records[0], _distinct(record.commit for record in records)
    return _escape(f"{first.card}, {first.backend} backend, commit {commits}.")


def _distinct(values: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, values)))


def _markdown(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(map(_escape, line))} |" for line in lines)


def _escape(text: str) -> str:
    """An underscore inside a word is not markup, so it stays readable."""
    return re.sub(r"[\\`*|<>\[\]&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
