"""How flags are spelled, and how they are refused."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from sparse_attn.cli import main, parse
from sparse_attn.cli.commands import COMMANDS
from sparse_attn.cli.flags import PassedOn

DOCS = Path(__file__).parents[2] / "docs"


def test_lists_take_several_values_and_repeat_and_the_last_single_value_wins():
    command = parse(
        [
            "eval",
            "--model",
            "a",
            "--budgets",
            "512",
            "2048",
            "--gate",
            "x",
            "mean",
            "--budgets",
            "64",
            "--model=b",
            "--windows",
            "3",
        ]
    )
    assert (command.budgets, command.gate) == ((512, 2048, 64), ("x", "mean"))
    assert (command.model, command.windows) == ("b", 3)


@pytest.mark.parametrize("value", ["None", "null", "1e3", '["a"]', '{"a": 1}', "a,b", "@a", "[red]a b"])
def test_a_value_stays_text(value):
    command = parse(
        ["eval", "--model", value, "--field", value, "--gate", value, "--data", value, "--out", value]
    )
    assert (command.model, command.field, command.gate) == (value, value, (value,))
    assert (command.data, command.out) == ((Path(value),), Path(value))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "a command is needed"),
        ("train", "train"),
        ("eval", "--model"),
        ("eval --mod a", "--mod"),
        ("eval --model a stray", "stray"),
        ("eval --model a --budgets", "--budgets"),
        ("eval --model a --budgets 1.5", "--budgets"),
        ("eval --model a --windows 0", "a positive integer"),
        ("eval --model a --windows 10001", "at most 10000"),
        ("eval --model a --tasks single needle", "needle"),
        ("distill --model a --out b --block-size 48", "--block-size"),
        ("distill --model a --out b --steps 2.5", "--steps"),
        ("distill --model a --out b --minutes nan", "--minutes"),
        ("distill --model a --out b --seed -1", "--seed"),
        ("bench --model a --kv-cache int4", "--kv-cache"),
    ],
)
def test_bad_flags_are_one_line_and_status_2(capsys, flags, named):
    with pytest.raises(SystemExit, match="2"):
        parse(flags.split())
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and named in err


@pytest.mark.parametrize("record", COMMANDS)
def test_every_flag_has_help_and_docs(record, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([record.__name__.lower(), "--help"])
    shown = capsys.readouterr().out
    documented = "".join(page.read_text() for page in DOCS.glob("*.md"))
    for flag in (f"--{field.name.replace('_', '-')}" for field in fields(record) if field.type != PassedOn):
        assert re.search(rf"{flag}\b( \S+)? +[A-Z][a-z ]|{flag}\b.* JSON", shown), flag
        assert flag in documented


def test_help_does_not_import_transformers():
    program = [sys.executable, "-X", "importtime", "-m", "sparse_attn.cli", "distill", "--help"]
    done = subprocess.run(program, cwd=DOCS.parent, capture_output=True, text=True)
    assert done.returncode == 0 and "--block-size" in done.stdout and "transformers" not in done.stderr
