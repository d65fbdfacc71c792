"""Measuring what sparse attention costs and saves. Public: ``evaluate``, and its ``Evaluation``."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparse_attn.evals.evaluation import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]

EXAMPLE_MODEL = Path(__file__).parents[2] / "examples" / "tiny-dsa"  # in a checkout; wheels leave it out
EXAMPLE_GATE = EXAMPLE_MODEL.parent / "gates" / "tiny-dsa"


def __getattr__(name: str) -> Any:
    """Import the public names late, so that reading a text does not wait for transformers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("sparse_attn.evals.evaluation"), name)
