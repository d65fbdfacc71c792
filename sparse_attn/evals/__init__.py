"""Measuring what sparse attention costs and saves. Public: what ``__all__`` lists."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparse_attn.evals.calibration import calibrate
    from sparse_attn.evals.evaluation import Evaluation, evaluate

__all__ = ["Evaluation", "calibrate", "evaluate"]

EXAMPLE_MODEL = Path(__file__).parents[2] / "examples" / "tiny-dsa"  # in a checkout; wheels leave it out
EXAMPLE_GATE = EXAMPLE_MODEL.parent / "gates" / "tiny-dsa"


def __getattr__(name: str) -> Any:
    """Import the public names late, so that reading a text does not wait for transformers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "calibration" if name == "calibrate" else "evaluation"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
