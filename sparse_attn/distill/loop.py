"""The training loop, for any student: a duration, a progress bar, a log, validation and resuming."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from sparse_attn.distill.checkpoint import Checkpoint, Progress
from sparse_attn.distill.distiller import Distiller
from sparse_attn.distill.log import Log
from sparse_attn.distill.processes import Processes

SAVE_SECONDS = 30.0  # the most work that a kill can lose
VALIDATIONS = 10  # in a run, beside the one before the first step
WARMUP = 0.03  # of the duration
_BAR: dict[str, Any] = {
    "bar_format": "distilling {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
    "mininterval": 1,
    "smoothing": 0,
}


@dataclass(frozen=True)
class Duration:
    """A run ends at whichever of these comes first, however often it has been resumed."""

    steps: float = math.inf
    seconds: float = math.inf

    def spent(self, progress: Progress) -> float:
        return min(1.0, max(progress.step / self.steps, progress.seconds / self.seconds))


def train(
    distiller: Distiller, checkpoint: Checkpoint, duration: Duration, processes: Processes | None = None
) -> Progress:
    """Train until ``duration`` is spent, going on from the checkpoint if there is one.

    The processes share the rows of a step. The main one validates and writes.
    """
    processes = processes or Processes()
    student = distiller.student
    optimizer = torch.optim.Adam(student.parameters(), distiller.learning_rate, betas=(0.9, 0.98), fused=True)
    resumed = checkpoint.progress
    if resumed is not None:
        checkpoint.restore(student, optimizer)
    progress = resumed or Progress()
    processes.check_same_step(progress.step, checkpoint.folder)
    if processes.is_main:
        log = Log(checkpoint.folder, resumed)
        log.rewind()
        if resumed is None:
            distiller.initialize()
            log.write(progress, validation=distiller.validate())
        elif checkpoint.outdated:  # from now on it knows its model by content
            checkpoint.save(student, optimizer, progress)
    processes.replicate(student)

    began = time.monotonic() - progress.seconds
    saved_at = progress.seconds
    with tqdm(total=1.0, initial=duration.spent(progress), disable=not processes.is_main, **_BAR) as bar:
        while (before := duration.spent(progress)) < 1:
            rate = optimizer.param_groups[0]["lr"] = distiller.learning_rate * _schedule(before)
            own_loss = _backward(distiller, progress.step, processes.rows)
            processes.average_gradients()
            # All take the same figures, so that all stop at the same step.
            loss, seconds = processes.mean(own_loss, time.monotonic() - began)
            if not math.isfinite(loss):
                raise ValueError(
                    f"the loss is {loss} at step {progress.step}; check that the model's own output is finite"
                )
            optimizer.step()
            optimizer.zero_grad()
            progress = Progress(progress.step + 1, seconds)
            if not processes.is_main:
                continue
            spent = duration.spent(progress)
            validates = int(spent * VALIDATIONS) > int(before * VALIDATIONS)
            validation = distiller.validate() if validates else None
            log.write(progress, loss=loss, learning_rate=rate, validation=validation)
            if validates or progress.seconds - saved_at >= SAVE_SECONDS:
                checkpoint.save(student, optimizer, progress)
                saved_at = progress.seconds
            bar.set_postfix(step=progress.step, loss=loss, refresh=False)
            bar.update(spent - bar.n)
    processes.finish()
    return progress


def _backward(distiller: Distiller, step: int, rows: range) -> float:
    parts = []
    for row in rows:
        for part in distiller.losses(step, row):
            (part / len(rows)).backward()
            parts.append(part.detach())
    return torch.stack(parts).sum().item() / len(rows)


def _schedule(spent: float) -> float:
    """A short rise, then a straight fall to zero."""
    return min(0.1 + spent / WARMUP, 1 - spent)
