"""Indexers for a dense MLA model: making them, and their file."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from sparse_attn.config import SparseMLAConfig, check_count
from sparse_attn.gates.files import Format, Provenance, damaged, file_in, read_weights, write_weights
from sparse_attn.hf.families import INDEXER_SIZES, find_decoder, indexed_layers, layer_config, target_of
from sparse_attn.hf.identity import check_related, provenance_of
from sparse_attn.modules import Indexer

INDEXER_FILE = "indexer.safetensors"
INDEXER = Format("indexer", "an", "make one with `sparse-attn convert`")
FEWEST_HEADS, MOST_HEADS = 16, 64

IndexerSource = str | os.PathLike[str]

_FITTED = ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim")


class Indexers(nn.ModuleList):
    """One for each layer of a model."""

    def __init__(self, config: SparseMLAConfig, layers: int, backend: str = "auto") -> None:
        super().__init__(Indexer(config, backend=backend) for _ in range(layers))
        self.config, self.budget = config, next(iter(self)).budget
        self.provenance: Provenance | None = None

    def __iter__(self) -> Iterator[Indexer]:
        return cast(Iterator[Indexer], super().__iter__())

    def save(self, path: IndexerSource) -> Path:
        """Write a ``.safetensors`` file, or ``indexer.safetensors`` in a folder, in bfloat16; return it."""
        metadata = {
            "model": json.dumps(_dimensions(self.config, len(self))),
            "sizes": json.dumps({name: getattr(self.config, name) for name in INDEXER_SIZES}),
        }
        return write_weights(
            file_in(path, INDEXER_FILE), self.state_dict(), metadata, INDEXER, self.provenance
        )


def open_indexers(source: IndexerSource, decoder: Any, budget: Any = None, backend: str = "auto") -> Indexers:
    """Return float32 indexers that fit ``decoder``: untrained for ``"new"``, else those of a file."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f'indexer must be a path or "new", got {type(source).__name__}')
    check_convertible(decoder)
    if budget is not None:
        budget = check_count("an indexer's budget", budget)
    chosen = {} if budget is None else {"index_topk": budget}
    config, layers = cast(SparseMLAConfig, layer_config(decoder)), len(decoder.layers)
    if source != "new":
        indexers = _read(file_in(source, INDEXER_FILE), config, layers, chosen, backend)
        check_related(indexers.provenance, decoder, "indexers")
        return indexers
    if indexed_layers(decoder):
        raise ValueError('indexer="new" would discard the indexers that the model has; leave it out')
    return Indexers(replace(config, **_new_sizes(decoder.config) | chosen), layers, backend)


def save_indexers(model: nn.Module, path: str | os.PathLike[str]) -> Path:
    """Write the indexers that ``sparsify`` added to a model, for its ``indexer=``.

    An earlier indexer file is replaced, and any other file is refused.

    Args:
        model: The model. If it is sharded, every rank must make this call.
        path: A ``.safetensors`` file, or a folder for ``indexer.safetensors``.

    Returns:
        The file.
    """
    return gather_indexers(model).save(path)


def gather_indexers(model: nn.Module, state: Mapping[str, Tensor] | None = None) -> Indexers:
    """Return the added indexers of ``model``, or of its ``state`` dict. Of a sharded one, all ranks must."""
    decoder = find_decoder(model)
    check_converted(decoder)
    tensors = {}
    for name, tensor in (decoder.state_dict() if state is None else state).items():
        layer, found, rest = name.partition(".self_attn.indexer.")
        if found:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            tensors[f"{layer.rpartition('.')[2]}.{rest}"] = whole
    config = cast(SparseMLAConfig, layer_config(decoder))
    provenance = provenance_of(model, with_indexers=False)
    try:
        return _assemble(config, len(decoder.layers), tensors, provenance)
    except RuntimeError as error:
        raise ValueError(f"indexers must have plain weights; merge any adapters first ({error})") from error


def check_convertible(decoder: Any) -> None:
    if target_of(decoder) != "mla":
        way_out = "load it with dense=True or --without-indexer" if indexed_layers(decoder) else "use a gate"
        raise ValueError(
            f"indexers can be added to a deepseek_v2 or deepseek_v3 model, got {type(decoder).__name__}; "
            + way_out
        )


def has_added_indexers(decoder: Any) -> bool:
    return target_of(decoder) == "mla" and bool(indexed_layers(decoder))


def check_converted(decoder: Any) -> None:
    if not has_added_indexers(decoder):
        raise ValueError(
            f"model must have indexers from sparsify(model, indexer=...), got a {type(decoder).__name__} "
            "without any such; save_pretrained saves it as it is"
        )


def _new_sizes(source: Any) -> dict[str, Any]:
    """Those that the model's config names, else DeepSeek-V3.2's, with fewer heads for a smaller model."""
    usual = {name: getattr(SparseMLAConfig, name) for name in INDEXER_SIZES}
    usual["index_n_heads"] = min(MOST_HEADS, max(FEWEST_HEADS, source.num_attention_heads // 2))
    return {
        name: size if getattr(source, name, None) is None else getattr(source, name)
        for name, size in usual.items()
    }


def _read(file: Path, config: SparseMLAConfig, layers: int, chosen: dict[str, Any], backend: str) -> Indexers:
    tensors, metadata, provenance = read_weights(file, INDEXER)
    ours = _dimensions(config, layers)
    try:
        theirs, sizes = json.loads(metadata["model"]), json.loads(metadata["sizes"])
        if (other := next((name for name in ours if theirs[name] != ours[name]), None)) is None:
            config = replace(config, **{name: sizes[name] for name in INDEXER_SIZES} | chosen)
            return _assemble(config, layers, tensors, provenance, backend)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(file, f"its metadata do not describe its weights ({error})", INDEXER) from error
    raise ValueError(
        f"{file} must be made for this model, whose {other} is {ours[other]}, got indexers for another "
        f"model, with {theirs[other]}; {INDEXER.source}"
    )


def _assemble(
    config: SparseMLAConfig,
    layers: int,
    tensors: Mapping[str, Tensor],
    provenance: Provenance | None,
    backend: str = "auto",
) -> Indexers:
    with torch.device("meta"):  # so that wrong sizes allocate nothing
        indexers = Indexers(config, layers, backend)
    indexers.load_state_dict(tensors, assign=True)
    indexers.provenance = provenance
    return indexers


def _dimensions(config: SparseMLAConfig, layers: int) -> dict[str, int | None]:
    return {"num_hidden_layers": layers} | {name: getattr(config, name) for name in _FITTED}
