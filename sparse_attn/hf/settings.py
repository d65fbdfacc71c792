"""From the arguments of ``sparsify`` to a selector for each layer."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sparse_attn.config import LayerConfig, SparseMLAConfig, check_count
from sparse_attn.gates import FixedBudget, Gate, GateSpec, Phases, Threshold
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.gates.selection import Rule, Selection, resolve, rules_of
from sparse_attn.hf.families import (
    attention_modules,
    describe,
    find_decoder,
    gated_layers,
    layer_config,
    layer_type,
    stock_of,
    window_of,
)
from sparse_attn.hf.gate_sources import GateSource, open_gate
from sparse_attn.hf.identity import check_related
from sparse_attn.hf.indexers import Indexers, IndexerSource, open_indexers
from sparse_attn.modules.layer import CANDIDATES_PER_TOKEN, make_selector
from sparse_attn.selectors import Dense, Selector, SharedIndices, Sharing, SlidingWindow


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of ``sparsify``."""

    budget: Selection | str | None = None
    tolerance: float | None = None
    gate: GateSource | None = None
    candidates: Selection | str | None = None
    indexer: IndexerSource | None = None
    kv_cache: str | None = None
    offload: bool = False
    reuse: int | None = None
    backend: str = "auto"
    gate_name: str | None = None  # "keys" or "mean", once ``gate`` has been made from that name


@dataclass(frozen=True)
class Choice:
    config: LayerConfig
    selectors: dict[int, Selector]
    indexers: Indexers | None  # to be added
    settings: Settings  # with the gate opened, and the defaults worked out


def choose(decoder: Any, settings: Settings) -> Choice:
    config, modules, gated = layer_config(decoder), attention_modules(decoder), gated_layers(decoder)
    reuse, added = check_count("reuse", 1 if settings.reuse is None else settings.reuse), None
    settings, kind = replace(settings, reuse=reuse), layer_type(decoder)
    if settings.indexer is not None:
        added = open_indexers(settings.indexer, decoder, settings.budget, settings.backend)
        config = added.config
    if isinstance(config, SparseMLAConfig) and config.index_topk is not None:
        budget = config.index_topk if settings.budget is None else settings.budget
        config = replace(config, index_topk=check_count("an indexer's budget", budget))
        settings = _behind_indexer(settings, GateSpec.of(config, gated), config)
        selecting = list(modules) if kind is None or kind.shares_indices else gated
        selection, sources = settings.candidates, _sources(selecting, gated, reuse)
    else:
        settings = _without_indexer(settings, decoder) if gated else _all_sliding(settings, decoder)
        selection, sources = settings.budget, {}
    gate: Any = settings.gate
    check_related(gate and gate.provenance, decoder, "a gate", added)

    selectors: dict[int, Selector] = {}
    for number, module in modules.items():
        if (source := sources.get(number, number)) != number:
            selectors[number] = SharedIndices(selectors[source], source)
        elif number in gated:
            make = make_selector if kind is None else partial(kind.make_selector, stock_of(module))
            selectors[number] = make(config, gate, number, selection, settings.backend)  # type: ignore[arg-type]
        else:
            window = window_of(decoder.config, module)
            selectors[number] = Dense() if window is None else SlidingWindow(window)
    for source in {source for number, source in sources.items() if source != number}:
        selectors[source] = Sharing(selectors[source], source)
    return Choice(config, selectors, added, settings)


def selection_sizes(model: Any) -> dict[str, Any]:
    """Return the settings of a sparsified ``model`` that have defaults, with those worked out."""
    settings = find_decoder(model).sparsified.settings
    return {name: getattr(settings, name) for name in ("budget", "candidates", "kv_cache", "reuse")}


def _behind_indexer(settings: Settings, spec: GateSpec, config: Any) -> Settings:
    budget, gate = config.index_topk, None
    if settings.gate is not None:
        gate = open_gate(settings.gate, spec, CANDIDATES_PER_TOKEN * budget)
        settings = replace(settings, gate_name=_name_of(settings.gate))
    return replace(settings, budget=budget, gate=gate, candidates=_candidates(settings, gate, budget))


def _without_indexer(settings: Settings, decoder: Any) -> Settings:
    _refuse_indexer_options(settings)
    source = "keys" if settings.gate is None else settings.gate
    gate = open_gate(source, describe(decoder), DEFAULT_BUDGET)
    budget = resolve(gate, settings.budget, settings.tolerance)
    return replace(settings, gate=gate, gate_name=_name_of(source), budget=budget)


def _name_of(source: GateSource | None) -> str | None:
    return source if isinstance(source, str) and source in ("keys", "mean") else None


def _all_sliding(settings: Settings, decoder: Any) -> Settings:
    """No layer is left for a gate to serve, so one that is made on the spot is simply not made."""
    _refuse_indexer_options(settings)
    if settings.gate is not None and _name_of(settings.gate) is None:
        describe(decoder)
    return replace(settings, gate=None, budget=None)


def _refuse_indexer_options(settings: Settings) -> None:
    if settings.candidates is not None:
        raise ValueError(
            f"candidates are for an indexer, got {settings.candidates!r} and no indexer; pass budget"
        )
    if settings.reuse != 1:
        raise ValueError(f"reuse is for a model with indexers, got {settings.reuse} and none; leave it out")


def _sources(layers: list[int], indexed: list[int], reuse: int) -> dict[int, int]:
    """Let one of every ``reuse`` indexers select for the layers up to the next; return each layer's."""
    running = indexed[::reuse]
    if running[0] != layers[0]:
        raise ValueError('layer 0 is "shared", so a "full" one must come before it')
    return {number: max(source for source in running if source <= number) for number in layers}


def _candidates(settings: Settings, gate: Gate | None, budget: int) -> Selection | None:
    """Return what ``gate`` passes on to an indexer that keeps ``budget`` tokens."""
    if gate is None:
        for name in ("candidates", "tolerance"):
            if (given := getattr(settings, name)) is not None:
                raise ValueError(
                    f"{name} needs a gate before the indexer, got {given!r} and no gate; pass gate="
                )
        return None
    candidates = resolve(gate, settings.candidates, settings.tolerance, CANDIDATES_PER_TOKEN * budget)
    if isinstance(candidates, Threshold):
        return replace(candidates, at_least=max(candidates.at_least, budget))
    if not isinstance(candidates, Rule | Phases):
        candidates = check_count("candidates", candidates)
        if settings.candidates is None:
            return max(candidates, budget)
    if any(isinstance(rule, FixedBudget) and rule.tokens < budget for rule in rules_of(candidates)):
        raise ValueError(f"candidates must be at least the budget ({budget}), got {candidates!r}")
    return candidates
