"""Filling a page's marked blocks, which look like this::

    <!-- bench: NAME -->
    <!-- /bench -->

NAME is a suite, ``models``, ``headline``, ``versions``, or one of the plots ``ratios``, ``latency``
and ``losses``.
"""

import re
from pathlib import Path

from bench.case import OURS
from bench.report import plots, tables
from bench.report.records import Record

BLOCK = re.compile(r"<!-- bench: (\w+) -->(?:(?!<!-- bench:).)*?<!-- /bench -->", re.DOTALL)
OVERVIEWS = {"headline": tables.headline_table, "versions": tables.versions_table}
PLOTS = {"ratios": plots.ratios, "latency": plots.latency, "losses": plots.losses}


def rewrite(page: Path, groups: list[list[Record]]) -> None:
    """Suites get a table for each group. Overviews and plots show the largest that they can."""

    def fill(block: re.Match[str]) -> str:
        return f"<!-- bench: {block[1]} -->\n{_content(block[1], page, groups)}\n<!-- /bench -->"

    old = page.read_text(encoding="utf-8")
    new, blocks = BLOCK.subn(fill, old)
    if not blocks or blocks != old.count("<!-- bench:"):
        raise ValueError(
            f"{page} must have blocks that open with <!-- bench: NAME --> and close with <!-- /bench -->"
        )
    page.write_text(new, encoding="utf-8")


def _content(name: str, page: Path, groups: list[list[Record]]) -> str:
    if name in OVERVIEWS:
        return OVERVIEWS[name](groups[0])
    if name == "models":
        return tables.models_table(groups)
    if name in PLOTS:
        plots.save(PLOTS[name](_plotted(name, groups)), page.parent / "figures" / f"{name}.svg")
        return f"![{PLOTS[name].__doc__}](figures/{name}.svg)"
    suites = [
        tables.suite_table(records, _ceilings(group))
        for group in groups
        if (records := [record for record in group if record.suite == name])
    ]
    if not suites:
        raise ValueError(f"{page} has a block for {name!r}, and the results hold no such suite")
    return "\n\n".join(suites)


def _plotted(name: str, groups: list[list[Record]]) -> list[Record]:
    """Times compare only on one card, but ratios on any."""
    records = [record for group in groups for record in group]
    if name == "losses":
        return [record for record in records if record.suite == "nsa_twins"]
    if name == "ratios":
        return [record for record in records if record.backend == groups[0][0].backend]
    return groups[0]


def _ceilings(group: list[Record]) -> tables.Figures:
    measured = (record.results[OURS] for record in group if record.suite == "ceilings")
    return next((figures for figures in measured if "error" not in figures), {})
