"""Letting a ``Trainer`` run be killed at any point, in a folder where it replaces nothing but its own files.

Trainer writes a checkpoint file by file, and would resume from a half-written one. So one small file, which
is replaced whole, names the last checkpoint that all processes have finished.
"""

import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sparse_attn.distill.checkpoint import check_same_settings
from sparse_attn.hf.export import MODEL_FILES, WEIGHT_FILES
from sparse_attn.outputs import RunFolder, locked, staging

RUN_FILE = "run.json"
STATE_FILE = "trainer_state.json"
RESULT_FILES = (*MODEL_FILES, "training_args.bin", STATE_FILE)
VERSION = 2


@dataclass(frozen=True)
class _Record:
    """The contents of ``run.json``. Version 1 has only the first three."""

    settings: dict[str, Any] = field(default_factory=dict)
    checkpoint: str | None = None
    finished: bool = False
    version: int = 1
    name: str = "version 1"
    last_begun: int = 0  # the step of the last checkpoint that was begun, and perhaps not finished


class Resuming(TrainerCallback):
    """Keeps the last whole checkpoint in the output folder, and saves the result there."""

    def __init__(self, arguments: TrainingArguments) -> None:
        if arguments.save_total_limit or arguments.save_only_model or arguments.resume_from_checkpoint:
            raise ValueError(
                "a run keeps its last whole checkpoint and resumes from it by itself; "
                "leave out --save_total_limit, --save_only_model and --resume_from_checkpoint"
            )
        if arguments.push_to_hub:
            raise ValueError(
                "--push_to_hub writes over the folder's files; upload the result with `hf upload`"
            )
        self._path = Path(str(arguments.output_dir))
        self._is_main = arguments.should_save
        batch = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
        names = ("max_steps", "num_train_epochs", "learning_rate", "seed")
        self._settings = {"batch": batch} | {name: getattr(arguments, name) for name in names}

    @property
    def finished(self) -> bool:
        return self._record.finished

    @property
    def checkpoint(self) -> str | None:
        return self._record.checkpoint and str(self._path / self._record.checkpoint)

    @contextmanager
    def start(self) -> Iterator[None]:
        """Hold the folder, or refuse it if the run would replace anything there that it did not write."""
        with locked(self._path) if self._is_main else nullcontext():
            self._record = _read(self._path / RUN_FILE)
            self._folder = RunFolder(self._path, self._record.name)
            self.compare(self._settings)
            if self._is_main and not self.finished and self._record.version == VERSION:
                self._check_folder()
            yield

    def compare(self, settings: Mapping[str, Any]) -> None:
        """Refuse ``settings`` that differ from those of the saved run."""
        check_same_settings(self._path, self._record.settings, settings)

    def require(self, settings: Mapping[str, Any]) -> None:
        """Like ``compare``, and save ``settings`` too, so that the run resumes only with the same."""
        self.compare(settings)
        self._settings |= settings

    def finish(self, trainer: Trainer) -> None:
        """Save the model and the log, whole or not at all."""
        self._save()
        place = self._folder.write(supersedes=WEIGHT_FILES) if self._is_main else nullcontext(self._path)
        with place as folder:
            trainer.save_model(str(folder))
            if self._is_main:
                trainer.state.save_to_json(str(folder / STATE_FILE))
        self._move_on(checkpoint=None, finished=True)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._record.version < VERSION:
            if self._is_main:
                self._folder.inherit(RESULT_FILES)
            self._save(last_begun=max(self._checkpoint_steps(), default=0))

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.global_step >= state.max_steps:  # the result is saved next, and nothing is left to resume
            control.should_save = False
        if control.should_save:
            self._save(last_begun=max(state.global_step, self._record.last_begun))

    on_epoch_end = on_step_end

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._move_on(checkpoint=f"checkpoint-{state.global_step}")

    def _check_folder(self) -> None:
        later = [step for step in self._checkpoint_steps() if step > self._record.last_begun]
        self._folder.check([*RESULT_FILES, *(f"checkpoint-{step}" for step in later)])
        if self._record.checkpoint:
            self._folder.check_unchanged(self._record.checkpoint)

    def _checkpoint_steps(self) -> list[int]:
        matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in self._path.glob("checkpoint-*"))
        return [int(match[1]) for match in matches if match]

    def _move_on(self, checkpoint: str | None, finished: bool = False) -> None:
        PartialState().wait_for_everyone()
        earlier = self._record.checkpoint
        if self._is_main and checkpoint:
            self._folder.record(checkpoint)
        self._save(checkpoint=checkpoint, finished=finished)
        if self._is_main and earlier and earlier != checkpoint:
            self._folder.remove(earlier)

    def _save(self, **changes: Any) -> None:
        self._record = replace(self._record, settings=self._settings, version=VERSION, **changes)
        if self._is_main:
            with staging(self._path) as scratch:
                (scratch / RUN_FILE).write_text(json.dumps(asdict(self._record)), encoding="utf-8")


def _read(file: Path) -> _Record:
    if not file.exists():
        return _Record(version=VERSION, name=uuid.uuid4().hex)
    try:
        saved = json.loads(file.read_bytes())
        if {"settings", "checkpoint", "finished"} <= saved.keys() and saved.get("version", 1) <= VERSION:
            return _Record(**saved)
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(f"{file} describes no run that this release can resume; choose another folder")
