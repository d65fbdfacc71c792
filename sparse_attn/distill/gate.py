"""Teaching a gate which blocks a frozen model attends to, or its indexer picks."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.distill import start
from sparse_attn.distill.losses import Comparison, compare
from sparse_attn.distill.windows import draw_window
from sparse_attn.gates import Gate
from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.capture import capture

# Adam moves every term of a sum alike, so a rate is divided by their number: a head's width, a block's size.
MLP_RATE, POOLING_RATE = 0.64, 0.016
STEPS_PER_WINDOW = 10  # the teacher's pass costs far more than a step
REPLAY_WINDOWS, REPLAY_BYTES = 16, 8 << 30  # a step draws from the latest windows, within both limits
CPU_QUERIES, GPU_QUERIES = 48, 256  # in a step, for each layer
MAX_LOGITS = 1 << 28  # in a step, for each layer: many heads and a long window leave fewer queries
KEPT_STEPS = 16  # a window keeps queries for this many steps
RECALL_EMPHASIS = 20  # how much likelier a query is to be kept if it recalls an example
VALIDATION_WINDOWS, VALIDATION_STEPS = 2, 2


@dataclass(frozen=True)
class Lesson:
    """What the teacher showed in one window: all keys, and some queries."""

    positions: Tensor  # [queries]
    recalling: Tensor  # [queries]
    inputs: dict[int, GateInputs]

    def comparisons(self, gate: Gate, chosen: Tensor) -> Iterator[Comparison]:
        """Compare each layer of ``gate`` with the teacher, on the ``chosen`` queries."""
        chosen = chosen.to(self.positions.device)
        for number, (q, keys, weights) in self.inputs.items():
            inputs = GateInputs(q[chosen], keys, None if weights is None else weights[chosen])
            yield compare(gate.layers[str(number)], inputs, self.positions[chosen])  # type: ignore[arg-type]


class GateCourse:
    """The ``Course`` of a new ``gate``, on windows of ``length`` tokens. ``finish`` hands the gate back."""

    def __init__(
        self, model: Any, tokenizer: Any, gate: Gate, *, text: str, held_out: str, length: int, seed: int
    ) -> None:
        spec = gate.spec
        self.model, self.tokenizer, self.length, self.seed = model, tokenizer, length, seed
        self.text, self.held_out = text, held_out
        self.gate = gate.to(model.device)
        self.student: nn.Module = gate
        self.mlp_layers = {
            int(n): layer for n, layer in gate.layers.items() if isinstance(layer, MLPGateLayer)
        }
        for layer in self.mlp_layers.values():
            start.standardize(layer)
        self.learning_rate = MLP_RATE / spec.head_dim if self.mlp_layers else POOLING_RATE / gate.block_size

        most = GPU_QUERIES if model.device.type == "cuda" else CPU_QUERIES
        self.queries = max(1, min(most, MAX_LOGITS // (spec.heads * length)))
        vectors = len(gate.layers) * (length * spec.groups + KEPT_STEPS * self.queries * spec.heads)
        lesson_bytes = vectors * spec.head_dim * model.dtype.itemsize
        self.replayed = max(1, min(REPLAY_WINDOWS, REPLAY_BYTES // lesson_bytes))
        self._lessons: dict[int, Lesson] = {}

    def initialize(self) -> None:
        for number, layer in self.mlp_layers.items():
            start.fit(layer, self._lesson(0).inputs[number])

    def losses(self, step: int) -> Iterator[Tensor]:
        rng, newest = Random(f"{self.seed} step {step}"), step // STEPS_PER_WINDOW
        oldest = max(0, newest + 1 - self.replayed)
        self._lessons = {number: lesson for number, lesson in self._lessons.items() if number >= oldest}
        lesson = self._lesson(rng.randint(oldest, newest))
        kept = len(lesson.positions)
        chosen = torch.tensor(rng.sample(range(kept), min(kept, self.queries)))
        for comparison in lesson.comparisons(self.gate, chosen):
            yield comparison.divergence() / len(lesson.inputs)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the loss, and the recall within the gate's budget for ordinary and for recalling queries."""
        losses, recalls, marks = [], [], []
        for lesson in self._exams:
            for chosen in torch.arange(len(lesson.positions)).split(self.queries):
                for comparison in lesson.comparisons(self.gate, chosen):
                    losses.append(comparison.divergence()[None])
                    recalls.append(comparison.recall(self.gate.budget))
                    marks.append(lesson.recalling[chosen])
        recall, recalling = torch.cat(recalls).cpu(), torch.cat(marks)
        figures = {"loss": torch.cat(losses), "recall": recall[~recalling], "fact_recall": recall[recalling]}
        return {name: values.mean().item() for name, values in figures.items() if len(values)}

    def finish(self) -> Gate:
        for layer in self.mlp_layers.values():
            start.fold(layer)
        self._lessons.clear()
        return self.gate

    @functools.cached_property
    def _exams(self) -> list[Lesson]:
        return [self._watch(self.held_out, f"exam {n}", VALIDATION_STEPS) for n in range(VALIDATION_WINDOWS)]

    def _lesson(self, number: int) -> Lesson:
        if number not in self._lessons:
            self._lessons[number] = self._watch(self.text, f"{self.seed} window {number}", KEPT_STEPS)
        return self._lessons[number]

    def _watch(self, text: str, seed: str, steps: int) -> Lesson:
        """Have the teacher read a window, and keep queries for ``steps`` from where the budget binds."""
        window = draw_window(self.tokenizer, text, self.length, seed)
        first = min(max(self.gate.budget, self.gate.block_size), self.length // 2)
        odds = torch.where(window.recalling[first:], float(RECALL_EMPHASIS), 1.0)
        generator = torch.Generator().manual_seed(Random(seed).getrandbits(63))
        rows = (
            first + odds.multinomial(min(len(odds), steps * self.queries), generator=generator).sort().values
        )
        inputs = capture(self.model, window.ids, rows, [int(number) for number in self.gate.layers])
        return Lesson(rows.to(self.model.device), window.recalling[rows], inputs)
