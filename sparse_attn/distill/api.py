"""``distill_gate`` and ``distill_indexers``."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparse_attn.config import check_count, python_number
from sparse_attn.distill.checkpoint import Progress, saved_setting
from sparse_attn.distill.gate import GateDistiller
from sparse_attn.distill.indexer import IndexerDistiller
from sparse_attn.distill.run import Distillation, Run, TrainingOptions
from sparse_attn.distill.verdict import judge
from sparse_attn.evals.settings import Setting, gate_settings, indexer_settings
from sparse_attn.gates import Gate, GateSpec, KeysGate, MLPGate, PlasGate, load_gate
from sparse_attn.gates.base import AUTO, DEFAULT_BUDGET, DEFAULT_TOLERANCE
from sparse_attn.gates.files import GATE_FILE
from sparse_attn.hf import describe, export_v32
from sparse_attn.hf.export import MODEL_FILES, WEIGHT_FILES, check_exportable
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.indexers import INDEXER_FILE, check_convertible, open_indexers
from sparse_attn.hf.install import install
from sparse_attn.hf.settings import Settings
from sparse_attn.hf.source import ModelLike, source_of
from sparse_attn.modules.layer import CANDIDATES_PER_TOKEN

EXPORT_FOLDER = "model"
DEFAULT_BLOCK_SIZE = 16
DEFAULT_SPARSITY = 8  # without a budget, training takes it to be this part of a sample
MIN_DEFAULT_BUDGET = 256


def distill_gate(
    model: ModelLike,
    out: str | os.PathLike[str],
    *,
    text: str | None = None,
    tokenizer: Any = None,
    length: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch: int | None = None,
    seed: int = 0,
    budget: int | None = None,
    kind: str = "mlp",
    block_size: int | None = None,
    width: int | None = None,
) -> Distillation | None:
    """Train a gate for a frozen model, then calibrate and evaluate it. The same call resumes a stopped run.

    Args:
        model: A folder, a hub id, or a loaded stock model, which is left as it was.
        out: The run's folder, for the gate, the checkpoint, the log and the evaluation.
        text: To train on; its end is held out. By default Python's standard library.
        tokenizer: By default the one saved with the model.
        length: Tokens in a sample. By default 32,768, on a CPU 4,096, and at most the model's limit.
        steps: When to stop. By default 1,000, unless there are ``minutes``.
        minutes: Of training, after which to stop.
        batch: Samples in a step, over all processes. By default one each.
        seed: Of the samples and the initial weights.
        budget: Tokens that the gate keeps unless told otherwise. By default ``"auto"``.
        kind: ``"mlp"`` or ``"plas"``.
        block_size: 16, 32, 64 or 128. By default 16, or that of the run that is resumed.
        width: Bytes of a key's code, for ``"mlp"``: 16, 32 or 64. By default 32 for GQA, 16 if its heads
            are narrower than 64, and otherwise 64; or that of the run that is resumed.

    Returns:
        The gate's file, evaluation and verdict. Under ``torchrun``, None in every process but the first.
    """
    if kind not in (MLPGate.kind, PlasGate.kind):
        raise ValueError(f'kind must be "mlp" or "plas", got {kind!r}')
    if width is not None and kind != MLPGate.kind:
        raise ValueError(f"--width is for --kind mlp, got --kind {kind}")
    source = source_of(model, tokenizer)
    spec = describe(source.outline())
    budget = None if budget is None else check_count("budget", budget)
    if block_size is None:
        block_size = saved_setting(Path(out), "block-size", DEFAULT_BLOCK_SIZE)
    if width is None and kind == MLPGate.kind:
        width = saved_setting(Path(out), "width", _default_width(spec))
    kind_of_gate = PlasGate if kind == PlasGate.kind else functools.partial(MLPGate, width=width)
    make_gate = functools.partial(kind_of_gate, spec, block_size=block_size)
    with torch.device("meta"):
        make_gate()  # so that a bad size does not wait for the weights

    options = TrainingOptions(text=text, length=length, steps=steps, minutes=minutes, batch=batch, seed=seed)
    shape = {"block-size": python_number(block_size), "width": python_number(width), "budget": budget}
    run = Run(source, Path(out), options, {"kind": kind, **shape})
    with run.start(GATE_FILE, "a gate") as teacher:
        if spec.target == "indexer":
            install(teacher, Settings())  # the stock indexer's memory is quadratic
            usual_budget = CANDIDATES_PER_TOKEN * find_decoder(teacher).config.index_topk
        else:
            usual_budget = min(DEFAULT_BUDGET, max(MIN_DEFAULT_BUDGET, run.length // DEFAULT_SPARSITY))
        with _seeded(run.seed):
            gate = make_gate(budget=budget or AUTO)
        distiller = GateDistiller(teacher, gate, run.mixed_corpus(), budget or usual_budget)
        progress = run.train(distiller)
        if not run.processes.is_main:
            return None
        return _finish_gate(run, distiller.finish(), progress)


def _default_width(spec: GateSpec) -> int:
    """One code serves all the heads of MLA or of an indexer. Narrower ones lose facts, or keep more."""
    if spec.target != "gqa":
        return 64
    return 32 if spec.head_dim >= 64 else 16


def _finish_gate(run: Run, gate: Gate, progress: Progress) -> Distillation:
    """Calibrate ``gate``, and evaluate it beside its rival: the untrained gate, or else the indexer alone."""
    untrained = None if gate.spec.target == "indexer" else KeysGate(gate.spec)

    def calibrated_settings(file: Path) -> list[Setting]:
        calibrator, stored = run.calibrator(gate.spec.target), load_gate(file)  # whose weights are rounded
        gate.curve = stored.curve = calibrator.curve(stored)
        settings = gate_settings(run.model, {file.name: stored})
        if stored.budget != AUTO:
            settings += gate_settings(run.model, {file.name: stored}, tolerances=[DEFAULT_TOLERANCE])[-1:]
        if untrained is None:
            return settings
        untrained.curve = calibrator.curve(untrained, (DEFAULT_TOLERANCE, DEFAULT_TOLERANCE))
        return settings + gate_settings(run.model, {untrained.kind: untrained})

    done = run.finish(gate, progress, calibrated_settings)
    dense, first, *_, last = results = done.evaluation.results
    own, rival = (last, first) if untrained is None else (results[-2], last)
    return replace(done, verdict=judge(gate, own, untrained, rival, context=dense.kept))


def distill_indexers(
    model: ModelLike,
    out: str | os.PathLike[str],
    *,
    text: str | None = None,
    tokenizer: Any = None,
    length: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch: int | None = None,
    seed: int = 0,
    budget: int | None = None,
    heads: int | None = None,
    learning_rate: float | None = None,
    export: bool = False,
) -> Distillation | None:
    """Train indexers for a frozen dense MLA model, save them and evaluate them. The same call resumes.

    Args:
        model: A folder, a hub id, or a loaded stock model, which is left as it was.
        out: The run's folder, for the indexers, the checkpoint, the log and the evaluation.
        text: As for ``distill_gate``, and so are ``tokenizer``, ``length``, ``steps``, ``minutes``,
            ``batch`` and ``seed``.
        budget: The indexers' ``index_topk``. By default the config's, else 2,048.
        heads: Of each indexer. By default the config's, else half the attention's within 16 to 64.
        learning_rate: Adam's, at its peak. By default 0.256 divided by the hidden size.
        export: Whether to save a ``deepseek_v32`` checkpoint too, in the subfolder ``model``.

    Returns:
        The indexers' file and its evaluation. Under ``torchrun``, None in every process but the first.
    """
    budget = None if budget is None else check_count("budget", budget)
    heads = None if heads is None else check_count("heads", heads)
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be a positive number, got {learning_rate!r}")
    source = source_of(model, tokenizer)
    outline = source.outline()
    check_convertible(find_decoder(outline))
    exported = Path(out) / EXPORT_FOLDER
    if export:
        check_exportable(outline)
        if exported.resolve() == Path(source.name).resolve():
            raise ValueError(
                f"the export would replace the model itself, in {exported}; choose another folder"
            )

    options = TrainingOptions(text=text, length=length, steps=steps, minutes=minutes, batch=batch, seed=seed)
    run = Run(source, Path(out), options, {"kind": "indexer", "budget": budget, "heads": heads})
    export_files = [f"{EXPORT_FOLDER}/{pattern}" for pattern in MODEL_FILES]
    with run.start(INDEXER_FILE, "indexers", export_files if export else ()) as teacher:
        decoder = find_decoder(teacher)
        if heads:
            decoder.config.index_n_heads = heads
        with _seeded(run.seed):
            indexers = open_indexers("new", decoder, budget)
        distiller = IndexerDistiller(teacher, indexers, run.corpus, learning_rate)
        progress = run.train(distiller)
        if not run.processes.is_main:
            return None
        done = run.finish(
            distiller.finish(), progress, lambda file: indexer_settings(run.model, {file.name: file})
        )
        if not export:
            return done
        del teacher, decoder, distiller
        with run.folder.write(EXPORT_FOLDER, supersedes=WEIGHT_FILES) as scratch:
            converted = source.as_stored()
            install(converted, Settings(indexer=done.file))
            export_v32(converted, scratch)
            source.tokenizer.save_pretrained(scratch)
    return replace(done, exported=exported)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generator, and give the caller's state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
