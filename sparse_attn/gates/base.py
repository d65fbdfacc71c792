"""The interface of all gates: a ``Gate`` belongs to a model, and has a ``GateLayer`` for each gated layer."""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparse_attn.batch import Batch, finished_blocks
from sparse_attn.cache import BufferSpec
from sparse_attn.config import LayerConfig, check_count, python_number
from sparse_attn.gates.curve import Curve
from sparse_attn.gates.files import GATE, GATE_FILE, Provenance, file_in, write_weights
from sparse_attn.gates.spec import GateSpec
from sparse_attn.ops.cache import store_rows
from sparse_attn.ops.checks import check_block_size

DEFAULT_BUDGET = 2048
AUTO = "auto"  # the budget under which each query keeps the blocks that matter to it
DEFAULT_TOLERANCE = 0.003
MAX_THRESHOLD = 0.9  # at 1, flat attention would lose every block
SAMPLED_BLOCK_SIZE = 16  # on GQA, larger blocks are too few to sample from
SAMPLED_LENGTH = 8192  # and so are those of a shorter context
FITTED_HEADS = 8  # the most to a list for which the first guess at a ``Sampling`` was measured


def check_tolerance(tolerance: Any) -> float:
    tolerance = python_number(tolerance)
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 < tolerance < math.inf:
        raise ValueError(
            f"tolerance must be a positive number, such as {DEFAULT_TOLERANCE}, got {tolerance!r}"
        )
    return tolerance


class GateLayer(nn.Module):
    """Turns every ``span`` keys into a code, and scores blocks by their codes.

    ``q``, ``keys`` and ``weights`` are those of ``GateInputs``. Results have a row for each of the H
    heads, or one row for all the heads of an indexer.

    Args:
        spec: That of its gate.
        block_size: The tokens in a block.
        span: The keys that one code stands for: 1, or ``block_size``.
    """

    def __init__(self, spec: GateSpec, block_size: int, span: int) -> None:
        super().__init__()
        self.spec, self.block_size, self.span = spec, block_size, span

    def forward(self, q: Tensor, keys: Tensor, weights: Tensor | None = None) -> Tensor:
        """Estimate the logits, for training.

        Args:
            q: [T, H, D].
            keys: [N, G, D].
            weights: [T, H], over an indexer only.

        Returns:
            [T, H or 1, N // span], differentiable and unmasked.
        """
        raise NotImplementedError

    def code_spec(self, dtype: torch.dtype) -> BufferSpec:
        """Describe the buffer that holds the codes.

        Args:
            dtype: That of the keys.

        Returns:
            Its spec.
        """
        raise NotImplementedError

    def encode_keys(self, keys: Tensor, backend: str = "auto") -> Tensor:
        """Make the codes to cache.

        Args:
            keys: [N, G, D].
            backend: Handed to the ops.

        Returns:
            [N // span, G, width].
        """
        raise NotImplementedError

    def store_codes(self, keys: Tensor, slots: Tensor, pages: Tensor, backend: str) -> None:
        """Put ``encode_keys(keys)`` at ``slots`` of ``pages``, skipping -1."""
        store_rows(self.encode_keys(keys, backend), slots, pages, backend)

    def update(
        self, keys: Tensor, read_keys: Callable[[Tensor], Tensor], batch: Batch, pages: Tensor, backend: str
    ) -> None:
        """Store the codes that the batch's ``keys`` complete. ``read_keys`` finds earlier keys by slot."""
        if self.span == 1:
            self.store_codes(keys, batch.slots, pages, backend)
            return
        for group in batch.groups:
            blocks = finished_blocks(batch, group, self.span, self.span, pages.shape[1])
            self.store_codes(read_keys(blocks.slots.flatten()), blocks.rows, pages, backend)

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
        """Score each query's blocks.

        Args:
            q: [T, H, D].
            weights: [T, H], over an indexer only.
            codes: In pages, as ``code_spec`` says.
            starts: int32 [T], the first column that each query may see.
            ends: int32 [T], one past the last.
            page_table: int32 [sequences, pages].
            backend: Handed to the ops.

        Returns:
            [T, H or 1, blocks]. Only blocks before a query's own mean anything.
        """
        raise NotImplementedError

    def stamp(self) -> str:
        """Tell its codes from those of any other gate."""
        checksum = 0
        for weight in self.parameters():
            stored = weight.detach().bfloat16().flatten().view(torch.uint8)
            checksum = zlib.crc32(stored.numpy().data, checksum)
        return f"{type(self).__name__} {checksum:08x} with codes of {self.span} keys"

    def extra_repr(self) -> str:
        return f"block_size={self.block_size}"


