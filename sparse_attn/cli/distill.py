"""``sparse-attn distill``: train a gate, save it, evaluate it, and say how to load it."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from sparse_attn import sparsify
from sparse_attn.cli.evaluate import report, settings_for
from sparse_attn.cli.run import Run, RunFlags
from sparse_attn.cli.terminal import console
from sparse_attn.distill.gate import GateCourse
from sparse_attn.gates import Gate, MLPGate, PlasGate
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.gates.files import GATE_FILE
from sparse_attn.hf import describe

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


def distill(flags: RunFlags, recipe: Recipe) -> None:
    run = Run(flags, asdict(recipe))
    with run.claim(GATE_FILE, "a gate"):
        model = flags.source.model()
        gate = recipe.new_gate(model, run.length)
        if gate.spec.target == "indexer":
            sparsify(model)  # the stock indexer's memory is quadratic
        course = GateCourse(model, run.tokenizer, gate, **run.reading, seed=recipe.seed)
        run.train(course)
        if not run.leads:
            return
        file = course.finish().save(flags.out / GATE_FILE)
        run.announce(file)
        report(flags.source, model, settings_for(model, [str(file)]), run.haystacks, flags.out)
    console().print(f"Load it with: sparse_attn.sparsify(model, gate={str(file)!a})")
