"""Teaching a gate which blocks a frozen model attends to, or its indexer picks."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sparse_attn.distill import start
from sparse_attn.distill.lessons import Lesson, WindowCourse
from sparse_attn.distill.losses import Comparison, compare
from sparse_attn.gates import Gate
from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.capture import capture

# Adam moves every term of a sum alike, so a rate is divided by their number: a head's width, a block's size.
MLP_RATE, POOLING_RATE = 0.64, 0.016


class GateCourse(WindowCourse[GateInputs]):
    """The ``Course`` of a new ``gate``, on windows of ``length`` tokens. ``finish`` hands the gate back."""

    def __init__(
        self, model: Any, tokenizer: Any, gate: Gate, *, text: str, held_out: str, length: int, seed: int
    ) -> None:
        spec = gate.spec
        super().__init__(
            model,
            tokenizer,
            text=text,
            held_out=held_out,
            length=length,
            seed=seed,
            budget=max(gate.budget, gate.block_size),
            heads=spec.heads,
            key_numbers=len(gate.layers) * spec.groups * spec.head_dim,
            query_numbers=len(gate.layers) * spec.heads * spec.head_dim,
        )
        self.student = self.gate = gate.to(model.device)
        self.mlp_layers = {
            int(n): layer for n, layer in gate.layers.items() if isinstance(layer, MLPGateLayer)
        }
        for layer in self.mlp_layers.values():
            start.standardize(layer)
        self.learning_rate = MLP_RATE / spec.head_dim if self.mlp_layers else POOLING_RATE / gate.block_size

    def initialize(self) -> None:
        for number, layer in self.mlp_layers.items():
            start.fit(layer, self._lesson(0).inputs[number])

    def finish(self) -> Gate:
        for layer in self.mlp_layers.values():
            start.fold(layer)
        self._lessons.clear()
        return self.gate

    def _capture(self, ids: Tensor, rows: Tensor) -> dict[int, GateInputs]:
        return capture(self.model, ids, rows, [int(number) for number in self.gate.layers])

    def _losses(self, lesson: Lesson[GateInputs], chosen: Tensor) -> Iterator[Tensor]:
        return (comparison.divergence() for comparison in self._comparisons(lesson, chosen))

    def _marks(self, lesson: Lesson[GateInputs], chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for comparison in self._comparisons(lesson, chosen):
            yield comparison.divergence(), comparison.recall(self.gate.budget)

    def _comparisons(self, lesson: Lesson[GateInputs], chosen: Tensor) -> Iterator[Comparison]:
        for number, (q, keys, weights) in lesson.inputs.items():
            inputs = GateInputs(q[chosen], keys, None if weights is None else weights[chosen])
            yield compare(self.gate.layers[str(number)], inputs, lesson.positions[chosen])  # type: ignore[arg-type]
