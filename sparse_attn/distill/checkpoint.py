"""A run's weights, optimizer and progress in one safetensors file, which is replaced whole or not at all.

accelerate's own checkpoints are several files, some of them pickles, and a kill can leave them mixed.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparse_attn.gates.files import Format, damaged, read_file, read_header, read_tensors, write_file

CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT = Format("checkpoint", "a", "choose another folder", remedy="start again in another folder")
_VERSION_1 = "sparse-attn checkpoint 1"  # its only metadata entry, with no checksum


@dataclass(frozen=True)
class Progress:
    step: int = 0
    seconds: float = 0.0


class Checkpoint:
    """The checkpoint in ``folder``, which is read and checked at once if there is one.

    Attributes:
        run: A name for the run that lasts through resuming.
        progress: Of the saved run, or None for a new one.
        outdated: Whether the file has format version 1.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / CHECKPOINT_FILE
        self.run = uuid.uuid4().hex
        self.progress: Progress | None = None
        self.outdated = False
        self._settings: dict[str, Any] = {}
        self._saved_settings: dict[str, Any] = {}
        self._saved_tensors: dict[str, Tensor] = {}
        if self.path.exists():
            self._read()

    def compare(self, settings: Mapping[str, Any]) -> None:
        """Refuse ``settings`` that differ from those of the saved run."""
        check_same_settings(self.folder, self._saved_settings, settings)

    def require(self, settings: Mapping[str, Any]) -> None:
        """Like ``compare``, and save ``settings`` too, so that the run resumes only with the same."""
        self.compare(settings)
        self._settings |= settings

    def save(self, student: nn.Module, optimizer: Optimizer, progress: Progress) -> None:
        tensors = {f"student/{name}": weight for name, weight in student.state_dict().items()}
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{name}": value for name, value in state.items()}
        run = {"name": self.run, "settings": self._settings, "progress": asdict(progress)}
        write_file(self.path, tensors, {"run": json.dumps(run)}, CHECKPOINT)

    def restore(self, student: nn.Module, optimizer: Optimizer) -> None:
        """Hand over the saved weights and optimizer state."""
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        while self._saved_tensors:
            key, tensor = self._saved_tensors.popitem()
            owner, name = key.split("/", 1)
            parts[owner][name] = tensor
        student.load_state_dict(parts.pop("student"))
        state = {int(number): values for number, values in parts.items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _read(self) -> None:
        header = read_header(self.path)
        self.outdated = header is not None and _VERSION_1 in header.metadata
        self._saved_tensors, metadata = (read_tensors if self.outdated else read_file)(self.path, CHECKPOINT)
        try:
            run = json.loads(metadata[_VERSION_1 if self.outdated else "run"])
            self.run = _VERSION_1 if self.outdated else run["name"]
            self.progress = Progress(**run["progress"])
            self._saved_settings = run["settings"]
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self.path, f"its metadata describe no run ({error})", CHECKPOINT) from error


def saved_setting(folder: Path, name: str, default: Any) -> Any:
    """Return a setting of the run in ``folder``, or ``default``. ``Checkpoint`` reports a damaged one."""
    file = folder / CHECKPOINT_FILE
    header = read_header(file) if file.is_file() else None
    metadata = {} if header is None else header.metadata
    try:
        return json.loads(metadata.get(_VERSION_1) or metadata["run"])["settings"][name]
    except (KeyError, TypeError, ValueError):
        return default


def check_same_settings(folder: Path, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Refuse to resume the run in ``folder`` if one of the JSON ``settings`` that it saved has changed."""
    for name, value in json.loads(json.dumps(settings)).items():
        if saved.get(name, value) != value:
            raise ValueError(
                f"{folder} holds a run with another {name} ({saved[name]}, not {value}); "
                "repeat that run's command to resume it, or choose another folder"
            )
