"""What ``sparse-attn eval`` does: compare dense with sparse attention, and write the results."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sparse_attn.config import check_count
from sparse_attn.evals.corpus import default_held_out_text
from sparse_attn.evals.environment import device_name, dtype_name
from sparse_attn.evals.facts import MAX_FACTS, TASKS, tasks_for
from sparse_attn.evals.haystack import MAX_SAMPLES, Haystack, make_haystacks
from sparse_attn.evals.plots import draw_budgets, draw_depths
from sparse_attn.evals.settings import Setting, gate_settings, indexer_settings, names_of, saved_setting
from sparse_attn.evals.sweep import Result, Rounding, sweep
from sparse_attn.gates.base import check_tolerance
from sparse_attn.hf import describe
from sparse_attn.hf.gate_sources import GateSource
from sparse_attn.hf.indexers import IndexerSource
from sparse_attn.hf.source import ModelLike, source_of
from sparse_attn.hf.twin import dense_twin
from sparse_attn.outputs import RunFolder, locked

REPORT_FILES = ("results.json", "depths.png", "budgets.png")
TOKENS_PER_FACT = 256  # for each task, so that a short sample is still mostly text

Haystacks = Mapping[int, Sequence[Haystack]]  # by length


@dataclass(frozen=True)
class Evaluation:
    """The contents of ``results.json``.

    Attributes:
        model: The model's folder or hub id.
        device: The GPU's name, or ``"cpu"``.
        dtype: Of the model.
        results: For each length, dense attention's result and then each setting's.
        rounding: For each length, the ``kl`` and ``same_top_token`` of dense attention in 16 bits.
    """

    model: str
    device: str
    dtype: str
    results: list[Result]
    rounding: list[Rounding]


def evaluate(
    model: ModelLike,
    *,
    text: str | None = None,
    tokenizer: Any = None,
    gates: Sequence[GateSource] = (),
    indexers: Sequence[IndexerSource] = (),
    budgets: Sequence[int] = (),
    tolerances: Sequence[float] = (),
    candidates: int | None = None,
    reuse: Sequence[int] = (1,),
    lengths: Sequence[int] = (),
    samples: int = 6,
    tasks: Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Compare sparse with dense attention: KL divergence, perplexity and the retrieval of planted facts.

    Args:
        model: A folder, a hub id, or a loaded stock model, which is left as it was. If it was saved while
            sparse, the settings that it had then are the default.
        text: What the model reads. By default the end of Python's standard library.
        tokenizer: By default the one saved with the model.
        gates: Paths, hub ids, ``Gate`` objects, ``"keys"`` or ``"mean"``. Without an indexer, by default
            ``"keys"``.
        indexers: Files or folders of indexers for a dense MLA model, in the place of gates.
        budgets: Tokens that a query attends to. By default the model's ``index_topk``, else the gate's.
        tolerances: Each gate is also measured with ``"auto"`` at each of these.
        candidates: Tokens that a gate passes on to an indexer. By default the gate's budget.
        reuse: Layers in a row that share one indexer's selection. Every setting is measured with each.
        lengths: Tokens in a sample. By default 32,768, on a CPU 4,096, and at most the model's limit.
        samples: For each length, spread over the text.
        tasks: Some of ``"single"``, ``"multi-key"``, ``"multi-value"``, ``"unseen-form"`` and ``"chat"``.
            By default all, and the last only if the tokenizer has a chat template.
        out: A folder for ``results.json`` and two plots. Only those of the same call are replaced.

    Returns:
        Every setting's results at every length, beside dense attention's on the same samples.
    """
    named_gates = names_of(_listed("gates", gates))
    tolerances = sorted(set(map(check_tolerance, _listed("tolerances", tolerances))))
    named_indexers = names_of(_listed("indexers", indexers))
    if named_indexers and (named_gates or candidates or tolerances):
        raise ValueError(
            "--indexer goes without --gate, --candidates and --tolerances; to gate it, export the model first"
        )
    budgets = _counts("budgets", budgets)
    reuse = _counts("reuse", reuse) or [1]
    candidates = None if candidates is None else check_count("candidates", candidates)
    samples = check_count("samples", samples, most=MAX_SAMPLES)
    if tasks is not None and not (_listed("tasks", tasks) and set(tasks) <= TASKS.keys()):
        raise ValueError(f"tasks must list some of {list(TASKS)}, got {tasks!r}")
    source = source_of(model, tokenizer)
    tasks = tasks_for(source.tokenizer) if tasks is None else [task for task in TASKS if task in tasks]
    lengths = [source.sample_length(length) for length in _counts("lengths", lengths) or [None]]
    text = default_held_out_text() if text is None else text
    haystacks = plant(source.tokenizer, text, lengths, samples, tasks)

    loaded_as = source.name, source.dtype, source.without_indexer
    sweep_of = list(named_gates), list(named_indexers), budgets, candidates, reuse, lengths, samples, tasks
    call = hashlib.sha256(json.dumps([loaded_as, sweep_of, tolerances, text]).encode()).hexdigest()[:16]
    folder = None if out is None else RunFolder(Path(out), f"eval {call}")
    with nullcontext() if folder is None else locked(folder.path):
        if folder is not None:
            folder.check(REPORT_FILES)
        loaded = source.model()
        saved = None if named_gates or named_indexers else saved_setting(loaded)
        if saved is not None:
            named_gates = {} if saved.gate is None else {saved.name: saved.gate}
            named_indexers = {} if saved.indexer is None else {saved.name: saved.indexer}
        if saved is not None and not (budgets or candidates or tolerances or max(reuse) > 1):
            settings = [saved]
        elif named_indexers:
            settings = indexer_settings(loaded, named_indexers, budgets)
        elif max(reuse) > 1 and describe(loaded).target != "indexer":
            raise ValueError("--reuse is for a model with an indexer; leave it out")
        else:
            settings = gate_settings(loaded, named_gates, budgets, candidates, tolerances)
        settings = [setting.reusing(layers) for setting in settings for layers in reuse]
        evaluation = compare(source.name, dense_twin(loaded), loaded, settings, haystacks)
        if folder is not None:
            write_report(evaluation, folder)
    return evaluation


