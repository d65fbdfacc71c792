"""Printing what ``distill``, ``convert`` and ``eval`` return."""

from collections.abc import Sequence

from rich.table import Table

from sparse_attn.cli.terminal import console, narrow_table, one_line
from sparse_attn.distill import Distillation
from sparse_attn.evals.evaluation import Evaluation
from sparse_attn.evals.sweep import Result


def print_evaluation(evaluation: Evaluation) -> None:
    where = f"{one_line(evaluation.model)} in {evaluation.dtype} on {evaluation.device}"
    console().print(f"{where}. Brackets hold 95% intervals.")
    console().print(_table(evaluation.results), crop=False)


def print_distillation(done: Distillation | None, keyword: str) -> None:
    """Print the outcome of the main process, and how to load it as ``keyword`` of ``sparsify``."""
    if done is None:
        return
    say = console().print
    say(f"Saved {one_line(str(done.file))} after {done.steps:,} steps, {done.seconds:,.0f} s.")
    print_evaluation(done.evaluation)
    if done.exported is not None:
        say(f"Exported a deepseek_v32 checkpoint to {str(done.exported)!a}.")
    pronoun = "it" if keyword == "gate" else "them"
    say(f"Load {pronoun} with: sparse_attn.sparsify(model, {keyword}={str(done.file)!a})")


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
        table.add_row(str(result.length), one_line(result.attention), budget, perplexity, *found, seconds)
    return table
