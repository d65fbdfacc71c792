"""What the courses share: a frozen teacher reads windows, and each step replays some queries of one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from sparse_attn.distill.windows import draw_window

STEPS_PER_WINDOW = 10  # the teacher's pass costs far more than a step
REPLAY_WINDOWS, REPLAY_BYTES = 16, 8 << 30  # a row of a batch draws from its latest windows, within both
CPU_QUERIES, GPU_QUERIES = 48, 256  # in a step, for each layer
MAX_LOGITS = 1 << 28  # in a step, for each layer: many heads and a long window leave fewer queries
KEPT_STEPS = 16  # a window keeps queries for this many steps
RECALL_EMPHASIS = 20  # how much likelier a query is to be kept if it recalls an example
VALIDATION_WINDOWS, VALIDATION_STEPS = 2, 2

Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Lesson(Generic[Inputs]):
    """What the teacher showed in one window: all keys, and some queries."""

    positions: Tensor  # [queries]
    recalling: Tensor  # [queries]
    inputs: dict[int, Inputs]  # by layer


class WindowCourse(ABC, Generic[Inputs]):
    """A ``Course`` on windows of ``length`` tokens, with queries from where ``budget`` binds.

    A query has logits in ``heads`` heads. Over all layers a lesson holds ``key_numbers`` for each token, and
    ``query_numbers`` for each query.
    """

    student: nn.Module
    learning_rate: float

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        text: str,
        held_out: str,
        length: int,
        seed: int,
        budget: int,
        heads: int,
        key_numbers: int,
        query_numbers: int,
    ) -> None:
        self.model, self.tokenizer, self.length, self.seed = model, tokenizer, length, seed
        self.text, self.held_out, self.first = text, held_out, min(budget, length // 2)
        most = GPU_QUERIES if model.device.type == "cuda" else CPU_QUERIES
        self.queries = max(1, min(most, MAX_LOGITS // (heads * length)))
        numbers = length * key_numbers + KEPT_STEPS * self.queries * query_numbers
        self.replayed = max(1, min(REPLAY_WINDOWS, REPLAY_BYTES // (numbers * model.dtype.itemsize)))
        self._lessons: dict[tuple[int, int], Lesson[Inputs]] = {}  # by number and row

    def losses(self, step: int, row: int = 0) -> Iterator[Tensor]:
        rng, newest = Random(f"{self._seed_of(row)} step {step}"), step // STEPS_PER_WINDOW
        oldest = max(0, newest + 1 - self.replayed)
        self._lessons = {key: lesson for key, lesson in self._lessons.items() if key[0] >= oldest}
        lesson = self._lesson(rng.randint(oldest, newest), row)
        kept = len(lesson.positions)
        chosen = torch.tensor(rng.sample(range(kept), min(kept, self.queries)), device=self.model.device)
        for loss in self._losses(lesson, chosen):
            yield loss / len(lesson.inputs)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the loss, and the recall within the budget for ordinary and for recalling queries."""
        losses, recalls, kinds = [], [], []
        for lesson in self._exams:
            for chosen in torch.arange(len(lesson.positions)).split(self.queries):
                for loss, recall in self._marks(lesson, chosen.to(self.model.device)):
                    losses.append(loss[None])
                    recalls.append(recall)
                    kinds.append(lesson.recalling[chosen])
        recall, recalling = torch.cat(recalls).cpu(), torch.cat(kinds)
        figures = {"loss": torch.cat(losses), "recall": recall[~recalling], "fact_recall": recall[recalling]}
        return {name: values.mean().item() for name, values in figures.items() if len(values)}

    @abstractmethod
    def _capture(self, ids: Tensor, rows: Tensor) -> dict[int, Inputs]:
        """Have the teacher read ``ids``, keeping the queries at ``rows``."""

    @abstractmethod
    def _losses(self, lesson: Lesson[Inputs], chosen: Tensor) -> Iterator[Tensor]:
        """Yield each layer's mean loss over the ``chosen`` queries."""

    @abstractmethod
    def _marks(self, lesson: Lesson[Inputs], chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's mean loss, and each chosen query's share of attention within the budget."""

    @functools.cached_property
    def _exams(self) -> list[Lesson[Inputs]]:
        return [self._watch(self.held_out, f"exam {n}", VALIDATION_STEPS) for n in range(VALIDATION_WINDOWS)]

    def _seed_of(self, row: int) -> str:
        return f"{self.seed} row {row}" if row else str(self.seed)

    def _lesson(self, number: int, row: int = 0) -> Lesson[Inputs]:
        if (number, row) not in self._lessons:
            seed = f"{self._seed_of(row)} window {number}"
            self._lessons[number, row] = self._watch(self.text, seed, KEPT_STEPS)
        return self._lessons[number, row]

    def _watch(self, text: str, seed: str, steps: int) -> Lesson[Inputs]:
        """Have the teacher read a window, and keep queries for ``steps``."""
        window = draw_window(self.tokenizer, text, self.length, seed)
        odds = torch.where(window.recalling[self.first :], float(RECALL_EMPHASIS), 1.0)
        generator = torch.Generator().manual_seed(Random(seed).getrandbits(63))
        drawn = odds.multinomial(min(len(odds), steps * self.queries), generator=generator)
        rows = self.first + drawn.sort().values
        return Lesson(rows.to(self.model.device), window.recalling[rows], self._capture(window.ids, rows))
