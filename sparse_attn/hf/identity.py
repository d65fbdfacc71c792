"""Knowing a model by its weights: whether it is the same model, and whether it is a relative.

A fingerprint holds the signs of a few thousand weights. Fine-tuning, rounding and quantising flip few of
them, while an unrelated model agrees on half. Weights that cannot be read here count neither way.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from random import Random
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from sparse_attn.gates.files import Provenance, bytes_of
from sparse_attn.hf.families import find_decoder

MATRICES = 16  # of the attention, and as many of the indexers
SIGNS = 256  # of each matrix
MIN_AGREEMENT = 0.6  # with 4,096 signs, 12 standard deviations above chance
MIN_COMPARED = 200  # with fewer signs, a model is given the benefit of the doubt
EMBEDDINGS = "embeddings"  # which quantisers seldom touch. Only the first rows count, as vocabularies grow
EMBEDDING_ROWS = 1024
_STRIDE = 2_654_435_761  # between sampled elements, modulo their number. Files depend on it
_NO_ARITHMETIC = re.compile(r"use_cache|return_dict|output_.*|.*_token_id")


def provenance_of(model: nn.Module, *, with_indexers: bool = True) -> Provenance:
    """Return the record that ties a gate to ``model``, as its ``provenance``.

    Args:
        model: A stock or sparsified model.
        with_indexers: Whether its indexers are part of the fingerprint.

    Returns:
        The model's name and fingerprint.
    """
    decoder = find_decoder(model)
    matrices = list(_matrices(decoder))
    indexers = [name for name in matrices if ".indexer." in name]
    attention = [
        name for name in matrices if name not in indexers and ("attn" in name or "attention" in name)
    ]
    parts = {"weights": [EMBEDDINGS, *_some(attention)], "indexers": _some(indexers) if with_indexers else []}
    samples = {
        part: {name: sample for name in names if (sample := _sample(decoder, name))}
        for part, names in parts.items()
    }
    return Provenance(_public_name(model, decoder), {"hidden_size": decoder.config.hidden_size, **samples})


def check_related(
    provenance: Provenance | None, decoder: Any, noun: str, new_indexers: nn.ModuleList | None = None
) -> None:
    """Refuse a ``decoder`` that is neither the model of ``provenance`` nor a fine-tune of it.

    Args:
        provenance: Of a gate or of indexers. Without one, every model passes.
        decoder: The model's decoder.
        noun: What the error calls them.
        new_indexers: Those that the model is about to get, one for each layer.
    """
    if provenance is None:
        return
    fingerprint = provenance.fingerprint
    indexed = decoder if new_indexers is None else _holding(new_indexers)
    difference = (
        _other_size(fingerprint["hidden_size"], decoder.config.hidden_size)
        or _disagreement("weights", fingerprint["weights"], decoder)
        or _disagreement("indexers' weights", fingerprint["indexers"], indexed)
    )
    if difference:
        raise ValueError(
            f"{noun} must be made for this model or one that it was fine-tuned from, got {noun} of another "
            f"model, {provenance.model!r}: {difference}; distil anew, or first load the model's weights if "
            "they are yet to come"
        )


def model_settings(model: nn.Module) -> dict[str, Any]:
    """Return JSON values that change with the model's weights or arithmetic, and not with where it lies."""
    decoder = find_decoder(model)
    numbers = {
        f"{name} in the model's config": value
        for name, value in decoder.config.to_dict().items()
        if name == "rope_parameters"
        or (isinstance(value, int | float) and not _NO_ARITHMETIC.fullmatch(name))
    }
    return {"model, by its weights' digest": weights_digest(decoder), **numbers}


def weights_digest(module: nn.Module) -> str:
    """Return a digest of every weight, rounded to bfloat16 so that the dtype of loading does not matter.

    Names and order are left out, since transformers' releases change them.
    """
    tensors = (_dequantized(tensor) for tensor in module.state_dict().values())
    digests = [hashlib.sha256(bytes_of(tensor.bfloat16())).digest() for tensor in tensors]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _public_name(model: nn.Module, decoder: Any) -> str:
    """Return the hub id, or the folder's own name: gates are shared, and a path tells of its owner."""
    name = getattr(model, "config", decoder.config).name_or_path or decoder.config.model_type
    return Path(name).resolve().name if Path(name).exists() or Path(name).is_absolute() else name


