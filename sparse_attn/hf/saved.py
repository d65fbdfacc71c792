"""The settings that are saved with a model or an adapter, and which ``sparsify`` takes as its defaults.

They are a record in the config, which every loader carries along. Weights of their own are files beside it.
"""

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from sparse_attn.gates import BlockRange, FixedBudget, Gate, Phases, Sampling, Threshold, load_gate
from sparse_attn.gates.files import GATE, check_replaceable
from sparse_attn.hf.families import find_decoder, indexed_layers
from sparse_attn.hf.identity import provenance_of
from sparse_attn.hf.indexers import INDEXER, INDEXER_FILE, Indexers
from sparse_attn.hf.settings import Settings
from sparse_attn.hf.step import is_selected
from sparse_attn.outputs import digest, staging

KEY = "sparse_attn"
VERSION = 1

# In a subfolder, because some loaders take every safetensors file of the top folder for the model's weights.
GATE_PATH = "sparse-attn/gate.safetensors"

Record = dict[str, Any]

_RULES = {rule.__name__: rule for rule in (FixedBudget, Threshold, Sampling, BlockRange, Phases)}


def check_folder(folder: Path) -> None:
    """Refuse a ``folder`` in which saving a model would replace a file that no such save wrote."""
    if folder.is_file():
        raise ValueError(f"a model is saved to a folder, got the file {folder}")
    check_replaceable(folder / GATE_PATH, str(GATE), GATE.matches)


def add_record(
    model: nn.Module, folder: Path, *, indexers: Indexers | None = None, adapter: bool = False
) -> None:
    """Add the settings of a sparsified ``model`` to the config that has just been saved in ``folder``.

    Args:
        model: If it has been set to stock attention, the config is left with no record.
        folder: Where its gate goes too, if that needs a file.
        indexers: Those that were added to it, if the checkpoint loads without them.
        adapter: Whether the config is an adapter's.
    """
    name, decoder = ADAPTER_CONFIG_NAME if adapter else CONFIG_NAME, find_decoder(model)
    config = holder = json.loads((folder / name).read_bytes())
    if adapter:  # peft drops the fields that it does not know, and keeps whatever this one holds
        holder = config["auto_mapping"] = config.get("auto_mapping") or {}
    holder.pop(KEY, None)
    if indexers is not None:
        check_replaceable(folder / INDEXER_FILE, str(INDEXER), INDEXER.matches)
    with staging(folder) as scratch:
        indexer_file = None if indexers is None else indexers.save(scratch / INDEXER_FILE)
        if is_selected(decoder.config):
            record = holder[KEY] = _record(decoder.sparsified.settings, scratch, indexer_file)
            if adapter and any(scratch.iterdir()):  # a loaded adapter does not know where it came from
                record["folder"] = str(folder)
        (scratch / name).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def find_record(model: nn.Module) -> Any:
    """Return the record that ``model`` was loaded with, or None."""
    return next((holder[KEY] for holder in _holders(model) if KEY in holder), None)


def with_saved(settings: Settings, model: nn.Module) -> Settings:
    """Fill in what ``settings`` leave open from the record that ``model`` was loaded with, if it has one."""
    if (record := find_record(model)) is None:
        return settings
    if not isinstance(record, dict) or record.get("version") != VERSION:
        raise ValueError(
            f"the model's saved {KEY} settings must be of version {VERSION}, got {record!r}; upgrade "
            "sparse-attn, or drop them with unsparsify(model)"
        )
    try:
        return _merge(settings, record, model)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"the model's saved {KEY} settings are damaged ({error!r}); drop them with unsparsify(model)"
        ) from error


def forget(model: nn.Module) -> None:
    """Drop the records that ``model`` was loaded with."""
    for holder in _holders(model):
        holder.pop(KEY, None)


def _record(settings: Settings, folder: Path, indexers: Path | None) -> Record:
    """Return the record of ``settings``, and write their gate into ``folder`` unless a name makes it."""
    gate: str | dict[str, str] | None = settings.gate_name
    if gate is None and isinstance(settings.gate, Gate):
        gate = {"file": GATE_PATH, "sha256": digest(settings.gate.save(folder / GATE_PATH))}
    return {
        "version": VERSION,
        "gate": gate,
        "indexer": None if indexers is None else {"file": indexers.name, "sha256": digest(indexers)},
        "budget": _as_json(settings.budget),
        "candidates": _as_json(settings.candidates),
        "kv_cache": settings.kv_cache,
        "reuse": settings.reuse,
    }


def _merge(given: Settings, record: Record, model: nn.Module) -> Settings:
    """Another gate, indexer or tolerance brings a selection of its own, in the place of the saved one."""
    saved = {"kv_cache": record["kv_cache"]}
    has_indexers = bool(indexed_layers(find_decoder(model)))
    indexed = has_indexers or record["indexer"] is not None
    if given.indexer is not None and not indexed:  # the saved gate and budget were for dense attention
        return _filled(given, saved)
    saved["reuse"] = record["reuse"]
    if indexed and given.indexer is None:
        saved["budget"] = record["budget"]
        if not has_indexers:
            saved["indexer"] = _find(record, "indexer", model)
    if given.gate is None:
        saved["gate"] = _open_gate(record, model) if isinstance(record["gate"], dict) else record["gate"]
        if given.tolerance is None:
            selection = "candidates" if indexed else "budget"
            saved[selection] = _from_json(record[selection])
    return _filled(given, saved)


def _filled(given: Settings, saved: dict[str, Any]) -> Settings:
    return replace(given, **{name: value for name, value in saved.items() if getattr(given, name) is None})


def _holders(model: nn.Module) -> list[dict[str, Any]]:
    """Return the dicts in which a record may lie: the adapters' first, as they were trained last."""
    adapters = [one for module in model.modules() for one in vars(module).get("peft_config", {}).values()]
    configs = [vars(module.config) for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [adapter.auto_mapping for adapter in adapters if adapter.auto_mapping] + configs


def _open_gate(record: Record, model: nn.Module) -> Gate:
    """The gate was saved with these very weights, however far training has taken them from its teacher's."""
    gate = load_gate(_find(record, "gate", model))
    if gate.provenance is not None:
        gate.provenance = replace(gate.provenance, fingerprint=provenance_of(model).fingerprint)
    return gate


def _find(record: Record, argument: str, model: nn.Module) -> str:
    """Return the path of the file that ``record`` names for ``argument``, in a folder or from the hub."""
    name = record[argument]["file"]
    config = next(module.config for module in model.modules() if isinstance(module, PreTrainedModel))
    source = record.get("folder") or config.name_or_path or ""
    revision = None if "folder" in record else getattr(config, "_commit_hash", None)
    way_out = f"load it with sparse_attn.hf.load_model from where it is now, or pass {argument}="
    try:
        file = str(cached_file(source, name, revision=revision))
    except (OSError, ValueError) as error:
        raise ValueError(f"the model was saved with {name}, and {source!r} has none; {way_out}") from error
    if digest(Path(file)) != record[argument]["sha256"]:
        raise ValueError(f"{file} is not the {argument} that the model was saved with; {way_out}")
    return file


def _as_json(selection: Any) -> Any:
    if type(selection) not in _RULES.values():
        return selection
    values = {field.name: _as_json(getattr(selection, field.name)) for field in fields(selection)}
    return {"rule": type(selection).__name__, **values}


def _from_json(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    return _RULES[stored["rule"]](**{name: _from_json(one) for name, one in stored.items() if name != "rule"})
