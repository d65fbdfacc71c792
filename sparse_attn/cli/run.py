"""What ``distill`` and ``convert`` do before they train: prepare the text, and claim the run's folder."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparse_attn.cli.checkpoint import Source
from sparse_attn.cli.evaluate import plant
from sparse_attn.cli.terminal import console, one_line
from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.distill.loop import Budget, Course, train
from sparse_attn.distill.processes import Processes
from sparse_attn.distill.windows import hold_out
from sparse_attn.evals.facts import TASKS

MIN_LENGTH = 512
EVAL_WINDOWS = 2


@dataclass(frozen=True)
class RunFlags:
    source: Source
    text: str
    length: int | None
    batch: int | None
    budget: Budget
    out: Path


class Run:
    """Of its processes only the one that ``leads`` may write."""

    def __init__(self, flags: RunFlags, recipe: Mapping[str, Any]) -> None:
        source, processes = flags.source, Processes(flags.batch)
        self.flags, self.leads = flags, processes.leads
        self.length, self.tokenizer = source.window(flags.length), source.tokenizer()
        if self.length < MIN_LENGTH:
            raise ValueError(f"--length must be at least {MIN_LENGTH} tokens, got {self.length}")
        training, held_out = hold_out(self.tokenizer, flags.text, self.length)
        self.reading: dict[str, Any] = {"text": training, "held_out": held_out, "length": self.length}
        self.haystacks = plant(self.tokenizer, held_out, [self.length], EVAL_WINDOWS, list(TASKS))
        folder = Path(source.name)
        # What must stay the same for a run to resume, by its flag's name.
        settings = {name.replace("_", "-"): value for name, value in recipe.items()} | {
            "model": str(folder.resolve()) if folder.is_dir() else source.name,
            "without-indexer": source.without_indexer,
            "length": self.length,
            "text": f"{len(flags.text)} characters with checksum {zlib.crc32(flags.text.encode()):08x}",
            "batch": processes.batch,
        }
        self.checkpoint = Checkpoint(flags.out, settings)

    @contextmanager
    def claim(self, result: str, noun: str) -> Iterator[None]:
        """Keep other runs out of the folder, and refuse to replace a ``result`` that is not this run's."""
        out = self.flags.out
        if (out / result).exists() and not self.checkpoint.path.exists():
            raise ValueError(
                f"{out} holds {noun}, and no run to resume; remove {result}, or choose another --out"
            )
        with self.checkpoint.claim() if self.leads else nullcontext():
            yield

    def train(self, course: Course) -> None:
        self.progress = train(course, self.checkpoint, self.flags.budget, self.flags.batch)

    def announce(self, file: Path) -> None:
        steps, seconds = self.progress.step, self.progress.seconds
        console().print(f"Saved {one_line(str(file))} after {steps:,} steps, {seconds:,.0f} s.")
