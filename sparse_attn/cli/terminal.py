"""Putting text and sizes on a terminal."""

import re
import sys

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    text = _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
    return text.encode(encoding, errors="backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def narrow_table(*titles: str) -> Table:
    table = Table(*titles, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"  # an ellipsis would hide digits
    return table


def console() -> Console:
    """Return a console that obeys nothing in the text. A pipe has no width, so tables do not wrap there."""
    width = None if sys.stdout.isatty() else 1000
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, width=width)


def tell(kind: str, message: str) -> None:
    """Print one line on standard error."""
    print(f"sparse-attn: {kind}: {one_line(message)}", file=sys.stderr)
