"""Distilling a gate or indexers from a frozen model: what ``sparse-attn distill`` and ``convert`` do."""

from sparse_attn.distill.api import distill_gate, distill_indexers
from sparse_attn.distill.run import Distillation

__all__ = ["Distillation", "distill_gate", "distill_indexers"]
