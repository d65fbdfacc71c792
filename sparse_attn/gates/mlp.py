"""The gate that pools scores, not keys: each key has a short code, and a block scores as its best one."""

from collections.abc import Iterable
from typing import Any

import torch
from einops import einsum
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import BufferSpec
from sparse_attn.config import check_count, python_number
from sparse_attn.gates.base import DEFAULT_BUDGET, Gate, GateLayer
from sparse_attn.gates.spec import GateSpec
from sparse_attn.layout import FP8
from sparse_attn.ops.blocks import store_mlp_codes
from sparse_attn.ops.checks import check_cache_heads
from sparse_attn.ops.dispatch import kernel_for
from sparse_attn.reference.codes import mlp, to_codes

CODE_WIDTHS = (16, 32, 64)


class Encoder(nn.Module):
    """``x @ linear + silu(x @ up) @ down``, with weights of its own for each head and in their dtype."""

    def __init__(self, linear: Tensor, hidden: int) -> None:
        super().__init__()
        heads, head_dim, width = linear.shape
        self.linear = nn.Parameter(linear)
        self.up = nn.Parameter(torch.randn(heads, head_dim, hidden) * head_dim**-0.5)
        self.down = nn.Parameter(torch.zeros(heads, hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        """Map ``x`` [T, heads, head_dim], which is read where it lies, to [T, heads, width]."""
        return mlp(x.to(self.linear.dtype), self.linear, self.up, self.down)

    def has_kernel(self) -> bool:
        """Whether ``fused`` serves these weights. Those in float32 keep their precision instead."""
        return not self.linear.is_cpu and self.linear.element_size() == 2 and self.linear.shape[1] % 8 == 0

    def fused(self, x: Tensor, backend: str, weights: Tensor | None = None) -> Tensor:
        """``to_codes(self(x))``, or of its sum over the heads with ``weights``, by the kernel."""
        weights = None if weights is None else weights.float()
        return ops.mlp_codes(
            x.to(self.linear.dtype), self.linear, self.up, self.down, weights=weights, backend=backend
        )


class MLPGateLayer(GateLayer):
    """``query(q) . key(k)`` estimates the scaled logit. Untrained, both are one random projection."""

    def __init__(
        self, spec: GateSpec, block_size: int, width: int, query_hidden: int, key_hidden: int
    ) -> None:
        super().__init__(spec, block_size, span=1)
        projection = torch.randn(spec.groups, spec.head_dim, width) * (spec.scale / width) ** 0.5
        self.query = Encoder(projection.repeat_interleave(spec.heads // spec.groups, 0), query_hidden)
        self.key = Encoder(projection, key_hidden)

    def forward(self, q: Tensor, keys: Tensor, weights: Tensor | None = None) -> Tensor:
        heads = self.query_codes(q, weights).unflatten(1, (self.spec.groups, -1))
        return einsum(heads, self.key(keys), "t g h c, s g c -> t g h s").flatten(1, 2)

    def query_codes(self, q: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return float [T, H, width]; over an indexer, the weighted sum of its heads' codes [T, 1, width]."""
        codes = self.query(q)
        return codes if weights is None else weights[:, None].to(codes.dtype) @ codes

    def code_spec(self, dtype: torch.dtype) -> BufferSpec:
        return BufferSpec((self.spec.groups, self.key.linear.shape[2]), FP8, heads_first=True)

    def encode_keys(self, keys: Tensor, backend: str = "auto") -> Tensor:
        return self.key.fused(keys, backend) if self.key.has_kernel() else to_codes(self.key(keys))

    def store_codes(self, keys: Tensor, slots: Tensor, pages: Tensor, backend: str) -> None:
        key = self.key
        backend = ops.resolve_backend(keys.device, backend)
        if key.has_kernel() and backend != "reference":
            check_cache_heads("codes", pages)
            store = kernel_for(backend, store_mlp_codes)
            store(keys.to(key.linear.dtype), key.linear, key.up, key.down, slots, pages)
        else:
            super().store_codes(keys, slots, pages, backend)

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
        if self.query.has_kernel():
            queries = self.query.fused(q, backend, weights)
        else:
            queries = to_codes(self.query_codes(q, weights))
        return ops.block_scores(
            queries, codes, self.block_size, starts=starts, ends=ends, page_table=page_table, backend=backend
        )


class MLPGate(Gate):
    """Scores a block by the best product of two learned FP8 codes: the query's, and one of its keys'.

    Args:
        spec: The models that it fits.
        block_size: 16, 32, 64 or 128.
        budget: The tokens that it keeps unless told otherwise, or ``"auto"``.
        dense_layers: Those without a gate: by default the last of several GQA layers, else none.
        width: The bytes of a code: 16, 32 or 64. By default 32 for heads of 128 or wider, else 16.
        query_hidden: The hidden size of the query's MLP. It runs for every head, so by default ``width``.
        key_hidden: That of the key's, by default ``4 * width``.
    """

    kind = "mlp"

    def __init__(
        self,
        spec: GateSpec,
        *,
        block_size: int = 64,
        budget: int | str = DEFAULT_BUDGET,
        dense_layers: Iterable[int] | None = None,
        width: int | None = None,
        query_hidden: int | None = None,
        key_hidden: int | None = None,
    ) -> None:
        if width is None:
            width = 32 if isinstance(spec, GateSpec) and spec.head_dim >= 128 else 16
        width = python_number(width)
        if not isinstance(width, int) or width not in CODE_WIDTHS:
            raise ValueError(f"width must be one of {CODE_WIDTHS}, got {width!r}")
        self.width = width
        self.query_hidden = width if query_hidden is None else check_count("query_hidden", query_hidden)
        self.key_hidden = 4 * width if key_hidden is None else check_count("key_hidden", key_hidden)
        super().__init__(spec, block_size=block_size, budget=budget, dense_layers=dense_layers)

    def _make_layer(self) -> GateLayer:
        return MLPGateLayer(self.spec, self.block_size, self.width, self.query_hidden, self.key_hidden)

    def _options(self) -> dict[str, Any]:
        sizes = {"width": self.width, "query_hidden": self.query_hidden, "key_hidden": self.key_hidden}
        return super()._options() | sizes