def plant(tokenizer: Any, text: str, lengths: Sequence[int], samples: int, tasks: Sequence[str]) -> Haystacks:
    """Return samples of each length, with as many facts as suit it."""
    facts = {length: max(1, min(MAX_FACTS, length // TOKENS_PER_FACT)) for length in lengths}
    return {
        length: make_haystacks(tokenizer, text, length=length, samples=samples, facts=count, tasks=tasks)
        for length, count in facts.items()
    }


def compare(
    name: str, dense: Any, model: Any, settings: Sequence[Setting], haystacks: Haystacks
) -> Evaluation:
    """Measure ``dense``, and then ``model`` under each setting. ``model`` is left sparsified."""
    total = (1 + len(settings)) * sum(map(len, haystacks.values()))
    with tqdm(total=total, desc="evaluating", unit=" samples", leave=False) as bar:
        sweeps = [sweep(dense, model, settings, *samples, bar.update) for samples in haystacks.items()]
    results = [result for own_results, _ in sweeps for result in own_results]
    rounding = [rounding for _, rounding in sweeps]
    return Evaluation(name, device_name(model.device), dtype_name(model.dtype), results, rounding)


def write_report(evaluation: Evaluation, folder: RunFolder) -> None:
    """Write ``REPORT_FILES``, all or none."""
    with folder.write() as scratch:
        results, depths, budgets = (scratch / name for name in REPORT_FILES)
        results.write_text(json.dumps(asdict(evaluation), indent=1) + "\n", encoding="utf-8")
        draw_depths(evaluation.results, depths)
        draw_budgets(evaluation.results, evaluation.rounding, budgets)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, got a {type(values).__name__}; put it in brackets")
    return list(values)


def _counts(name: str, values: Any) -> list[Any]:
    return sorted({check_count(f"each of {name}", value) for value in _listed(name, values)})
