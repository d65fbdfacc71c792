"""``sparse-attn eval``: the table goes to standard output, and JSON and plots into a folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.table import Table
from tqdm import tqdm

from sparse_attn.cli.checkpoint import Source
from sparse_attn.cli.terminal import console, narrow_table, one_line
from sparse_attn.evals.environment import device_name, dtype_name
from sparse_attn.evals.facts import MAX_FACTS
from sparse_attn.evals.haystack import Haystack, make_haystacks
from sparse_attn.evals.plots import draw_budgets, draw_depths
from sparse_attn.evals.sweep import Result, Setting, measure_dense, sweep
from sparse_attn.gates import Gate, MeanGate
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.hf import describe
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.gate_sources import open_gate
from sparse_attn.hf.indexers import open_indexers

TOKENS_PER_FACT = 256  # for each task, so that a short window is still mostly text
Haystacks = Mapping[int, Sequence[Haystack]]


def evaluate(
    source: Source,
    text: str,
    *,
    gates: Sequence[str],
    indexers: Sequence[str],
    budgets: Sequence[int],
    candidates: int | None,
    reuses: Sequence[int],
    lengths: Sequence[int],
    windows: int,
    tasks: Sequence[str],
    out: Path | None,
) -> None:
    lengths = sorted({source.window(length) for length in lengths} or {source.window(None)})
    haystacks = plant(source.tokenizer(), text, lengths, windows, tasks)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    model = source.model()
    if max(reuses, default=1) > 1 and not indexers and describe(model).target != "indexer":
        raise ValueError("--reuse is for a model with an indexer; leave it out")
    if indexers:
        settings = indexer_settings(model, indexers, budgets)
    else:
        settings = settings_for(model, gates, budgets, candidates)
    report(
        source,
        model,
        [each.reusing(n) for each in settings for n in sorted({*reuses} or {1})],
        haystacks,
        out,
    )


def plant(tokenizer: Any, text: str, lengths: Sequence[int], windows: int, tasks: Sequence[str]) -> Haystacks:
    def facts(length: int) -> int:
        return max(1, min(MAX_FACTS, length // TOKENS_PER_FACT))

    return {
        length: make_haystacks(
            tokenizer, text, length=length, windows=windows, facts=facts(length), tasks=tasks
        )
        for length in lengths
    }


def settings_for(
    model: Any, names: Sequence[str], budgets: Sequence[int] = (), candidates: int | None = None
) -> list[Setting]:
    """Return each gate at each budget, after an indexer's own settings if the model has one."""
    gates, budgets = _open_gates(model, names), sorted(set(budgets))
    if describe(model).target != "indexer":
        if not gates:
            raise ValueError("a model without an indexer needs --gate; make one with `sparse-attn distill`")
        if candidates:
            raise ValueError("--candidates is for a model with an indexer; pass --budgets")
        return [
            Setting(name, budget, None, gate)
            for name, gate in gates.items()
            for budget in budgets or [gate.budget]
        ]
    budgets = budgets or [model.config.index_topk]
    if candidates and (not gates or candidates < budgets[-1]):
        raise ValueError(f"--candidates needs a --gate, and must be at least the budget of {budgets[-1]}")
    return [Setting("indexer", budget) for budget in budgets] + [
        Setting(name, budget, candidates or max(gate.budget, budget), gate)
        for name, gate in gates.items()
        for budget in budgets
    ]


def indexer_settings(model: Any, names: Sequence[str], budgets: Sequence[int] = ()) -> list[Setting]:
    """Return each file of indexers at each budget, for a dense MLA ``model``."""
    own = {name: open_indexers(name, find_decoder(model)).budget for name in names}
    return [
        Setting(one_line(name), budget, indexer=name)
        for name in own
        for budget in sorted(set(budgets)) or [own[name]]
    ]


def report(
    source: Source, model: Any, settings: Sequence[Setting], haystacks: Haystacks, out: Path | None
) -> None:
    """Measure and print. ``model`` came from ``source``, and without an indexer it must still be stock."""
    total = (1 + len(settings)) * sum(map(len, haystacks.values()))
    with tqdm(total=total, desc="evaluating", unit=" windows", leave=False) as bar:
        dense = measure_dense(_dense(source, model, max(haystacks)), haystacks, bar.update)
        results = list(sweep(model, settings, haystacks, dense, bar.update))
    device, dtype = device_name(model.device), dtype_name(model.dtype)
    console().print(f"{one_line(source.name)} in {dtype} on {device}. Brackets hold 95% intervals.")
    console().print(_table(results), crop=False)
    if out is not None:
        record = {
            "model": source.name,
            "device": device,
            "dtype": dtype,
            "results": list(map(asdict, results)),
        }
        (out / "results.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        draw_depths(results, out / "depths.png")
        draw_budgets(results, out / "budgets.png")


def _open_gates(model: Any, names: Sequence[str]) -> dict[str, Gate]:
    """The mean gets the blocks, budget and layers of the first other gate, so that the two compare."""
    spec = describe(model)
    gates = {name: open_gate(name, spec, DEFAULT_BUDGET) for name in names}
    if "mean" in gates and (like := next((gates[name] for name in names if name != "mean"), None)):
        gates["mean"] = MeanGate(
            spec, block_size=like.block_size, budget=like.budget, dense_layers=like.dense_layers
        )
    return {one_line(name): gate for name, gate in gates.items()}


def _dense(source: Source, model: Any, length: int) -> Any:
    """An indexer that keeps everything is dense too, but far slower than stock attention."""
    if describe(model).target != "indexer":
        return model
    if model.config.model_type == "deepseek_v32":
        return replace(source, without_indexer=True).model()
    return Setting("dense", length).apply(model)


def _table(results: Sequence[Result]) -> Table:
    tasks = results[0].retrieval
    table = narrow_table("Length", "Attention", "Budget", "Perplexity", *tasks, "Prefill")
    for result in results:
        budget, perplexity = "all", f"{result.perplexity:.2f}"
        if result.budget is not None:
            budget = f"{result.budget}" + (f" of {result.candidates}" if result.candidates else "")
            low, high = (100 * (ratio - 1) for ratio in result.ratio_interval)
            perplexity += f" {result.perplexity_ratio - 1:+.1%} [{low:.1f},{high:.1f}]"
        found = [
            f"{task.found}/{task.asked} [{100 * task.interval[0]:.0f},{task.interval[1]:.0%}]"
            for task in result.retrieval.values()
        ]
        seconds = f"{result.prefill_seconds:.3g} s"
        table.add_row(str(result.length), result.attention, budget, perplexity, *found, seconds)
    return table
