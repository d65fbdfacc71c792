"""A run's weights, optimizer and progress in one safetensors file, which is replaced whole or not at all.

accelerate's own checkpoints are several files, some of them pickles, and a kill can leave them mixed.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer

NAME = "checkpoint.safetensors"
FORMAT = "sparse-attn checkpoint 1"
UNSTATED = {"batch": 1}  # settings that earlier releases did not save


@dataclass(frozen=True)
class Progress:
    step: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    settings: Mapping[str, Any]  # JSON values; a run resumes only with the same

    @property
    def path(self) -> Path:
        return self.folder / NAME

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out of the folder. Raise if one is in it, or has left other settings there."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise ValueError(
                f"another run is writing to {self.folder}; wait, or choose another folder"
            ) from None
        with lock:
            self._progress()
            yield

    def save(self, student: nn.Module, optimizer: Optimizer, progress: Progress) -> None:
        tensors = {f"student/{name}": weight for name, weight in student.state_dict().items()}
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{name}": value for name, value in state.items()}
        run = json.dumps({"settings": self.settings, "progress": asdict(progress)})
        partial = self.path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.write(save({name: t.contiguous() for name, t in tensors.items()}, {FORMAT: run}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)

    def restore(self, student: nn.Module, optimizer: Optimizer) -> Progress | None:
        """Load what was saved and return its progress, or None if nothing was."""
        progress = self._progress()
        if progress is not None:
            parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
            for key, tensor in load_file(self.path).items():
                owner, name = key.split("/", 1)
                parts[owner][name] = tensor.clone()  # and so lets go of the file
            student.load_state_dict(parts.pop("student"))
            state = {int(number): values for number, values in parts.items()}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return progress

    def _progress(self) -> Progress | None:
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                run = json.loads(file.metadata()[FORMAT])
            saved, progress = UNSTATED | run["settings"], Progress(**run["progress"])
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise ValueError(
                f"{self.path} is damaged or not a checkpoint; remove it to start again"
            ) from None
        for name, value in self.settings.items():
            if saved.get(name) != value:
                raise ValueError(
                    f"{self.folder} holds a run with another {name} ({saved.get(name)}, not {value}); "
                    "repeat that run's command to resume it, or choose another folder"
                )
        return progress
