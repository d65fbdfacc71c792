"""Measuring what sparse attention costs and saves. Internal: the command line and ``bench`` use it."""

from pathlib import Path

EXAMPLE_MODEL = Path(__file__).parents[2] / "examples" / "tiny-dsa"  # in a checkout; wheels leave it out
EXAMPLE_GATE = EXAMPLE_MODEL.parent / "gates" / "tiny-dsa"
