"""The commands and their flags."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from sparse_attn.cache.paged import FORMATS
from sparse_attn.evals.facts import TASKS
from sparse_attn.gates.mlp import CODE_WIDTHS
from sparse_attn.layout import BLOCK_SIZES

DEFAULT_STEPS = 1000
DEFAULT_OUTPUT_LENGTH = 32
DEFAULT_TOLERANCE = 0.01
MAX_WINDOWS = 10_000
MAX_BATCH = 65_536
ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a")

_Add = Callable[..., object]
_DEFAULT = "(default: %(default)s)"
_GATE = "a gate's file, folder or hub id, or 'mean'"
_INDEXER = "a file or folder of indexers from `sparse-attn convert`"
_KV_CACHE = f"the cache's format {_DEFAULT}"
_REUSE = "layers in a row that share one indexer's picks"
_DTYPES = ("bfloat16", "float16", "float32")
_CANDIDATES = "tokens that a gate passes on to the indexer (default: the gate's)"


def parser() -> argparse.ArgumentParser:
    # With abbreviations, any flag added later could break a script.
    top = argparse.ArgumentParser(
        prog="sparse-attn", description="Fast, exact sparse attention for long contexts.", allow_abbrev=False
    )
    commands = top.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for declare in (_demo, _generate, _precompile, _distill, _convert, _eval, _bench):
        name, summary = declare.__name__.lstrip("_"), declare.__doc__
        declare(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False).add_argument)
    return top


def _demo(add: _Add) -> None:
    """Hide facts in a long text, and compare dense with sparse attention on it."""
    add("--model", metavar="DIR_OR_ID", help="a deepseek_v32 model (default: the checkout's example)")
    add("--gate", metavar="GATE", help=f"{_GATE} (default: the example's, for the example model)")


def _generate(add: _Add) -> None:
    """Continue a prompt greedily, with sparse attention."""
    add("--model", required=True, metavar="DIR_OR_ID", help="a model with an indexer, or one for --gate")
    add("--prompt-file", required=True, type=Path, metavar="FILE", help="the text to continue")
    add("--encoding", metavar="NAME", help="the file's encoding, if it is not UTF-8 or UTF-16")
    add("--max-new-tokens", type=_positive, default=128, metavar="N", help=_DEFAULT)
    _sparsity(add)


def _sparsity(add: _Add) -> None:
    add("--budget", type=_positive, metavar="N", help="tokens to attend to (default: the model's or gate's)")
    add("--gate", metavar="GATE", help=_GATE)
    add("--indexer", metavar="PATH", help=_INDEXER)
    add("--candidates", type=_positive, metavar="N", help=_CANDIDATES)
    add("--reuse", type=_positive, default=1, metavar="N", help=f"{_REUSE} {_DEFAULT}")
    add("--kv-cache", choices=FORMATS, default="auto", help=_KV_CACHE)


def _precompile(add: _Add) -> None:
    """Build a model's kernels in parallel, so that its first use does not wait for them."""
    add("--model", required=True, metavar="DIR_OR_ID", help="a folder or a hub id; only its config is read")
    add("--gate", metavar="GATE", help=_GATE)
    add("--indexer", metavar="PATH", help=_INDEXER)
    add("--dtype", choices=_DTYPES, help="of the model when it runs (default: the checkpoint's)")
    add("--kv-cache", choices=FORMATS, default="auto", help=_KV_CACHE)
    add("--arch", choices=ARCHITECTURES, help="the card to build for (default: this machine's)")


def _distill(add: _Add) -> None:
    """Train a gate for a frozen model. Repeat the command to resume it."""
    _run(add, "the gate")
    add("--budget", type=_positive, metavar="N", help="tokens that the gate keeps unless told otherwise")
    add("--kind", choices=("mlp", "plas"), default="mlp", help=_DEFAULT)
    add("--block-size", type=int, choices=BLOCK_SIZES, default=64, help=_DEFAULT)
    add("--width", type=int, choices=CODE_WIDTHS, help="bytes of a code (default: 32, for narrow heads 16)")


