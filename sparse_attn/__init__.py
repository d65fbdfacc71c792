"""Fast, exact sparse attention for long contexts."""

from typing import TypeVar

from torch import nn

from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.modules import Indexer, SparseMLA

__all__ = ["Indexer", "LatentCache", "SparseMLA", "SparseMLAConfig", "sparsify"]

_Model = TypeVar("_Model", bound=nn.Module)


def sparsify(
    model: _Model, *, budget: int | None = None, kv_cache: str = "auto", backend: str = "auto"
) -> _Model:
    """Put ``SparseMLA`` into a transformers ``deepseek_v32`` or ``glm_moe_dsa`` model, and return the model.

    Each query attends to ``budget`` tokens, by default the model's ``index_topk``. ``kv_cache`` is
    ``"auto"`` or ``"fp8"``, and ``backend`` is handed to the ops. Weights are shared and keep their
    names. A second call replaces the settings of the first.
    """
    from sparse_attn.hf.install import install  # here, because transformers takes seconds to import

    install(model, budget, kv_cache, backend)
    return model
