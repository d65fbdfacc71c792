"""Fast, exact sparse attention for long contexts."""

import os
from typing import TypeVar

from torch import nn

from sparse_attn.batch import Batch, Group, Plan
from sparse_attn.cache import (
    Buffers,
    BufferSpec,
    GrowingPlanner,
    KVCache,
    LatentCache,
    PoolFullError,
    SequencePool,
    StaticPlanner,
)
from sparse_attn.config import SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection
from sparse_attn.modules import GQAAttention, Indexer, SparseGQA, SparseMLA
from sparse_attn.modules.aux_loss import indexer_loss, tie_indexer_loss
from sparse_attn.nsa import NativeSparseAttention, NSAConfig

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "BufferSpec",
    "Buffers",
    "GQAAttention",
    "Group",
    "GrowingPlanner",
    "Indexer",
    "KVCache",
    "LatentCache",
    "NSAConfig",
    "NativeSparseAttention",
    "Plan",
    "PoolFullError",
    "SequencePool",
    "SparseGQA",
    "SparseGQAConfig",
    "SparseMLA",
    "SparseMLAConfig",
    "StaticPlanner",
    "indexer_loss",
    "sparsify",
    "tie_indexer_loss",
    "unsparsify",
]

_Model = TypeVar("_Model", bound=nn.Module)


def sparsify(
    model: _Model,
    *,
    budget: Selection | str | None = None,
    tolerance: float | None = None,
    gate: Gate | str | os.PathLike[str] | None = None,
    candidates: Selection | str | None = None,
    indexer: str | os.PathLike[str] | None = None,
    kv_cache: str | None = None,
    offload: bool = False,
    reuse: int | None = None,
    backend: str = "auto",
) -> _Model:
    """Put sparse attention into a transformers model, in place.

    Weights are shared and keep their names. A second call replaces the settings of the first. If the model
    or its adapter was saved while sparsified, the settings that it had then are the defaults.

    Args:
        model: A decoder with GQA, MHA or DeepSeek's latent attention, or a model that holds one.
        budget: The tokens that each query attends to: by default the model's ``index_topk``, else the gate's
            budget. Without an indexer, also a rule, or ``"auto"`` for the blocks that matter to each query.
        tolerance: For ``"auto"``, the mean KL divergence from dense attention to accept; by default 0.003.
        gate: A path, a hub id, a ``Gate``, ``"keys"`` or ``"mean"``. A model without an indexer gets
            ``"keys"`` by default, which needs no training.
        candidates: What a gate passes on to an indexer: tokens, a rule or ``"auto"``.
        indexer: For a dense MLA model, a file or folder of indexers to add, or ``"new"`` for untrained ones.
            They become weights of the model, and ``budget`` its ``index_topk``.
        kv_cache: ``"auto"``, by default, or ``"fp8"``.
        offload: Whether to keep MLA's latents in host memory.
        reuse: With n, only every n-th indexer runs, and the layers after it attend to the same tokens.
        backend: Handed to the ops.

    Returns:
        The model.
    """
    from sparse_attn.hf.install import install  # here, because transformers takes seconds to import
    from sparse_attn.hf.saved import with_saved
    from sparse_attn.hf.settings import Settings

    settings = Settings(
        budget=budget,
        tolerance=tolerance,
        gate=gate,
        candidates=candidates,
        indexer=indexer,
        kv_cache=kv_cache,
        offload=offload,
        reuse=reuse,
        backend=backend,
    )
    install(model, with_saved(settings, model))
    return model


def unsparsify(model: _Model) -> _Model:
    """Give a sparsified model its stock attention back, in place.

    Weights, adapters and hooks stay. Indexers that ``sparsify`` added are dropped, so save them first.
    Settings that were saved with the model are forgotten.

    Args:
        model: What ``sparsify`` was given. A stock model is left as it is.

    Returns:
        The model.
    """
    from sparse_attn.hf.install import uninstall
    from sparse_attn.hf.saved import forget

    uninstall(model)
    forget(model)
    return model
