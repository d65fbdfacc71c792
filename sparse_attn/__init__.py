"""Fast, exact sparse attention for long contexts."""

import os
from typing import TypeVar

from torch import nn

from sparse_attn.cache import KVCache, LatentCache, PoolFullError, SequencePool
from sparse_attn.config import SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection
from sparse_attn.modules import Indexer, SparseGQA, SparseMLA
from sparse_attn.modules.ledger import indexer_loss, tie_indexer_loss

__version__ = "0.2.0"

__all__ = [
    "Indexer",
    "KVCache",
    "LatentCache",
    "PoolFullError",
    "SequencePool",
    "SparseGQA",
    "SparseGQAConfig",
    "SparseMLA",
    "SparseMLAConfig",
    "indexer_loss",
    "sparsify",
    "tie_indexer_loss",
]

_Model = TypeVar("_Model", bound=nn.Module)


def sparsify(
    model: _Model,
    *,
    budget: Selection | None = None,
    gate: Gate | str | os.PathLike[str] | None = None,
    candidates: Selection | None = None,
    indexer: str | os.PathLike[str] | None = None,
    kv_cache: str = "auto",
    offload: bool = False,
    reuse: int = 1,
    backend: str = "auto",
) -> _Model:
    """Put sparse attention into a transformers model, and return the model.

    Each query attends to ``budget`` tokens: by default the model's ``index_topk``, else the gate's budget.
    ``gate`` is a path, a hub id, a ``Gate`` or ``"mean"``. A model without an indexer needs one; in front
    of an indexer it passes on ``candidates`` tokens. ``kv_cache`` is ``"auto"`` or ``"fp8"``, ``offload``
    keeps MLA's latents in host memory, and ``backend`` is handed to the ops. With ``reuse=n`` only every n-th
    indexer runs, and the layers after it attend to its picks. Weights are shared and keep their names. A
    second call replaces the settings of the first.

    ``indexer`` gives a ``deepseek_v2`` or ``deepseek_v3`` model indexers: untrained ones for ``"new"``, else
    those of that file or folder. They become weights of the model, and ``budget`` its ``index_topk``.
    """
    from sparse_attn.hf.install import install  # here, because transformers takes seconds to import

    install(model, budget, gate, candidates, indexer, kv_cache, offload, reuse, backend)
    return model
