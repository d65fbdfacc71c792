"""``sparse-attn bench``: the tables go to standard output, and a line for each case into a file."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Any

from rich.table import Table
from tqdm import tqdm

from sparse_attn import sparsify
from sparse_attn.cli.terminal import console, narrow_table, one_line, size
from sparse_attn.evals.environment import device_name, dtype_name, versions
from sparse_attn.evals.speed import Case, Outcome, Prompts, Side, compare
from sparse_attn.hf import describe
from sparse_attn.hf.settings import selection_sizes
from sparse_attn.hf.source import ModelSource
from sparse_attn.hf.twin import dense_twin
from sparse_attn.outputs import append_json_lines

_CASE_TITLES = ("Batch", "Input", "Output")


def bench(
    source: ModelSource,
    settings: Mapping[str, Any],
    *,
    batch_sizes: Sequence[int],
    input_lengths: Sequence[int],
    output_lengths: Sequence[int],
    tolerance: float | None,
    out: Path | None,
) -> None:
    """``settings`` are the keywords of ``sparsify``. Without a ``tolerance`` no logits are compared."""
    cases = _cases(source, batch_sizes, input_lengths, output_lengths)
    sizes = selection_sizes(sparsify(source.outline(), **settings))  # a bad setting waits for no weights
    outcomes = []
    with nullcontext() if out is None else append_json_lines(out) as file:
        prompts, model = Prompts.enough_for(cases, source.tokenizer), source.model()
        dense = dense_twin(model, to_time=True)
        sparsify(model, **settings)
        about = {
            "model": source.name,
            "dtype": dtype_name(model.dtype),
            "settings": {**settings, **sizes, "without_indexer": source.without_indexer},
            "device": device_name(model.device),
            "versions": versions(),
        }
        measured = compare(dense, model, prompts, cases, tolerance)
        for outcome in tqdm(measured, total=len(cases), desc="measuring", unit=" cases", leave=False):
            outcomes.append(outcome)
            if file is not None:
                print(_line(about, outcome), file=file, flush=True)

    console().print(*_legend(about, outcomes[0], describe(model).target != "gqa"), sep="\n")
    console().print(_times(outcomes), crop=False)
    if tolerance is not None:
        console().print("", _gaps(outcomes), crop=False)
    if failed := sum(outcome.check is not None and not outcome.check.passed for outcome in outcomes):
        raise ValueError(
            f"--check needs both sides to run and a mean KL of at most {tolerance}, got {failed} of "
            f"{len(cases)} cases that fail; raise --budget or --tolerance, or leave out what does not fit"
        )


def _cases(
    source: ModelSource, batch_sizes: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]
) -> list[Case]:
    limit = source.context_limit
    inputs = inputs or [max(1, min(source.sample_length(None), limit - max(outputs)))]
    if max(inputs) + max(outputs) > limit:
        raise ValueError(
            f"--input-lengths plus --output-lengths must be within the model's limit of {limit:,} tokens, "
            f"got {max(inputs):,} + {max(outputs):,}; shorten one"
        )
    return [Case(*sizes) for sizes in sorted(set(product(batch_sizes, inputs, outputs)))]


def _line(about: Mapping[str, Any], outcome: Outcome) -> str:
    results = asdict(outcome)
    record = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        **about,
        **results.pop("case"),
        **results,
    }
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))  # JSON has no NaN


def _legend(about: Mapping[str, Any], outcome: Outcome, latent: bool) -> list[str]:
    chosen = ", ".join(f"{name} {value}" for name, value in about["settings"].items() if value)
    expands = "; it expands all latents at every step" if latent else ""
    lines = [
        f"{about['model']} in {about['dtype']} on {about['device']}.",
        f"Dense: {outcome.dense.attention} in its fastest mode for each phase{expands}.",
        f"Sparse: {outcome.sparse.attention} with a {outcome.sparse.cache} cache; {chosen}.",
    ]
    return list(map(one_line, lines))


def _times(outcomes: Sequence[Outcome]) -> Table:
    titles = ("Side", "Prefill ms", "Tokens/s", "Step ms", "Tokens/s", "Modes", "Cache", "Peak")
    table = narrow_table(*_CASE_TITLES, *titles)
    for outcome in outcomes:
        table.add_row(*_case_cells(outcome.case), "dense", *_side_cells(outcome.dense))
        table.add_row("", "", "", "sparse", *_side_cells(outcome.sparse))
    return table


def _side_cells(side: Side) -> list[str]:
    if side.prefill_seconds is None or side.decode_step_seconds is None:
        return [str(side.error)]
    return [
        f"{1000 * side.prefill_seconds:,.1f}",
        f"{side.prefill_tokens_per_second:,.0f}",
        f"{1000 * side.decode_step_seconds:,.3f}",
        f"{side.decode_tokens_per_second:,.1f}",
        f"{side.prefill_mode}, {side.decode_mode}",
        *("-" if count is None else size(count) for count in (side.cache_bytes, side.prefill_peak_bytes)),
    ]


def _gaps(outcomes: Sequence[Outcome]) -> Table:
    table = narrow_table(*_CASE_TITLES, "Check", "Phase", "Mean KL", "Max difference", "Same top token")
    for case, check in ((outcome.case, outcome.check) for outcome in outcomes if outcome.check):
        first = [*_case_cells(case), "passed" if check.passed else "FAILED"]
        for start, phase, gap in ((first, "prefill", check.prefill), ([""] * 4, "decode", check.decode)):
            cells = ["not run"]
            if gap is not None:
                cells = [f"{gap.mean_kl:.2g}", f"{gap.max_logit_difference:.3g}", f"{gap.same_top_token:.1%}"]
            table.add_row(*start, phase, *cells)
    return table


def _case_cells(case: Case) -> list[str]:
    return [str(count) for count in asdict(case).values()]
