"""The ways to sparsify a model that an evaluation compares."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparse_attn.gates import Gate, MeanGate
from sparse_attn.gates.base import AUTO, DEFAULT_BUDGET, DEFAULT_TOLERANCE
from sparse_attn.gates.selection import Selection
from sparse_attn.hf import describe
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.gate_sources import GateSource, open_gate
from sparse_attn.hf.identity import check_related
from sparse_attn.hf.indexers import IndexerSource, open_indexers
from sparse_attn.hf.install import install
from sparse_attn.hf.saved import find_record, with_saved
from sparse_attn.hf.settings import Settings


@dataclass(frozen=True)
class Setting:
    """A name, and the arguments of ``sparsify``."""

    name: str
    budget: Selection | str | None = None  # None is dense attention
    candidates: Selection | str | None = None
    gate: GateSource | None = None
    reuse: int = 1
    indexer: IndexerSource | None = None  # a file of them, for a dense MLA model
    tolerance: float | None = None

    def apply(self, model: Any) -> Any:
        """Sparsify ``model`` in just this way, whatever settings were saved with it."""
        settings = Settings(
            budget=self.budget,
            tolerance=self.tolerance,
            gate=self.gate,
            candidates=self.candidates,
            indexer=self.indexer,
            reuse=self.reuse,
        )
        install(model, settings)
        return model

    def reusing(self, layers: int) -> "Setting":
        return self if layers == 1 else replace(self, name=f"{self.name}, reuse {layers}", reuse=layers)


def names_of(sources: Sequence[GateSource]) -> dict[str, GateSource]:
    """Return ``sources`` by printable names: a path as it was given, and a ``Gate`` by its place."""
    names = [
        os.fspath(source) if isinstance(source, str | os.PathLike) else f"gate {number}"
        for number, source in enumerate(sources, 1)
    ]
    spelled = ("".join(char if char.isprintable() else ascii(char)[1:-1] for char in name) for name in names)
    return dict(zip(spelled, sources, strict=True))


def saved_setting(model: Any) -> Setting | None:
    """Return the setting that ``model`` was saved with, if it was sparse then."""
    if find_record(model) is None:
        return None
    saved = with_saved(Settings(), model)
    return Setting("saved", saved.budget, saved.candidates, saved.gate, saved.reuse or 1, saved.indexer)


def gate_settings(
    model: Any,
    sources: Mapping[str, GateSource],
    budgets: Sequence[int] = (),
    candidates: int | None = None,
    tolerances: Sequence[float] = (),
) -> list[Setting]:
    """Return each gate at each budget and tolerance, after an indexer's own settings if the model has one."""
    if describe(model).target != "indexer":
        if candidates:
            raise ValueError("--candidates is for a model with an indexer; pass --budgets")
        return [
            Setting(name, size, None, gate, tolerance=tolerance)
            for name, gate in _open_gates(model, sources or {"keys": "keys"}).items()
            for size, tolerance in _selections(budgets, tolerances, gate.budget)
        ]
    gates = _open_gates(model, sources)
    budgets = budgets or [find_decoder(model).config.index_topk]
    if candidates and (not gates or candidates < max(budgets)):
        raise ValueError(f"--candidates needs a --gate, and must be at least the budget of {max(budgets)}")
    if tolerances and not gates:
        raise ValueError("--tolerances needs a --gate in front of the model's indexer")
    sizes = [candidates] if candidates else []
    return [Setting("indexer", budget) for budget in budgets] + [
        Setting(name, budget, size, gate, tolerance=tolerance)
        for name, gate in gates.items()
        for budget in budgets
        for size, tolerance in _selections(sizes, tolerances, _candidates_of(gate, budget))
    ]


def indexer_settings(model: Any, files: dict[str, Any], budgets: Sequence[int] = ()) -> list[Setting]:
    """Return each file of indexers at each budget, for a dense MLA ``model``."""
    own = {name: open_indexers(file, find_decoder(model)).budget for name, file in files.items()}
    return [
        Setting(name, budget, indexer=file)
        for name, file in files.items()
        for budget in budgets or [own[name]]
    ]


def _selections(
    sizes: Sequence[int], tolerances: Sequence[float], default: int | str
) -> list[tuple[int | str, float | None]]:
    """Return what a gate is to keep, each with its tolerance if it has one."""
    asked: list[tuple[int | str, float | None]] = [(size, None) for size in sizes]
    asked += [(AUTO, tolerance) for tolerance in tolerances]
    return asked or [(default, DEFAULT_TOLERANCE if default == AUTO else None)]


def _candidates_of(gate: Gate, budget: int) -> int | str:
    return gate.budget if isinstance(gate.budget, str) else max(gate.budget, budget)


def _open_gates(model: Any, sources: Mapping[str, GateSource]) -> dict[str, Gate]:
    """Open the gates. The mean gets the blocks, budget and layers of the first other, to compare alike."""
    spec = describe(model)
    gates = {name: open_gate(source, spec, DEFAULT_BUDGET) for name, source in sources.items()}
    for gate in gates.values():
        check_related(gate.provenance, find_decoder(model), "a gate")
    others = [gate for name, gate in gates.items() if sources[name] != "mean"]
    if sources.get("mean") == "mean" and others:
        like = others[0]
        gates["mean"] = MeanGate(
            spec, block_size=like.block_size, budget=like.budget, dense_layers=like.dense_layers
        )
    return gates
