"""What the distillers share: a frozen teacher reads samples, and each step replays some queries of one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from sparse_attn.distill.samples import draw_sample

STEPS_PER_SAMPLE = 10  # the teacher's pass costs far more than a step
OTHER_KIND_EVERY = 4  # one sample in this many is from a corpus's other kind of text
REPLAY_SAMPLES = 16  # a row of a step draws from this many of its latest samples
REPLAY_BYTES = 8 << 30  # or from as many as fit
CPU_QUERIES = 48  # in a step, for each layer
GPU_QUERIES = 256
MAX_LOGITS = 1 << 28  # in a step, for each layer: many heads and a long sample leave fewer queries
KEPT_STEPS = 16  # a sample keeps queries for this many steps
RECALL_EMPHASIS = 20  # how much likelier a query is to be kept if it recalls an example
VALIDATION_SAMPLES = 2
VALIDATION_STEPS = 2
# A saved run goes on with the samples that these seeds draw, so their wording is part of its format.
_TRAINING_SEED = "{} window {}"
_VALIDATION_SEED = "exam {}"

Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class TeacherBatch(Generic[Inputs]):
    """The teacher's activations on one sample: all keys, and some queries."""

    positions: Tensor  # [queries]
    recalling: Tensor  # [queries]
    inputs: dict[int, Inputs]  # by layer


@dataclass(frozen=True)
class Corpus:
    """The text of a run, and how samples are drawn from it."""

    tokenizer: Any
    training: str
    held_out: str
    length: int  # tokens in a sample
    seed: int
    other_kind: str = ""  # to train on too

    def text_of_sample(self, number: int) -> str:
        is_other = self.other_kind and (number + 1) % OTHER_KIND_EVERY == 0
        return self.other_kind if is_other else self.training


class Distiller(ABC, Generic[Inputs]):
    """A student's losses against a frozen ``model``. They depend on the step and the weights alone.

    Args:
        model: The teacher.
        corpus: What it reads.
        budget: The student's. Queries come from the positions at which it binds.
        heads: In which a query has logits.
        key_numbers: What a ``TeacherBatch`` holds for each token, over all layers.
        query_numbers: The same for each query.
    """

    student: nn.Module
    learning_rate: float

    def __init__(
        self, model: Any, corpus: Corpus, *, budget: int, heads: int, key_numbers: int, query_numbers: int
    ) -> None:
        self.model = model
        self.corpus = corpus
        self.first = min(budget, corpus.length // 2)
        most = GPU_QUERIES if model.device.type == "cuda" else CPU_QUERIES
        self.queries = max(1, min(most, MAX_LOGITS // (heads * corpus.length)))
        numbers = corpus.length * key_numbers + KEPT_STEPS * self.queries * query_numbers
        self.replayed = max(1, min(REPLAY_SAMPLES, REPLAY_BYTES // (numbers * model.dtype.itemsize)))
        self._batches: dict[tuple[int, int], TeacherBatch[Inputs]] = {}  # by number and row

    @abstractmethod
    def initialize(self) -> None:
        """Set the weights that a new run starts from."""

    def losses(self, step: int, row: int = 0) -> Iterator[Tensor]:
        """Yield in parts the loss of a step's ``row``. Each is differentiated before the next is made."""
        rng = Random(f"{self._seed_of(row)} step {step}")
        newest = step // STEPS_PER_SAMPLE
        oldest = max(0, newest + 1 - self.replayed)
        self._batches = {key: batch for key, batch in self._batches.items() if key[0] >= oldest}
        batch = self._batch(rng.randint(oldest, newest), row)
        kept = len(batch.positions)
        chosen = torch.tensor(rng.sample(range(kept), min(kept, self.queries)), device=self.model.device)
        for loss in self._losses(batch, chosen):
            yield loss / len(batch.inputs)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the loss, and the recall within the budget for ordinary and for recalling queries."""
        losses, recalls, kinds = [], [], []
        for batch in self._validation_set:
            for chosen in torch.arange(len(batch.positions)).split(self.queries):
                for loss, recall in self._metrics(batch, chosen.to(self.model.device)):
                    losses.append(loss[None])
                    recalls.append(recall)
                    kinds.append(batch.recalling[chosen])
        recall, recalling = torch.cat(recalls).cpu(), torch.cat(kinds)
        figures = {"loss": torch.cat(losses), "recall": recall[~recalling], "fact_recall": recall[recalling]}
        return {name: values.mean().item() for name, values in figures.items() if len(values)}

    @abstractmethod
    def _capture(self, ids: Tensor, rows: Tensor, seed: str) -> dict[int, Inputs]:
        """Have the teacher read ``ids``, the sample of this ``seed``, keeping the queries at ``rows``."""

    @abstractmethod
    def _losses(self, batch: TeacherBatch[Inputs], chosen: Tensor) -> Iterator[Tensor]:
        """Yield each layer's mean loss over the ``chosen`` queries."""

    @abstractmethod
    def _metrics(self, batch: TeacherBatch[Inputs], chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's mean loss, and each chosen query's share of attention within the budget."""

    @functools.cached_property
    def _validation_set(self) -> list[TeacherBatch[Inputs]]:
        seeds = [_VALIDATION_SEED.format(number) for number in range(VALIDATION_SAMPLES)]
        return [self._run_teacher(self.corpus.held_out, seed, VALIDATION_STEPS) for seed in seeds]

    def _seed_of(self, row: int) -> str:
        return f"{self.corpus.seed} row {row}" if row else str(self.corpus.seed)

    def _batch(self, number: int, row: int = 0) -> TeacherBatch[Inputs]:
        if (number, row) not in self._batches:
            seed = _TRAINING_SEED.format(self._seed_of(row), number)
            text = self.corpus.text_of_sample(number)
            self._batches[number, row] = self._run_teacher(text, seed, KEPT_STEPS)
        return self._batches[number, row]

    def _run_teacher(self, text: str, seed: str, steps: int) -> TeacherBatch[Inputs]:
        """Have the teacher read a sample, and keep queries for ``steps``."""
        sample = draw_sample(self.corpus.tokenizer, text, self.corpus.length, seed)
        odds = torch.where(sample.recalling[self.first :], float(RECALL_EMPHASIS), 1.0)
        generator = torch.Generator().manual_seed(Random(seed).getrandbits(63))
        drawn = odds.multinomial(min(len(odds), steps * self.queries), generator=generator)
        rows = self.first + drawn.sort().values
        return TeacherBatch(
            rows.to(self.model.device), sample.recalling[rows], self._capture(sample.ids, rows, seed)
        )
