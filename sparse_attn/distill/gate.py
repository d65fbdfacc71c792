"""Training a gate to predict which blocks a frozen model attends to, or its indexer selects."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sparse_attn.distill import gate_init
from sparse_attn.distill.distiller import Corpus, Distiller, TeacherBatch
from sparse_attn.distill.losses import Comparison, compare
from sparse_attn.distill.samples import draw_positions
from sparse_attn.gates import Gate
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.capture import capture
from sparse_attn.hf.families import find_decoder

# Adam moves every term of a sum alike, so a rate is divided by their number: a head's width, a block's size.
MLP_RATE = 0.64
POOLING_RATE = 0.016


class GateDistiller(Distiller[GateInputs]):
    """Trains a new ``gate``, which ``finish`` hands back. Its recall is measured within ``budget``."""

    def __init__(self, model: Any, gate: Gate, corpus: Corpus, budget: int = DEFAULT_BUDGET) -> None:
        spec = gate.spec
        self.recall_budget = budget
        super().__init__(
            model,
            corpus,
            budget=max(self.recall_budget, gate.block_size),
            heads=spec.heads,
            key_numbers=len(gate.layers) * spec.groups * spec.head_dim,
            query_numbers=len(gate.layers) * spec.heads * spec.head_dim,
        )
        self.student = self.gate = gate.to(model.device)
        self.mlp_layers = {
            int(n): layer for n, layer in gate.layers.items() if isinstance(layer, MLPGateLayer)
        }
        for layer in self.mlp_layers.values():
            gate_init.standardize(layer)
        self.learning_rate = MLP_RATE / spec.head_dim if self.mlp_layers else POOLING_RATE / gate.block_size

    def initialize(self) -> None:
        for number, layer in self.mlp_layers.items():
            gate_init.fit(layer, self._batch(0).inputs[number])

    def finish(self) -> Gate:
        for layer in self.mlp_layers.values():
            gate_init.fold(layer)
        self._batches.clear()
        return self.gate

    def _capture(self, ids: Tensor, rows: Tensor, seed: str) -> dict[int, GateInputs]:
        """A gate reads queries and keys after RoPE, so it has to meet the angles of longer texts too."""
        limit = find_decoder(self.model).config.max_position_embeddings
        layers = [int(number) for number in self.gate.layers]
        return capture(self.model, ids, rows, layers, draw_positions(len(ids), limit, seed))

    def _losses(self, batch: TeacherBatch[GateInputs], chosen: Tensor) -> Iterator[Tensor]:
        return (comparison.divergence() for comparison in self._comparisons(batch, chosen))

    def _metrics(self, batch: TeacherBatch[GateInputs], chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for comparison in self._comparisons(batch, chosen):
            yield comparison.divergence(), comparison.recall(self.recall_budget)

    def _comparisons(self, batch: TeacherBatch[GateInputs], chosen: Tensor) -> Iterator[Comparison]:
        for number, (q, keys, weights) in batch.inputs.items():
            inputs = GateInputs(q[chosen], keys, None if weights is None else weights[chosen])
            yield compare(self.gate.layers[str(number)], inputs, batch.positions[chosen])  # type: ignore[arg-type]
