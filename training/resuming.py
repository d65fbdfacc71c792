"""Letting a ``Trainer`` run be killed at any point.

Trainer writes a checkpoint file by file, and would resume from a half-written one. So one small file, which
is replaced whole, names the last checkpoint that all processes have finished.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

NAME = "run.json"


class Resuming(TrainerCallback):
    """Keeps the last whole checkpoint in the output folder. A run resumes only with the same ``settings``."""

    def __init__(self, arguments: TrainingArguments, settings: dict[str, Any]) -> None:
        if arguments.save_total_limit or arguments.save_only_model or arguments.resume_from_checkpoint:
            raise ValueError(
                "a run keeps its last whole checkpoint and resumes from it by itself; "
                "leave out --save_total_limit, --save_only_model and --resume_from_checkpoint"
            )
        self._folder, self._saves = Path(str(arguments.output_dir)), arguments.should_save
        batch = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
        settings = settings | {"batch": batch}
        for name in ("max_steps", "num_train_epochs", "learning_rate", "seed"):
            settings[name] = getattr(arguments, name)
        self._run: dict[str, Any] = {"settings": settings, "checkpoint": None, "finished": False}
        if (self._folder / NAME).exists():
            self._run = json.loads((self._folder / NAME).read_text(encoding="utf-8"))
        for name, value in settings.items():
            if (saved := self._run["settings"].get(name)) != value:
                raise ValueError(
                    f"{self._folder} holds a run with another {name} ({saved}, not {value}); "
                    "repeat that run's command to resume it, or choose another folder"
                )

    @property
    def finished(self) -> bool:
        return self._run["finished"]

    @property
    def checkpoint(self) -> str | None:
        return self._run["checkpoint"] and str(self._folder / self._run["checkpoint"])

    def finish(self) -> None:
        """Call this once the result is saved."""
        self._move_on(checkpoint=None, finished=True)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._move_on(checkpoint=f"checkpoint-{state.global_step}")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.global_step >= state.max_steps:  # the result is saved next, and nothing is left to resume
            control.should_save = False

    on_epoch_end = on_step_end

    def _move_on(self, **progress: Any) -> None:
        PartialState().wait_for_everyone()
        earlier = self.checkpoint
        self._run |= progress
        if self._saves:
            partial = (self._folder / NAME).with_suffix(".partial")
            partial.write_text(json.dumps(self._run), encoding="utf-8")
            partial.replace(self._folder / NAME)
            if earlier not in (None, self.checkpoint):
                shutil.rmtree(str(earlier))
