"""What a suite is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

K = 1024
OURS = "sparse_attn"
DISTILLED = f"{OURS}, MLP gate"  # in blocks of 64

Results = dict[str, dict[str, Any]]  # side -> figure -> value; a side that failed has the figure "error"


@dataclass(frozen=True)
class Options:
    device: torch.device
    backend: str = "auto"
    text: Path | None = None

    def require_text(self) -> Path:
        if self.text is None:
            raise ValueError("this case needs a text for the example model to read")
        return self.text


@dataclass(frozen=True)
class Case:
    """One line of the results: ``measure(options, **params)``."""

    measure: Callable[..., Results]
    params: dict[str, int]
    title: str = ""  # where the cases of a suite measure different functions

    @property
    def name(self) -> str:
        sizes = (f"{key}={short_count(value)}" for key, value in self.params.items())
        return " ".join([self.title, *sizes]).strip()


def short_count(count: int) -> str:
    if count and count % K**2 == 0:
        return f"{count // K**2}M"
    return f"{count // K}K" if count >= 8 * K and count % K == 0 else str(count)
