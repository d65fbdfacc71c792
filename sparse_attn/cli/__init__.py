"""The ``sparse-attn`` command."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from sparse_attn.cli.flags import DEFAULT_OUTPUT_LENGTH, DEFAULT_STEPS, DEFAULT_TOLERANCE, parser
from sparse_attn.cli.terminal import one_line
from sparse_attn.evals import EXAMPLE_GATE, EXAMPLE_MODEL
from sparse_attn.evals.corpus import held_out_size, read_dataset, read_files
from sparse_attn.evals.facts import TASKS
from sparse_attn.evals.text import read_text, standard_library_text

if TYPE_CHECKING:
    from sparse_attn.cli.run import RunFlags


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        commands = (_demo, _generate, _precompile, _distill, _convert, _eval, _bench)
        {run.__name__: run for run in commands}[f"_{args.command}"](args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        _tell("error", message)
        return 1
    return 0


# Each command imports its module late: transformers takes seconds, and a mistake should not wait for it.
def _demo(args: argparse.Namespace) -> None:
    model, gate = args.model, args.gate
    if model is None:
        if not EXAMPLE_MODEL.is_dir():
            raise ValueError(
                "the example model is not installed with the package; "
                "pass --model with the path of examples/tiny-dsa in a checkout"
            )
        model, gate = str(EXAMPLE_MODEL), gate or str(EXAMPLE_GATE)
    _check_paths(model, gate)
    from sparse_attn.cli.demo import demo

    demo(model, gate)


def _generate(args: argparse.Namespace) -> None:
    prompt = read_text(args.prompt_file, args.encoding).removesuffix("\n")  # editors add that one
    _check_paths(args.model, args.gate)
    _check_indexers(args.indexer)
    from sparse_attn.cli.generate import generate

    generate(
        args.model,
        prompt,
        new_tokens=args.max_new_tokens,
        budget=args.budget,
        gate=args.gate,
        indexer=args.indexer,
        candidates=args.candidates,
        reuse=args.reuse,
        kv_cache=args.kv_cache,
    )


def _precompile(args: argparse.Namespace) -> None:
    _check_paths(args.model, args.gate)
    _check_indexers(args.indexer)
    from sparse_attn.cli.precompile import precompile

    precompile(
        args.model,
        gate=args.gate,
        indexer=args.indexer,
        dtype=args.dtype,
        kv_cache=args.kv_cache,
        arch=args.arch,
    )


def _distill(args: argparse.Namespace) -> None:
    if args.width and args.kind != "mlp":
        raise ValueError(f"--width is for --kind mlp, got --kind {args.kind}")
    flags = _run_flags(args)
    from sparse_attn.cli.distill import Recipe, distill

    distill(flags, Recipe(args.kind, args.block_size, args.width, args.budget, args.seed))


def _convert(args: argparse.Namespace) -> None:
    flags = _run_flags(args)
    from sparse_attn.cli.convert import Recipe, convert

    recipe = Recipe(args.budget, args.heads, args.seed)
    convert(flags, recipe, learning_rate=args.learning_rate, export=args.export)


def _run_flags(args: argparse.Namespace) -> "RunFlags":
    if any(args.out.resolve().is_relative_to(path.resolve()) for path in args.data or ()):
        raise ValueError(f"--out must lie outside --data, or its log would be read as text, got {args.out}")
    _check_paths(args.model)
    text = _read_corpus(args) or standard_library_text()
    from sparse_attn.cli.checkpoint import Source
    from sparse_attn.cli.run import RunFlags
    from sparse_attn.distill.loop import Budget

    steps = args.steps or (math.inf if args.minutes else DEFAULT_STEPS)
    budget = Budget(steps, 60 * (args.minutes or math.inf))
    source = Source(args.model, args.dtype, args.without_indexer)
    return RunFlags(source, text, args.length, args.batch, budget, args.out)


def _eval(args: argparse.Namespace) -> None:
    if args.indexer and (args.gate or args.candidates):
        raise ValueError("--indexer goes without --gate and --candidates; to gate it, export the model first")
    _check_paths(args.model, *args.gate)
    _check_indexers(*args.indexer)
    if not (text := _read_corpus(args)):
        text = standard_library_text()
        text = text[-held_out_size(text) :]  # which a gate distilled on the default text has not seen
    from sparse_attn.cli.checkpoint import Source
    from sparse_attn.cli.evaluate import evaluate

    evaluate(
        Source(args.model, args.dtype, args.without_indexer),
        text,
        gates=args.gate,
        indexers=args.indexer,
        budgets=args.budgets,
        candidates=args.candidates,
        reuses=args.reuse,
        lengths=args.lengths,
        windows=args.windows,
        tasks=[task for task in TASKS if task in args.tasks or not args.tasks],
        out=args.out,
    )


def _bench(args: argparse.Namespace) -> None:
    if args.tolerance and not args.check:
        raise ValueError(f"--tolerance is for --check, got {args.tolerance} without it; add --check")
    _check_paths(args.model, args.gate)
    _check_indexers(args.indexer)
    from sparse_attn.cli.bench import bench
    from sparse_attn.cli.checkpoint import Source

    settings = ("budget", "gate", "candidates", "indexer", "reuse", "kv_cache")
    bench(
        Source(args.model, args.dtype, args.without_indexer),
        {name: getattr(args, name) for name in settings},
        batch_sizes=args.batch_sizes or [1],
        input_lengths=args.input_lengths,
        output_lengths=args.output_lengths or [DEFAULT_OUTPUT_LENGTH],
        tolerance=(args.tolerance or DEFAULT_TOLERANCE) if args.check else None,
        out=args.out,
    )


def _read_corpus(args: argparse.Namespace) -> str | None:
    if args.data and args.dataset:
        raise ValueError("pass --data or --dataset, not both")
    if args.data:
        return read_files(
            args.data,
            field=args.field,
            encoding=args.encoding,
            on_skip=lambda reason: _tell("skipped", reason),
        )
    return read_dataset(args.dataset, field=args.field) if args.dataset else None


def _check_paths(model: str, *gates: str | None) -> None:
    """A mistyped path would otherwise be looked up on the hub, or show only after the weights have loaded."""
    if _is_local(model) and not (Path(model) / "config.json").is_file():
        raise ValueError(f"--model must be a folder with a config.json, or a hub id, got {model!r}")
    for gate in gates:
        if gate and gate != "mean" and (_is_local(gate) or "/" not in gate) and not Path(gate).exists():
            raise ValueError(f"--gate must be a gate's file, folder or hub id, or 'mean', got {gate!r}")


def _check_indexers(*paths: str | None) -> None:
    for path in paths:
        if path == "new" or (path is not None and not Path(path).exists()):
            raise ValueError(f"--indexer must be a file or folder from `sparse-attn convert`, got {path!r}")


def _is_local(name: str) -> bool:
    path = Path(name)
    return path.exists() or name.startswith((".", "/", "~")) or ("/" in name and path.parent.is_dir())


def _tell(kind: str, message: str) -> None:
    print(f"sparse-attn: {kind}: {one_line(message)}", file=sys.stderr)
