"""Time sparse_attn beside each installed peer, and append the results to a JSONL file."""

import argparse
import datetime
import json
import re
import subprocess
import sys
from pathlib import Path

import torch

from bench.case import OURS, Options, Results
from bench.runner import run_cases
from bench.suites import SUITES
from sparse_attn import ops
from sparse_attn.evals.environment import versions
from sparse_attn.outputs import append_json_lines

PACKAGES = ("torch", "tilelang", "triton", "transformers", "sglang-kernel", "sgl-deep-gemm", "fla-core")


def main() -> int:
    args = parse_arguments()
    chosen = [
        (suite, case) for suite in args.suites for case in SUITES[suite] if re.search(args.only, case.name)
    ]
    if not chosen:
        sys.exit(f"no case of {', '.join(args.suites)} matches --only {args.only!r}")
    reads = any(suite == "quality" or "real" in case.params for suite, case in chosen)
    if reads and not (args.text and args.text.is_file()):
        sys.exit("the cases with real=1 and the quality suite need --text FILE, such as a novel")
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a CUDA device, and torch finds none")
    options = Options(torch.device("cuda"), args.backend, args.text)
    setting = {
        "card": torch.cuda.get_device_name(),
        "backend": ops.resolve_backend(options.device, options.backend),
        "versions": versions(PACKAGES),
        "commit": args.commit or current_commit(),
        "date": datetime.date.today().isoformat(),
    }
    print(json.dumps(setting))
    failed = 0
    with append_json_lines(args.out) as out:
        for (suite, case), results in zip(chosen, run_cases((c for _, c in chosen), options), strict=True):
            record = {"suite": suite, "case": case.name, "params": case.params, "results": results}
            print(json.dumps(record | setting), file=out, flush=True)
            print(f"{suite} {case.name}: {summary(results)}", flush=True)
            failed += any("error" in figures for figures in results.values())
    print(f"{len(chosen) - failed} of {len(chosen)} cases passed")
    return 1 if failed else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the JSONL file to append to")
    parser.add_argument("--only", default="", metavar="REGEX", help="only cases whose name matches: heads=64")
    parser.add_argument("--backend", default="auto", choices=("auto", "hopper", "portable", "triton"))
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="a long text, for the example model to read"
    )
    parser.add_argument("--commit", help="the commit to record (default: ask git)")
    args = parser.parse_args()
    if unknown := [suite for suite in args.suites if suite not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    args.suites = args.suites or list(SUITES)
    return args


def current_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        sys.exit("git cannot name the commit of this copy; pass --commit")


def summary(results: Results) -> str:
    """Return every figure on one line, with each peer's time over ours."""
    sides = []
    for side, figures in results.items():
        shown = dict(figures)
        flops = shown.pop("flops", 0) + shown.pop("fp8_flops", 0)
        size, microseconds = shown.pop("bytes", 0), shown.get("us")
        if microseconds and (flops or size):
            shown["TFLOPS" if flops else "TB/s"] = (flops or size) / microseconds / 1e6
        if microseconds and side != OURS and "us" in results[OURS]:
            shown["RATIO"] = microseconds / results[OURS]["us"]
        text = (
            f"{key}={value:.5g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in shown.items()
        )
        sides.append(f"{side} {' '.join(text)}")
    return " | ".join(sides)


if __name__ == "__main__":
    sys.exit(main())
