"""Gates that pool a block's keys into one summary and score that: PLAS's learned pooling, and the mean."""

import os
from pathlib import Path

import torch
from einops import einsum
from torch import Tensor, nn

from sparse_attn.batch import PAGE_SIZE
from sparse_attn.cache import BufferSpec
from sparse_attn.gates.base import DEFAULT_BUDGET, Gate, GateLayer
from sparse_attn.gates.files import (
    GATE,
    Header,
    as_float32,
    check_replaceable,
    file_in,
    finite_weights,
    read_tensors,
    write_tensors,
)
from sparse_attn.gates.spec import GateSpec
from sparse_attn.layout import BLOCK_SIZES

PLAS_FILE = "plas_attention_mlp_weight.safetensors"
PLAS_BLOCK_SIZE = 128  # FastDeploy's kernels fix both
PLAS_HEAD_DIM = 128
_PLAS_NAME = "ernie.layers.{}.self_attn.attn_gate.weight"


class PooledGateLayer(GateLayer):
    """A block's logit is the model's own formula on its summary, a sum of its keys weighted by channel."""

    def __init__(self, spec: GateSpec, block_size: int, *, learned: bool) -> None:
        super().__init__(spec, block_size, span=block_size)
        shape = spec.groups, block_size, spec.head_dim
        self.weight = nn.Parameter(torch.full(shape, 1 / block_size)) if learned else None

    def forward(self, q: Tensor, keys: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._logits(q, weights, self._pool(keys)[None])

    def code_spec(self, dtype: torch.dtype) -> BufferSpec:
        """A page has a row for each stretch of columns in which one block can end."""
        return BufferSpec((self.spec.groups, self.spec.head_dim), dtype, max(1, PAGE_SIZE // self.block_size))

    def encode_keys(self, keys: Tensor, backend: str = "auto") -> Tensor:
        return self._pool(keys).detach().to(keys.dtype)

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
        blocks = -(-page_table.shape[1] * PAGE_SIZE // self.block_size)
        last_columns = starts[:, None] + torch.arange(1, blocks + 1, device=q.device) * self.block_size - 1
        summaries = codes[page_table.long()].flatten(1, 2)
        places = (last_columns // (PAGE_SIZE // codes.shape[1])).clamp(max=summaries.shape[1] - 1)
        logits = self._logits(q, weights, summaries)
        return logits.gather(2, places[:, None].expand(-1, logits.shape[1], -1))

    def _pool(self, keys: Tensor) -> Tensor:
        count = len(keys) // self.block_size
        blocks = keys[: count * self.block_size].float().unflatten(0, (count, self.block_size))
        return blocks.mean(1) if self.weight is None else (blocks * self.weight.transpose(0, 1)).sum(1)

    def _logits(self, q: Tensor, weights: Tensor | None, summaries: Tensor) -> Tensor:
        """Score each sequence's ``summaries`` [sequences, n, G, D] for its share of ``q``, in float32."""
        heads = q.float().reshape(
            len(summaries), -1, self.spec.groups, q.shape[1] // self.spec.groups, q.shape[2]
        )
        dots = einsum(heads * self.spec.scale, summaries.float(), "b t g h d, b n g d -> b t g h n")
        dots = dots.flatten(2, 3).flatten(0, 1)
        return (dots if weights is None else weights[:, None].float() @ dots.relu()).float()


class MeanGate(Gate):
    """Scores the mean of a block's keys. It needs no training, and loses retrieval.

    Args:
        spec: The models that it fits.
        block_size: 16, 32, 64 or 128.
        budget: The tokens that it keeps unless told otherwise, or ``"auto"``.
        dense_layers: Those without a gate: by default the last of several GQA layers, else none.
    """

    kind = "mean"

    def _make_layer(self) -> GateLayer:
        return PooledGateLayer(self.spec, self.block_size, learned=False)


class PlasGate(Gate):
    """PLAS's gate: a weight for each KV head, place in the block and channel. Untrained, it is the mean.

    Args:
        spec: The models that it fits.
        block_size: 16, 32, 64 or 128.
        budget: The tokens that it keeps unless told otherwise, or ``"auto"``.
        dense_layers: Those without a gate: by default the last of several GQA layers, else none.
    """

    kind = "plas"

    def save_plas(self, path: str | os.PathLike[str]) -> Path:
        """Write FastDeploy's weight file, or refuse a gate that FastDeploy cannot run.

        Args:
            path: A ``.safetensors`` file, or a folder for ``plas_attention_mlp_weight.safetensors``.

        Returns:
            The file.
        """
        spec = self.spec
        if (spec.target, spec.head_dim, self.block_size) != ("gqa", PLAS_HEAD_DIM, PLAS_BLOCK_SIZE):
            raise ValueError(
                f"FastDeploy needs a GQA model with heads of {PLAS_HEAD_DIM} and a block_size of "
                f"{PLAS_BLOCK_SIZE}, got {spec} and a block_size of {self.block_size}; save() keeps any gate"
            )
        if missing := [number for number in range(spec.layers[-1]) if self.layer(number) is None]:
            raise ValueError(
                f"FastDeploy needs weights for every layer but the last, got none for layers {missing}; "
                "leave dense_layers at its default"
            )
        file = file_in(path, PLAS_FILE)
        check_replaceable(file, "a PLAS weight", _is_plas_file)
        weights = {_PLAS_NAME.format(n): layer.get_parameter("weight") for n, layer in self.layers.items()}
        # FastDeploy reads them through NumPy, which has no bfloat16 of its own, and then casts them.
        return write_tensors(file, finite_weights(weights, torch.float32, GATE))

    @classmethod
    def load_plas(
        cls, path: str | os.PathLike[str], spec: GateSpec, *, budget: int = DEFAULT_BUDGET
    ) -> "PlasGate":
        """Read FastDeploy's weight file.

        Args:
            path: The file, or its folder.
            spec: The model that it is for.
            budget: The tokens that the gate keeps unless told otherwise.

        Returns:
            The gate. The layers that the file lacks stay dense.
        """
        file = file_in(path, PLAS_FILE)
        tensors = as_float32(read_tensors(file, GATE)[0], file, GATE)
        weights = {n: tensors[name] for n in spec.layers if (name := _PLAS_NAME.format(n)) in tensors}
        shapes = {tuple(weight.shape) for weight in tensors.values()}
        sizes = [size for size in BLOCK_SIZES if shapes == {(spec.groups, size, spec.head_dim)}]
        if not sizes or len(weights) < len(tensors):
            raise ValueError(
                f"{file} must hold {_PLAS_NAME.format('N')} for layers up to {spec.layers[-1]}, each "
                f"[{spec.groups}, P, {spec.head_dim}] with P in {BLOCK_SIZES}, got {len(tensors)} tensors "
                f"of shapes {sorted(shapes)}; use the file made for this model"
            )
        gate = cls(spec, block_size=sizes[0], budget=budget, dense_layers=set(spec.layers) - set(weights))
        gate.layers.load_state_dict({f"{number}.weight": weight for number, weight in weights.items()})
        return gate

    def _make_layer(self) -> GateLayer:
        return PooledGateLayer(self.spec, self.block_size, learned=True)


def _is_plas_file(header: Header) -> bool:
    start, end = _PLAS_NAME.split("{}")
    return bool(header.names) and all(name.startswith(start) and name.endswith(end) for name in header.names)
