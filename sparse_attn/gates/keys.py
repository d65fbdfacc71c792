"""The gate that needs no training: it scores 4-bit copies of the keys themselves."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.cache import BufferSpec
from sparse_attn.gates.base import AUTO, Gate, GateLayer
from sparse_attn.gates.spec import GateSpec
from sparse_attn.layout import code_bytes
from sparse_attn.ops.keys import store_key_codes


class KeysGateLayer(GateLayer):
    """A block scores as the best logit that its keys' codes give."""

    def __init__(self, spec: GateSpec, block_size: int) -> None:
        super().__init__(spec, block_size, span=1)

    def forward(self, q: Tensor, keys: Tensor, weights: Tensor | None = None) -> Tensor:
        heads = q.unflatten(1, (self.spec.groups, -1))
        return torch.einsum("tghd,sgd->tghs", heads, keys).flatten(1, 2) * self.spec.scale

    def code_spec(self, dtype: torch.dtype) -> BufferSpec:
        return BufferSpec((self.spec.groups, code_bytes(self.spec.head_dim)), torch.uint8, heads_first=True)

    def encode_keys(self, keys: Tensor, backend: str = "auto") -> Tensor:
        return ops.key_codes(keys, backend=backend)

    def store_codes(self, keys: Tensor, slots: Tensor, pages: Tensor, backend: str) -> None:
        store_key_codes(keys, slots, pages, backend)

    def score_blocks(
        self,
        q: Tensor,
        weights: Tensor | None,
        codes: Tensor,
        starts: Tensor,
        ends: Tensor,
        page_table: Tensor,
        backend: str,
    ) -> Tensor:
        windows = {"starts": starts, "ends": ends, "page_table": page_table}
        return ops.key_scores(q, codes, self.block_size, self.spec.scale, **windows, backend=backend)


class KeysGate(Gate):
    """Scores 4-bit copies of the keys, or of MLA's latents. It has no weights, and keeps retrieval.

    Args:
        spec: The models that it fits. They must have no indexer.
        block_size: 16, 32, 64 or 128. By default 64, and 16 for MLA, whose attention gathers single rows.
        budget: The tokens that it keeps unless told otherwise, or ``"auto"``.
        dense_layers: Those without a gate, by default none.
    """

    kind = "keys"

    def __init__(
        self,
        spec: GateSpec,
        *,
        block_size: int | None = None,
        budget: int | str = AUTO,
        dense_layers: Iterable[int] | None = None,
    ) -> None:
        if block_size is None:
            block_size = 16 if isinstance(spec, GateSpec) and spec.target == "mla" else 64
        super().__init__(spec, block_size=block_size, budget=budget, dense_layers=dense_layers or ())
        if spec.target == "indexer":
            raise ValueError(
                'gate="keys" is for a model without an indexer, whose index keys are as small as its codes '
                "would be; leave the gate out, or make one with `sparse-attn distill`"
            )

    def _make_layer(self) -> GateLayer:
        return KeysGateLayer(self.spec, self.block_size)