def _convert(add: _Add) -> None:
    """Train indexers for a frozen DeepSeek-V2 or V3 model. Repeat the command to resume it."""
    _run(add, "the indexers")
    add("--budget", type=_positive, metavar="N", help="their index_topk (default: the config's, else 2048)")
    add("--heads", type=_positive, metavar="N", help="of an indexer (default: the config's, else 16 to 64)")
    add("--learning-rate", type=_amount, metavar="R", help="at its peak (default: by the hidden size)")
    add("--export", action="store_true", help="also save a deepseek_v32 checkpoint, in DIR/model")


def _eval(add: _Add) -> None:
    """Compare dense with sparse attention: perplexity, and retrieval of planted facts."""
    _model_and_text(add)
    several = {"nargs": "+", "action": "extend", "default": []}
    add("--gate", **several, metavar="GATE", help=f"each {_GATE}")
    add("--indexer", **several, metavar="PATH", help=f"each {_INDEXER}")
    add("--budgets", **several, type=_positive, metavar="N", help="default: the model's or the gate's")
    add("--candidates", type=_positive, metavar="N", help=_CANDIDATES)
    add("--reuse", **several, type=_positive, metavar="N", help=f"{_REUSE} (default: 1)")
    add("--lengths", **several, type=_positive, metavar="N", help="default: 32768, on a CPU 4096")
    add("--windows", type=_up_to(MAX_WINDOWS), default=6, metavar="N", help=f"for each length {_DEFAULT}")
    add("--tasks", **several, choices=TASKS, help="default: all")
    add("--out", type=Path, metavar="DIR", help="for results.json, depths.png and budgets.png")


def _bench(add: _Add) -> None:
    """Time a whole model's prefill and decode, dense and sparse, and compare their logits if asked."""
    _model(add)
    _sparsity(add)
    several = {"nargs": "+", "action": "extend", "default": [], "metavar": "N"}
    add("--batch-sizes", **several, type=_up_to(MAX_BATCH), help="default: 1")
    add("--input-lengths", **several, type=_positive, help="default: up to 32768, on a CPU 4096")
    add(
        "--output-lengths", **several, type=_positive, help=f"decode steps (default: {DEFAULT_OUTPUT_LENGTH})"
    )
    add("--check", action="store_true", help="also compare the logits, and fail if they differ")
    add("--tolerance", type=_amount, metavar="KL", help=f"of --check, in nats (default: {DEFAULT_TOLERANCE})")
    add("--out", type=Path, metavar="FILE", help="JSON Lines, to which each case is appended")


def _run(add: _Add, result: str) -> None:
    _model_and_text(add)
    add(
        "--out", required=True, type=Path, metavar="DIR", help=f"for {result}, checkpoint, log and evaluation"
    )
    add("--steps", type=_positive, metavar="N", help=f"stop after N steps (default: {DEFAULT_STEPS})")
    add("--minutes", type=_amount, metavar="M", help="stop after M minutes of training")
    add("--length", type=_positive, metavar="N", help="of a window (default: 32768, on a CPU 4096)")
    add("--batch", type=_positive, metavar="N", help="windows in a step (default: one for each process)")
    add("--seed", type=_natural, default=0, metavar="N", help=_DEFAULT)


def _model(add: _Add) -> None:
    add("--model", required=True, metavar="DIR_OR_ID", help="a folder or a hub id")
    add("--dtype", choices=_DTYPES, help="default: 16 bits, on a CPU float32")
    add("--without-indexer", action="store_true", help="load a deepseek_v32 model as a dense one")


def _model_and_text(add: _Add) -> None:
    _model(add)
    add(
        "--data",
        nargs="+",
        action="extend",
        type=Path,
        metavar="PATH",
        help="text files, folders and JSON Lines (default: Python's standard library)",
    )
    add("--dataset", metavar="ID[:CONFIG[:SPLIT]]", help="a data set to stream, in the place of --data")
    add("--field", metavar="NAME", help="of a record's text (default: text, content or messages)")
    add("--encoding", metavar="NAME", help="of the files that are not UTF-8 or UTF-16")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _natural(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 2**63 - 1, got {text!r}")
    return int(text)


def _up_to(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if _positive(text) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most}, got {text}")
        return int(text)

    return count


def _amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, such as 2.5, got {text!r}")