def _matrices(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the stock model's names of the outermost modules that have a matrix for a ``weight``."""
    for name, child in module.named_children():
        if getattr(getattr(child, "weight", None), "ndim", None) == 2:
            yield prefix + name
        else:  # checkpointing, FSDP and torch.compile keep what they wrap under a private name
            yield from _matrices(child, prefix if name.startswith("_") else f"{prefix}{name}.")


def _some(names: list[str]) -> list[str]:
    return Random(0).sample(names, min(MATRICES, len(names)))


def _holding(indexers: nn.ModuleList) -> nn.Module:
    """Return ``indexers`` under the names that they will have in a decoder."""
    layers = (nn.ModuleDict({"self_attn": nn.ModuleDict({"indexer": indexer})}) for indexer in indexers)
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


def _other_size(theirs: int, ours: int) -> str | None:
    return None if theirs == ours else f"its hidden size is {theirs}, not {ours}"


def _disagreement(part: str, samples: Mapping[str, Any], root: nn.Module) -> str | None:
    agreed = []
    for name, theirs in samples.items():
        ours = _sample(root, name)
        if ours and ours["shape"] == theirs["shape"]:  # packed or plainly sharded weights have another
            pairs = zip(ours["signs"], theirs["signs"], strict=True)
            agreed += [one == other for one, other in pairs if "0" not in (one, other)]
    if len(agreed) < MIN_COMPARED or sum(agreed) >= MIN_AGREEMENT * len(agreed):
        return None
    return f"{sum(agreed) / len(agreed):.0%} of the sampled {part} agree in sign, and chance gives 50%"


@torch.no_grad()
def _sample(root: Any, name: str) -> dict[str, Any] | None:
    """Return the shape of a matrix and the signs of its sampled elements, or None if it cannot be read."""
    try:
        module = root.get_input_embeddings() if name == EMBEDDINGS else root.get_submodule(name)
        module = getattr(module, "base_layer", module)  # under an adapter
        with align_module_device(module):  # fetches offloaded weights
            weight = module.weight
            rows, columns = weight.shape
            if name == EMBEDDINGS:
                if rows < root.config.vocab_size:  # one rank's part, which may begin anywhere
                    return None
                rows = min(rows, EMBEDDING_ROWS)
            return {"shape": [rows, columns], "signs": _signs(weight, rows, columns)}
    except (AttributeError, RuntimeError, ValueError):  # absent, flattened, or quantised in an unknown way
        return None


def _signs(weight: Tensor, rows: int, columns: int) -> str:
    """Return ``+`` or ``-`` for each sampled element, and ``0`` for one that is zero or not here."""
    local, (own_rows, own_columns) = _local_part(weight)
    local = _dequantized(local)
    signs = ["0"] * min(SIGNS, rows * columns)
    places = {number: divmod(number * _STRIDE % (rows * columns), columns) for number in range(len(signs))}
    here = {
        n: (row, column) for n, (row, column) in places.items() if row in own_rows and column in own_columns
    }
    if here and not local.is_meta and local.dtype.is_signed:  # unsigned codes have an offset
        row_numbers = [row - own_rows.start for row, _ in here.values()]
        column_numbers = [column - own_columns.start for _, column in here.values()]
        for number, value in zip(here, local[row_numbers, column_numbers].float().tolist(), strict=True):
            signs[number] = "+" if value > 0 else "-" if value < 0 else "0"
    return "".join(signs)


def _local_part(weight: Tensor) -> tuple[Tensor, list[range]]:
    """Return this rank's part of ``weight``, with its rows and columns. No other rank is waited for."""
    spans = [range(size) for size in weight.shape]
    if not isinstance(weight, DTensor):
        return weight, spans
    mesh = weight.device_mesh
    for axis, placement in enumerate(weight.placements):
        if type(placement) is Shard:
            span = spans[placement.dim]
            size = -(-len(span) // mesh.size(axis))
            spans[placement.dim] = span[mesh.get_local_rank(axis) * size :][:size]
        elif not isinstance(placement, Replicate):  # strided or partial
            return weight.to_local(), [range(0), range(0)]
    return weight.to_local(), spans


def _dequantized(tensor: Tensor) -> Tensor:
    """Return the plain values of a quantiser's tensor subclass."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.dequantize()
