"""The training loop, for any student: a budget, a progress bar, a log, validation and resuming."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from tqdm import tqdm

from sparse_attn.distill.checkpoint import Checkpoint, Progress
from sparse_attn.distill.processes import Processes

LOG_NAME = "log.jsonl"
SAVE_SECONDS = 30.0  # the most work that a kill can lose
VALIDATIONS = 10  # in a run, beside the one before the first step
WARMUP = 0.03  # of the budget


class Course(Protocol):
    """What a student learns. ``losses`` depends only on its arguments and the weights, so runs resume."""

    student: nn.Module
    learning_rate: float

    def initialize(self) -> None:
        """Set the weights that a new run starts from."""

    def losses(self, step: int, row: int) -> Iterator[Tensor]:
        """Yield in parts the loss of a batch's ``row``. Each is differentiated before the next is made."""

    def validate(self) -> dict[str, float]:
        """Return figures on held-out text."""


@dataclass(frozen=True)
class Budget:
    """A run ends at whichever of these comes first, counted over all its sittings."""

    steps: float = math.inf
    seconds: float = math.inf

    def spent(self, progress: Progress) -> float:
        return min(1.0, max(progress.step / self.steps, progress.seconds / self.seconds))


def train(course: Course, checkpoint: Checkpoint, budget: Budget, batch: int | None = None) -> Progress:
    """Train until the budget is spent, going on from the checkpoint if there is one.

    The processes share the ``batch`` rows of a step, by default one each. The first validates and writes.
    """
    processes, student = Processes(batch), course.student
    optimizer = torch.optim.Adam(student.parameters(), course.learning_rate, betas=(0.9, 0.98), fused=True)
    resumed = checkpoint.restore(student, optimizer)
    progress = resumed or Progress()
    processes.check_same_step(progress.step, checkpoint.folder)
    if processes.leads:
        log = _Log(checkpoint.folder / LOG_NAME, resumed)
        if resumed is None:
            course.initialize()
            log.write(progress, validation=course.validate())
    average_gradients = processes.replicate(student)

    began, saved = time.monotonic() - progress.seconds, progress.seconds
    shape = "distilling {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    look: dict[str, Any] = {"bar_format": shape, "mininterval": 1, "smoothing": 0}
    with tqdm(total=1.0, initial=budget.spent(progress), disable=not processes.leads, **look) as bar:
        while (before := budget.spent(progress)) < 1:
            rate = optimizer.param_groups[0]["lr"] = course.learning_rate * _schedule(before)
            own_loss = _backward(course, progress.step, processes.rows)
            average_gradients()
            # All take the same figures, so that all stop at the same step.
            loss, seconds = processes.mean(own_loss, time.monotonic() - began)
            if not math.isfinite(loss):
                raise ValueError(
                    f"the loss is {loss} at step {progress.step}; check that the model's own output is finite"
                )
            optimizer.step()
            optimizer.zero_grad()
            progress = Progress(progress.step + 1, seconds)
            if not processes.leads:
                continue
            spent = budget.spent(progress)
            due = int(spent * VALIDATIONS) > int(before * VALIDATIONS)
            log.write(progress, loss=loss, learning_rate=rate, validation=course.validate() if due else None)
            if due or progress.seconds - saved >= SAVE_SECONDS:
                checkpoint.save(student, optimizer, progress)
                saved = progress.seconds
            bar.set_postfix(step=progress.step, loss=loss, refresh=False)
            bar.update(spent - bar.n)
    processes.part()
    return progress


def _backward(course: Course, step: int, rows: range) -> float:
    parts = []
    for row in rows:
        for part in course.losses(step, row):
            (part / len(rows)).backward()
            parts.append(part.detach())
    return torch.stack(parts).sum().item() / len(rows)


def _schedule(spent: float) -> float:
    """A short rise, then a straight fall to zero."""
    return min(0.1 + spent / WARMUP, 1 - spent)


class _Log:
    """A JSON object a line. Opening it drops the lines that are later than the checkpoint, or cut short."""

    def __init__(self, path: Path, resumed: Progress | None) -> None:
        self.path, kept = path, 0
        with path.open("a+b") as file:
            file.seek(0)
            for line in file:
                if resumed is None or _step_of(line) > resumed.step:
                    break
                kept += len(line)
            file.truncate(kept)

    def write(self, progress: Progress, **figures: Any) -> None:
        record = {"step": progress.step, "seconds": round(progress.seconds, 2)} | figures
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps({name: value for name, value in record.items() if value is not None}), file=file)


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return math.inf
