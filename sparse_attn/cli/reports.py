"""Printing what ``distill``, ``calibrate``, ``convert`` and ``eval`` return."""

from pathlib import Path

from rich.table import Table

from sparse_attn.cli.terminal import console, narrow_table, one_line
from sparse_attn.distill import Distillation, Verdict
from sparse_attn.evals.evaluation import Evaluation
from sparse_attn.evals.sweep import Result
from sparse_attn.gates import Gate


def print_evaluation(evaluation: Evaluation) -> None:
    where = f"{one_line(evaluation.model)} in {evaluation.dtype} on {evaluation.device}"
    console().print(f"{where}. Brackets hold 95% intervals.")
    console().print(_table(evaluation), crop=False)


def print_calibration(gate: Gate, out: Path) -> None:
    table = narrow_table("Threshold", "KL on the hardest sample", "Tokens kept")
    for point in gate.curve.points if gate.curve else ():
        table.add_row(f"{point.threshold:.3g}", f"{point.kl:.4f}", f"{point.kept:,.0f}")
    console().print(table)
    console().print(f"Load it with: sparse_attn.sparsify(model, gate={str(out)!a})")


def print_distillation(done: Distillation | None, keyword: str) -> None:
    """Print the outcome of the main process, and how to load it as ``keyword`` of ``sparsify``."""
    if done is None:
        return
    say = console().print
    say(f"Saved {one_line(str(done.file))} after {done.steps:,} steps, {done.seconds:,.0f} s.")
    print_evaluation(done.evaluation)
    if done.exported is not None:
        say(f"Exported a deepseek_v32 checkpoint to {str(done.exported)!a}.")
    call = f"sparse_attn.sparsify(model, {keyword}={str(done.file)!a})"
    if done.verdict is not None:
        say(_verdict(done.verdict))
    if done.verdict is None or done.verdict.wins:
        say(f"Load {'it' if keyword == 'gate' else 'them'} with: {call}")
        return
    say(f"Train it further with a larger --steps, or load it all the same with: {call}")
    gate = ", gate='keys'" if done.verdict.rival == "keys" else ""
    say(f"Recommended instead: sparse_attn.sparsify(model{gate})")


def _verdict(verdict: Verdict) -> str:
    rival = "the untrained gate" if verdict.rival == "keys" else "the indexer alone"
    return (
        f"This gate {'beats' if verdict.wins else 'does not beat'} {rival}. At the same tolerance it reads "
        f"{verdict.reads:.0%} of the cache's bytes against {verdict.rival_reads:.0%}, "
        f"and finds {verdict.facts} facts against {verdict.rival_facts}."
    )


def _table(evaluation: Evaluation) -> Table:
    tasks = evaluation.results[0].retrieval
    titles = ("Length", "Attention", "Budget", "Kept", "KL", "Same top", "Perplexity", *tasks, "Prefill")
    table = narrow_table(*titles)
    for rounding in evaluation.rounding:
        dense, *sparse = (result for result in evaluation.results if result.length == rounding.length)
        table.add_row(*_row(dense))
        name = f"{rounding.dtype} rounding"
        table.add_row(
            str(rounding.length), name, "", "", f"{rounding.kl:.4f}", f"{rounding.same_top_token:.1%}"
        )
        for result in sparse:
            table.add_row(*_row(result))
    return table


def _row(result: Result) -> list[str]:
    errors, perplexity = ["", ""], f"{result.perplexity:.2f}"
    if result.budget is not None:
        errors = [f"{result.kl:.4f}", f"{result.same_top_token:.1%}"]
        low, high = (100 * (ratio - 1) for ratio in result.ratio_interval)
        perplexity += f" {result.perplexity_ratio - 1:+.1%} [{low:.1f},{high:.1f}]"
    found = [
        f"{task.found}/{task.asked} [{100 * task.interval[0]:.0f},{task.interval[1]:.0%}]"
        for task in result.retrieval.values()
    ]
    setting = [str(result.length), one_line(result.attention), result.selection, f"{result.kept:.0f}"]
    return [*setting, *errors, perplexity, *found, f"{result.prefill_seconds:.3g} s"]