class Gate(nn.Module):
    """A gate for the models that ``spec`` describes.

    With a ``provenance``, which distillation gives it, the gate is refused by unrelated models.
    Its ``curve``, which calibration gives it, says which threshold meets a tolerance.

    Args:
        spec: The models that it fits.
        block_size: 16, 32, 64 or 128.
        budget: The tokens that it keeps unless told otherwise, or ``"auto"``.
        dense_layers: Those without a gate: by default the last of several GQA layers, else none.
    """

    kind: ClassVar[str]

    def __init__(
        self,
        spec: GateSpec,
        *,
        block_size: int = 64,
        budget: int | str = DEFAULT_BUDGET,
        dense_layers: Iterable[int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(spec, GateSpec):
            raise ValueError(f"spec must be a GateSpec, got {type(spec).__name__}; pass hf.describe(model)")
        block_size = check_block_size(block_size)
        budget = budget if budget == AUTO else check_count("budget", budget)
        if dense_layers is None:
            dense_layers = spec.layers[1:][-1:] if spec.target == "gqa" else ()
        dense = list(map(python_number, dense_layers)) if isinstance(dense_layers, Iterable) else [None]
        if any(type(number) is not int or number not in spec.layers for number in dense):
            raise ValueError(f"dense_layers must list some of {list(spec.layers)}, got {dense_layers!r}")
        self.spec, self.block_size, self.budget = spec, block_size, budget
        self.provenance: Provenance | None = None
        self.curve: Curve | None = None
        self.dense_layers = tuple(number for number in spec.layers if number in dense)
        self.layers = nn.ModuleDict({str(n): self._make_layer() for n in spec.layers if n not in dense})

    def layer(self, number: int) -> GateLayer | None:
        """Look up the gate of one layer.

        Args:
            number: The layer's, in the model.

        Returns:
            Its gate, or None if it has none.
        """
        return getattr(self.layers, str(number), None)

    def layer_for(self, config: LayerConfig, layer_idx: int) -> GateLayer | None:
        """Return ``layer(layer_idx)``, and refuse a layer of ``config`` that this gate was not made for."""
        self.check_fits(GateSpec.of(config, self.spec.layers))
        if layer_idx not in self.spec.layers:
            raise ValueError(
                f"layer_idx must be one of the gate's {list(self.spec.layers)}, got {layer_idx!r}"
            )
        return self.layer(layer_idx)

    @property
    def samples(self) -> bool:
        """Whether ``"auto"`` is a ``Sampling``, and not a ``Threshold``."""
        return self.spec.target == "mla" if self.curve is None else self.curve.sampled

    def samples_at(self, length: int, limit: int) -> bool:
        """Tell whether a calibration on samples of ``length`` tokens makes ``"auto"`` a ``Sampling``.

        A threshold biases the output, which at the same KL turns more of retrieval's close calls.
        But a GQA gate samples badly at positions it never met, so the length must reach the ``limit``.
        """
        if self.spec.target == "gqa":
            return self.block_size == SAMPLED_BLOCK_SIZE and length >= max(SAMPLED_LENGTH, limit)
        return self.spec.target == "mla"

    def threshold_for(self, tolerance: float) -> float:
        """Return the rule's share at which the mean KL divergence from dense attention is ``tolerance``."""
        if self.curve is None:
            return self.guess_threshold(tolerance, self.samples)
        return self.curve.threshold_for(tolerance)

    def guess_threshold(self, tolerance: float, sampled: bool) -> float:
        """``threshold_for`` without a calibration: a fit to small models, with a little room to spare."""
        if sampled:
            # A block's share is a mean over heads, so the more there are, the more of one head it can hide.
            crowding = max(1, self.spec.heads / self.spec.groups / FITTED_HEADS)
            return min(MAX_THRESHOLD, 0.29 * tolerance ** (2 / 3) / crowding)
        factor = 7.7 if self.spec.heads > self.spec.groups else 7  # heads gain from each other's blocks
        return min(MAX_THRESHOLD, factor * tolerance ** (2 / 3) * (16 / self.block_size) ** 0.25)

    def check_fits(self, spec: GateSpec) -> None:
        """Refuse a model that this gate was not made for."""
        if spec != self.spec:
            raise ValueError(
                f"the gate must be made for this model, {spec}, got one made for another model, {self.spec}; "
                "make one with `sparse-attn distill --model M --out DIR`"
            )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the gate in bfloat16. An earlier gate file is replaced, and any other file is refused.

        Args:
            path: A ``.safetensors`` file, or a folder for ``gate.safetensors``.

        Returns:
            The file.
        """
        metadata = {
            "kind": self.kind,
            "spec": json.dumps(asdict(self.spec)),
            "options": json.dumps(self._options()),
        }
        if self.curve is not None:
            metadata["curve"] = json.dumps(asdict(self.curve))
        return write_weights(file_in(path, GATE_FILE), self.state_dict(), metadata, GATE, self.provenance)

    def _make_layer(self) -> GateLayer:
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """Return the keyword arguments that make a gate like this one."""
        return {"block_size": self.block_size, "budget": self.budget, "dense_layers": self.dense_layers}
