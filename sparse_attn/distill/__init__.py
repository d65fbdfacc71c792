"""Distilling a gate or indexers from a frozen model: what ``sparse-attn distill`` and ``convert`` do."""

from sparse_attn.distill.api import distill_gate, distill_indexers
from sparse_attn.distill.run import Distillation
from sparse_attn.distill.verdict import Verdict

__all__ = ["Distillation", "Verdict", "distill_gate", "distill_indexers"]
