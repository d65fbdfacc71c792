"""``sparse-attn distill``: train a gate, save it, evaluate it, and say how to load it."""

import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from sparse_attn import sparsify
from sparse_attn.cli.checkpoint import Source
from sparse_attn.cli.evaluate import plant, report, settings_for
from sparse_attn.cli.terminal import console, one_line
from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.distill.gate import GateCourse
from sparse_attn.distill.loop import Budget, train
from sparse_attn.distill.windows import hold_out
from sparse_attn.evals.facts import TASKS
from sparse_attn.gates import Gate, MLPGate, PlasGate
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.gates.files import GATE_FILE
from sparse_attn.hf import describe

MIN_LENGTH = 512
EVAL_WINDOWS = 2
CANDIDATES_PER_PICK = 4
TOKENS_PER_KEPT = 8  # of a window, for the default budget


@dataclass(frozen=True)
class Recipe:
    """What decides the gate, beside the model and the text."""

    kind: str
    block_size: int
    width: int | None
    budget: int | None
    seed: int

    def new_gate(self, model: Any, length: int) -> Gate:
        spec = describe(model)
        if spec.target == "indexer":
            budget = self.budget or CANDIDATES_PER_PICK * model.config.index_topk
        else:
            budget = self.budget or min(DEFAULT_BUDGET, max(256, length // TOKENS_PER_KEPT))
        torch.manual_seed(self.seed)
        if self.kind == "plas":
            return PlasGate(spec, block_size=self.block_size, budget=budget)
        return MLPGate(spec, block_size=self.block_size, budget=budget, width=self.width)


def distill(
    source: Source, text: str, recipe: Recipe, *, length: int | None, budget: Budget, out: Path
) -> None:
    length, tokenizer = source.window(length), source.tokenizer()
    if length < MIN_LENGTH:
        raise ValueError(f"--length must be at least {MIN_LENGTH} tokens, got {length}")
    training, held_out = hold_out(tokenizer, text, length)
    haystacks = plant(tokenizer, held_out, [length], EVAL_WINDOWS, list(TASKS))
    checkpoint = Checkpoint(out, _settings(source, text, recipe, length))
    if (out / GATE_FILE).exists() and not checkpoint.path.exists():
        raise ValueError(
            f"{out} holds a gate, and no run to resume; remove the gate, or choose another --out"
        )

    with checkpoint.claim():
        model = source.model()
        gate = recipe.new_gate(model, length)
        if gate.spec.target == "indexer":
            sparsify(model)  # the stock indexer's memory is quadratic
        course = GateCourse(
            model, tokenizer, gate, text=training, held_out=held_out, length=length, seed=recipe.seed
        )
        progress = train(course, checkpoint, budget)
        file = course.finish().save(out / GATE_FILE)
        console().print(
            f"Saved {one_line(str(file))} after {progress.step:,} steps, {progress.seconds:,.0f} s."
        )
        report(source, model, settings_for(model, [str(file)]), haystacks, out)
    console().print(f"Load it with: sparse_attn.sparsify(model, gate={str(file)!a})")


def _settings(source: Source, text: str, recipe: Recipe, length: int) -> dict[str, Any]:
    """Return what must stay the same for a run to resume, by its flag's name."""
    folder = Path(source.name)
    return {name.replace("_", "-"): value for name, value in asdict(recipe).items()} | {
        "model": str(folder.resolve()) if folder.is_dir() else source.name,
        "without-indexer": source.without_indexer,
        "length": length,
        "text": f"{len(text)} characters with checksum {zlib.crc32(text.encode()):08x}",
    }
