"""Rewrite the tables and plots of the README and the docs from ``bench/results.jsonl``."""

import sys
from pathlib import Path

from bench.report import pages, records

ROOT = Path(__file__).parents[2]

if __name__ == "__main__":
    try:
        groups = records.load(ROOT / "bench/results.jsonl")
        for page in ("README.md", "docs/performance.md", "docs/nsa.md", "docs/models.md"):
            pages.rewrite(ROOT / page, groups)
            print(f"rewrote {page}")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
