"""A run's log: a JSON object for each step, appended as it ends."""

import json
import math
from itertools import takewhile
from pathlib import Path
from typing import Any

from sparse_attn.distill.checkpoint import Progress
from sparse_attn.outputs import append_json_lines

LOG_FILE = "log.jsonl"
_FIELDS = {"step", "seconds", "loss", "learning_rate", "validation"}
_LINE_START = b'{"step": '


class Log:
    """The log in ``folder``, of a run that goes on from the checkpoint at ``resumed``, or starts.

    The lines after that checkpoint are dropped, as their steps will be made again. A file in which anything
    else would be dropped is refused.
    """

    def __init__(self, folder: Path, resumed: Progress | None) -> None:
        self._path = folder / LOG_FILE
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        first_lost = 0 if resumed is None else resumed.step + 1
        kept = list(takewhile(lambda line: _record(line).get("step", math.inf) < first_lost, lines))
        if not _left_by_a_kill(lines[len(kept) :], first_lost):
            raise ValueError(
                f"{self._path} holds lines that are not this run's; move it away, or choose another folder"
            )
        self._kept_bytes = sum(map(len, kept))

    def rewind(self) -> None:
        """Drop the lines after the checkpoint."""
        with self._path.open("ab") as file:
            file.truncate(self._kept_bytes)

    def write(self, progress: Progress, **figures: Any) -> None:
        record = {"step": progress.step, "seconds": round(progress.seconds, 2)} | figures
        with append_json_lines(self._path) as file:
            print(json.dumps({name: value for name, value in record.items() if value is not None}), file=file)


def _record(line: bytes) -> dict[str, Any]:
    """Return the record in a line that ``Log.write`` could have written, and else an empty one."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
        return {}
    needed = {"seconds", "learning_rate" if record["step"] else "validation"}
    return record if needed <= record.keys() <= _FIELDS else {}


def _left_by_a_kill(lines: list[bytes], first_step: int) -> bool:
    """Whether ``lines`` are what a run logs between two checkpoints, the last perhaps cut short."""
    if lines and _is_cut_short(lines[-1]):
        lines = lines[:-1]
    records = [_record(line) for line in lines]
    in_order = all(record.get("step") == step for step, record in enumerate(records, first_step))
    # A checkpoint follows each validation but the first, so a log that goes on after one is another run's.
    return in_order and not any(record["step"] and "validation" in record for record in records[:-1])


def _is_cut_short(line: bytes) -> bool:
    return not line.endswith((b"\n", b"}")) and _LINE_START.startswith(line[: len(_LINE_START)])
