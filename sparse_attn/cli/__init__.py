"""The ``sparse-attn`` command. It parses flags into a record of ``commands``, and runs that."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch
from cyclopts import App, CycloptsError, Parameter, ValidationError

from sparse_attn import __version__
from sparse_attn.cli.commands import COMMANDS, Command
from sparse_attn.cli.terminal import tell

FAILED = 1
BAD_FLAGS = 2
INTERRUPTED = 130
OUTPUT_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, by default the program's own. Return the exit status."""
    command = parse(sys.argv[1:] if argv is None else argv)
    try:
        command.run()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader has left, as `head` does; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return OUTPUT_CLOSED
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        tell("error", message)
        return FAILED
    return 0


def parse(argv: Sequence[str]) -> Command:
    """Return the record that ``argv`` describes. Exit after printing help, or what is wrong with a flag."""
    app = App(
        "sparse-attn",
        help="Fast, exact sparse attention for long contexts.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=(), allow_repeating=True, json_list=False),
    )
    for place, record in enumerate(COMMANDS):
        app.command(record, sort_key=place)
    if not argv:
        _refuse(f"a command is needed, one of {', '.join(record.__name__.lower() for record in COMMANDS)}")
    try:
        make, arguments, _ = app.parse_args(argv, print_error=False, exit_on_error=False, verbose=False)
    except CycloptsError as error:
        if isinstance(error, ValidationError) and error.argument is not None:
            _refuse(f"{error.argument.name}: {error.exception_message}")
        _refuse(str(error))
    command = make(*arguments.args, **arguments.kwargs)
    if command is None:  # it was --help or --version
        sys.exit(0)
    return command


def _refuse(reason: str) -> NoReturn:
    tell("error", reason)
    sys.exit(BAD_FLAGS)
