"""State that all layers of a model share during one forward pass."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sparse_attn.config import SparseMLAConfig
from sparse_attn.ops.rope import Rotation


class ForwardPass:
    """Rotations, shared indices and the indexers' losses.

    A plain class, because FSDP copies dataclass arguments and casts their tensors. The losses belong to the
    pass, so that a layer finds the same one when checkpointing runs it again.

    Args:
        layers: The model's ``SparseMLA`` layers, which must all have the same RoPE.
        recomputed: Whether checkpointing may run a layer again, which then needs the same shared indices.
    """

    def __init__(self, layers: Iterable[Any], recomputed: bool = False) -> None:
        learners = layers if torch.is_grad_enabled() else ()
        self.aux_losses = {layer.identity: layer.open_aux_loss() for layer in learners}
        self._recomputed = recomputed
        self._rotations: dict[torch.device, Rotation] = {}
        self._indices: dict[int, dict[int, Tensor]] = {}

    def rotation(self, positions: Tensor, config: SparseMLAConfig) -> Rotation:
        if positions.device not in self._rotations:
            self._rotations[positions.device] = Rotation.at(positions, config)
        return self._rotations[positions.device]

    def indices(self, source: int) -> dict[int, Tensor]:
        """Return the slots that layer ``source`` selects, by each chunk's first token."""
        if source not in self._indices and not self._recomputed:
            self._indices = {}  # no later layer reads those of an earlier source
        return self._indices.setdefault(source, {})
