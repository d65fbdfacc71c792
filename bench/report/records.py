"""Reading the results file."""

import json
from dataclasses import dataclass
from pathlib import Path

from bench.case import OURS, Results


@dataclass(frozen=True)
class Record:
    suite: str
    case: str
    params: dict[str, int]
    results: Results
    card: str
    backend: str
    versions: dict[str, str]
    commit: str
    date: str

    @property
    def peers(self) -> list[str]:
        """The other sides, the one that we are judged against first."""
        return [side for side in self.results if side != OURS]

    def ratio(self, peer: str) -> float | None:
        """Return the peer's time over ours, if both were timed."""
        ours, theirs = (self.results.get(side, {}).get("us") for side in (OURS, peer))
        return theirs / ours if ours and theirs else None

    def work_ratio(self, peer: str) -> float:
        """Return our arithmetic over the peer's, which is 1 unless it did another job."""
        ours, theirs = (self.results.get(side, {}).get("flops") for side in (OURS, peer))
        return ours / theirs if ours and theirs else 1


def load(path: Path) -> list[list[Record]]:
    """Return the latest record of each case, grouped by card and backend, the largest group first."""
    groups: dict[tuple[str, str], dict[tuple[str, str], Record]] = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.strip():
            record = Record(**json.loads(line))
            groups.setdefault((record.card, record.backend), {})[record.suite, record.case] = record
    if not groups:
        raise ValueError(f"{path} holds no results")
    return sorted((list(group.values()) for group in groups.values()), key=len, reverse=True)
