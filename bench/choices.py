"""What a layer's gate chose during a run."""

from typing import Any
from unittest import mock

import torch

from bench.timing import Run
from sparse_attn.selectors import Blocks, Selector, Strata


class Choices:
    """Calls ``run`` once, and keeps the selection of each chunk. Plain lists count as a single stratum."""

    def __init__(self, selector: Selector, run: Run) -> None:
        self._chunks: list[Strata] = []
        choose = selector.choose

        def recorded(*arguments: Any) -> Any:
            chosen = choose(*arguments)
            assert isinstance(chosen, Blocks | Strata)
            self._chunks.append(chosen if isinstance(chosen, Strata) else _as_strata(chosen))
            return chosen

        with mock.patch.object(selector, "choose", recorded):
            run()

    @property
    def tokens_kept(self) -> float:
        """The mean over queries and lists."""
        counts = [(chunk.blocks >= 0).sum((0, 3)) * chunk.size for chunk in self._chunks]
        return torch.cat(counts).double().mean().item()

    def of(self, query: int) -> Strata:
        for blocks, size, log_weights in self._chunks:
            if query < blocks.shape[1]:
                return Strata(blocks[:, query, None], size, log_weights[:, query, None])
            query -= blocks.shape[1]
        raise IndexError("the run had fewer queries")


def _as_strata(chosen: Blocks) -> Strata:
    return Strata(
        chosen.blocks[None], chosen.size, torch.zeros_like(chosen.starts, dtype=torch.float32)[None]
    )
