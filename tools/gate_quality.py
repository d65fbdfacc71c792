"""Reproduce the table and the tolerance checks of docs/distillation.md, one model at a time.

    python tools/gate_quality.py smollm2-135m distilled --novels novels --text frankenstein.txt --out quality

A gate is made once in --out, and used again from there. Each result is printed as a line of JSON.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from sparse_attn.distill import distill_gate
from sparse_attn.evals import EXAMPLE_MODEL, calibrate, evaluate
from sparse_attn.evals.corpus import held_out_size, read_files
from sparse_attn.evals.text import standard_package_text
from sparse_attn.gates.curve import DEFAULT_SAMPLES
from sparse_attn.gates.files import GATE_FILE
from sparse_attn.hf.source import ModelSource

EXAMPLE_GATES = EXAMPLE_MODEL.parent / "gates"
UNSEEN_CODE = "email"  # a package that neither training nor calibration reads
TOLERANCES = (0.001, 0.003, 0.01)
STEPS = ("table", "prose", "code", "half", "twice")


class Case(NamedTuple):
    model: str
    length: int
    example_gate: str | None = None  # whose weights the kind "example" calibrates
    without_indexer: bool = False
    tasks: tuple[str, ...] | None = None


CASES = {
    "smollm2-135m": Case("HuggingFaceTB/SmolLM2-135M", 4096, "smollm2-135m"),
    "smollm2-360m": Case("HuggingFaceTB/SmolLM2-360M", 8192),
    "smollm2-1.7b-instruct": Case("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8192),
    "tiny-dense": Case(str(EXAMPLE_MODEL), 32768, without_indexer=True, tasks=("multi-key",)),
    "tiny-indexer": Case(str(EXAMPLE_MODEL), 32768, "tiny-dsa", tasks=("multi-key",)),
}


def main() -> None:
    args = parse_arguments()
    case = CASES[args.case]
    length = args.length or case.length
    source = ModelSource(case.model, without_indexer=case.without_indexer)
    gates = {kind: make_gate(kind, source, length, args) for kind in args.gates}
    prose = read_files([args.text])
    code = standard_package_text(UNSEEN_CODE)
    for step in args.steps:
        size = {"half": length // 2, "twice": 2 * length}.get(step, length)
        if size > source.context_limit:
            continue
        evaluation = evaluate(
            source,
            text=code if step == "code" else prose,
            gates=list(gates.values()),
            lengths=[size],
            tolerances=() if step == "table" else args.tolerances,
            samples=args.samples if step == "table" else args.check_samples,
            tasks=case.tasks if step == "table" else ["single"],
        )
        setting = {"case": args.case, "step": step, "device": evaluation.device, "dtype": evaluation.dtype}
        print(json.dumps(setting | {"rounding": vars(evaluation.rounding[0])}), flush=True)
        for result in evaluation.results:
            print(json.dumps(setting | figures(result)), flush=True)


def make_gate(kind: str, source: ModelSource, length: int, args: argparse.Namespace) -> str:
    """Return ``"keys"``, or the folder of a gate that is calibrated on text that it has not trained on."""
    if kind == "keys":
        return kind
    folder = args.out / f"{args.case}-{kind}-{length}"
    if (folder / GATE_FILE).exists():
        return str(folder)
    novels = read_files([args.novels])
    if kind == "distilled":
        done = distill_gate(
            source, folder, text=novels, length=length, steps=args.training_steps, width=args.width
        )
        assert done is not None and done.verdict is not None
        print(json.dumps({"case": args.case, "steps": done.steps, **vars(done.verdict)}), flush=True)
    else:
        gate = EXAMPLE_GATES / str(CASES[args.case].example_gate) if kind == "example" else "keys"
        text = novels[-held_out_size(novels) :]
        calibrate(source, gate, text=text, length=length, samples=args.calibration_samples, out=folder)
    return str(folder)


def figures(result: Any) -> dict[str, Any]:
    names = ("attention", "length", "tolerance", "kept", "kl", "same_top_token", "perplexity")
    facts = {name: [task.found_by_both, task.found, task.asked] for name, task in result.retrieval.items()}
    return {name: getattr(result, name) for name in names} | {"found_by_both, found, asked": facts}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("gates", nargs="+", choices=("keys", "calibrated-keys", "distilled", "example"))
    parser.add_argument("--novels", type=Path, required=True, help="to train on; the end is for calibration")
    parser.add_argument("--text", type=Path, required=True, help="another novel, to measure on")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the gates")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS, help="the table, and the checks")
    parser.add_argument("--length", type=int, help="by default the table's")
    parser.add_argument("--training-steps", type=int, help="of distillation; by default 1,000")
    parser.add_argument("--width", type=int, help="of a distilled gate's codes; by default `distill`'s")
    parser.add_argument("--tolerances", type=float, nargs="+", default=TOLERANCES, help="of the checks")
    parser.add_argument("--samples", type=int, default=6, help="for the table")
    parser.add_argument("--check-samples", type=int, default=2, help="for each check")
    parser.add_argument("--calibration-samples", type=int, default=DEFAULT_SAMPLES)
    args = parser.parse_args()
    if "example" in args.gates and CASES[args.case].example_gate is None:
        parser.error(f"{args.case} has no example gate")
    return args


if __name__ == "__main__":
    main()
