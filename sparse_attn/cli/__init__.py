"""The ``sparse-attn`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from sparse_attn.cache.latent import FORMATS
from sparse_attn.cli.terminal import one_line
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.evals.text import read_text


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"sparse-attn: error: {one_line(message)}", file=sys.stderr)
        return 1
    return 0


# Each command imports its module late: transformers takes seconds, and a mistake should not wait for it.
def _generate(args: argparse.Namespace) -> None:
    prompt = read_text(args.prompt_file, args.encoding).removesuffix("\n")  # editors add that one
    _check_folder(args.model)
    from sparse_attn.cli.generate import generate

    generate(args.model, prompt, new_tokens=args.max_new_tokens, budget=args.budget, kv_cache=args.kv_cache)


def _demo(args: argparse.Namespace) -> None:
    if args.model is None and not EXAMPLE_MODEL.is_dir():
        raise ValueError(
            "the example model is not installed with the package; "
            "pass --model with the path of examples/tiny-dsa in a checkout"
        )
    model = str(EXAMPLE_MODEL) if args.model is None else args.model
    _check_folder(model)
    from sparse_attn.cli.demo import demo

    demo(model)


def _check_folder(model: str) -> None:
    """A mistyped path would otherwise be looked up on the hub."""
    path = Path(model)
    local = path.exists() or model.startswith((".", "/", "~")) or ("/" in model and path.parent.is_dir())
    if local and not (path / "config.json").is_file():
        raise ValueError(f"--model must be a folder with a config.json, or a hub id, got {model!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparse-attn", description="Fast, exact sparse attention for long contexts.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # With abbreviations, any flag added later could break a script.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    demo = command("demo", "Hide facts in a long text, and compare dense with sparse attention on it.")
    demo.set_defaults(run=_demo)
    demo.add_argument(
        "--model", metavar="DIR_OR_ID", help="a deepseek_v32 model (default: the checkout's example)"
    )

    generate = command("generate", "Continue a prompt greedily, with sparse attention.")
    generate.set_defaults(run=_generate)
    add = generate.add_argument
    add("--model", required=True, metavar="DIR_OR_ID", help="a deepseek_v32 or glm_moe_dsa model")
    add("--prompt-file", required=True, type=Path, metavar="FILE", help="the text to continue")
    add("--encoding", metavar="NAME", help="the file's encoding, if it is not UTF-8 or UTF-16")
    add("--max-new-tokens", type=_positive, default=128, metavar="N", help="default: %(default)s")
    add("--budget", type=_positive, metavar="N", help="tokens that a query attends to (default: the model's)")
    add("--kv-cache", choices=FORMATS, default="auto", help="the cache's format (default: %(default)s)")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)
