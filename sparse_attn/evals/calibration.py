"""What ``sparse-attn calibrate`` does: measure a gate's error at some thresholds, and store the curve."""

import copy
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from sparse_attn.config import check_count
from sparse_attn.evals.agreement import gap
from sparse_attn.evals.corpus import default_held_out_text, other_kind_of_text
from sparse_attn.evals.haystack import Haystack, make_haystacks
from sparse_attn.evals.reading import judged_span, read
from sparse_attn.evals.settings import Setting
from sparse_attn.evals.text import fills, standard_package_text
from sparse_attn.gates import Curve, Gate, Sampling, Threshold, load_gate
from sparse_attn.gates.base import AUTO, DEFAULT_BUDGET, DEFAULT_TOLERANCE, MAX_THRESHOLD
from sparse_attn.gates.curve import DEFAULT_SAMPLES, MARGIN, MAX_SAMPLES, Point
from sparse_attn.gates.files import GATE_FILE, file_in
from sparse_attn.hf import describe, provenance_of
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.gate_sources import GateSource, open_gate
from sparse_attn.hf.identity import check_related
from sparse_attn.hf.install import install
from sparse_attn.hf.settings import Settings
from sparse_attn.hf.source import ModelLike, source_of
from sparse_attn.hf.twin import dense_twin
from sparse_attn.modules.layer import CANDIDATES_PER_TOKEN

TOLERANCES = (0.001, 0.01)  # a curve reaches at least from the one to the other
HALVINGS = 7  # of the first guess; a gate that needs more keeps nearly everything
MIN_LENGTH = 512
SHORTEST_SAMPLED = 4096  # tokens of a sample that shows the error of a ``Sampling``
# In front of an indexer, the error differs threefold between samples of code. This package's is high.
HARD_CODE = "asyncio"


def calibrate(
    model: ModelLike,
    gate: GateSource = "keys",
    *,
    text: str | None = None,
    tokenizer: Any = None,
    length: int | None = None,
    samples: int = DEFAULT_SAMPLES,
    out: str | os.PathLike[str] | None = None,
) -> Gate:
    """Measure which threshold gives which error, so that ``tolerance`` holds for this model and gate.

    Args:
        model: A folder, a hub id, or a loaded stock model, which is left as it was.
        gate: A path, a hub id, a ``Gate``, which is left as it was, ``"keys"`` or ``"mean"``.
        text: Like what the model is to read, and not trained on. By default the end of Python's standard
            library.
        tokenizer: By default the one saved with the model.
        length: Tokens in a sample. By default 32,768, on a CPU 4,096, and at most the model's limit.
        samples: Up to 16, spread over the text. One of another kind is added, and the hardest one decides.
        out: A file or folder to save the result in. A gate there is replaced only if it has the same weights.

    Returns:
        The gate with its ``curve``, and a budget of ``"auto"``.
    """
    samples = check_count("samples", samples, most=MAX_SAMPLES)
    source = source_of(model, tokenizer)
    length = source.sample_length(length)
    if length < MIN_LENGTH:
        raise ValueError(f"--length must be at least {MIN_LENGTH} tokens, got {length}")
    spec = describe(source.outline())
    gate = copy.deepcopy(open_gate(gate, spec, DEFAULT_BUDGET))
    if out is not None:
        _check_replaceable(file_in(out, GATE_FILE), gate)
    own_text, limit = default_held_out_text() if text is None else text, source.context_limit
    haystacks = calibration_samples(
        source.tokenizer, spec.target, own_text, length, samples, is_default=text is None, limit=limit
    )

    loaded = source.model()
    check_related(gate.provenance, find_decoder(loaded), "a gate")
    gate.provenance = gate.provenance or provenance_of(loaded)
    gate.curve = Calibrator(dense_twin(loaded), loaded, haystacks, limit).curve(gate)
    gate.budget = AUTO
    if out is not None:
        gate.save(out)
    return gate


def calibration_samples(
    tokenizer: Any, target: str, text: str, length: int, samples: int, *, is_default: bool, limit: int
) -> list[Haystack]:
    """Return samples of ``text``, and one of each other kind of which there is enough.

    Dense MLA gets one of twice the length too, within the model's ``limit``. Its sampling magnifies a
    block that the gate underrates, and that error grows with the length.
    """
    plain = functools.partial(make_haystacks, tokenizer, length=length, facts=1, tasks=())
    _, other = other_kind_of_text(length, is_default=is_default)
    others = [other, standard_package_text(HARD_CODE)] if target == "indexer" else [other]
    ends = [plain(kind, samples=2)[-1] for kind in others if fills(tokenizer, kind, length)]
    if target == "mla" and (longer := min(2 * length, limit)) > length:
        enough = [kind for kind in (text, other) if fills(tokenizer, kind, longer)]
        ends += [plain(kind, samples=1, length=longer)[0] for kind in enough[:1]]
    return plain(text, samples=samples) + ends


class Calibrator:
    """Measures gates in ``model``, which it sparsifies: against its indexer alone, or else ``dense``."""

    def __init__(self, dense: Any, model: Any, samples: Sequence[Haystack], context_limit: int) -> None:
        self.model, self.context_limit = model, context_limit
        self.samples, self.length = samples, len(samples[0].ids)
        self.has_indexer = describe(model).target == "indexer"
        ungated = Setting("indexer").apply(model) if self.has_indexer else dense
        self._expected = [read(ungated, sample).logits.cpu() for sample in samples]

    def curve(self, gate: Gate, tolerances: tuple[float, float] = TOLERANCES) -> Curve:
        """Halve and double a first guess at the threshold, until the errors span ``tolerances``."""
        lowest, highest = (MARGIN * tolerance for tolerance in tolerances)
        sampled = gate.samples_at(self.length, self.context_limit)
        guess = gate.guess_threshold(DEFAULT_TOLERANCE, sampled)
        most = MAX_THRESHOLD if self.length >= self._shortest_sample(sampled) else guess
        with tqdm(desc="calibrating", unit=" samples", leave=False) as bar:
            rounding = [0.0] * len(self.samples)
            if self.model.dtype != torch.float32 or self.model.device.type != "cpu":
                rounding, _ = self._measure(gate, 0.0, bar)  # which drops nothing

            def point(threshold: float) -> Point:
                errors, kept = self._measure(gate, threshold, bar)
                added = [error - floor for error, floor in zip(errors, rounding, strict=True)]
                return Point(threshold, max(0.0, *added), kept)

            points = [point(guess)]
            while points[-1].kl < highest and points[-1].threshold < most:
                points.append(point(min(most, 2 * points[-1].threshold)))
            while points[0].kl > lowest and points[0].threshold > guess / 2**HALVINGS:
                points.insert(0, point(points[0].threshold / 2))
        if points[0].kl <= lowest:  # only then is the error known to fade with the threshold
            points.insert(0, Point(0.0, 0.0, fmean(judged_span(self.length))))
        return Curve(self.length, len(self.samples), tuple(points), sampled=sampled)

    def _shortest_sample(self, sampled: bool) -> int:
        """Return the length below which so much of a sample is read anyway that any share looks harmless."""
        if self.has_indexer:
            return CANDIDATES_PER_TOKEN * find_decoder(self.model).config.index_topk
        return SHORTEST_SAMPLED if sampled else 0

    def _measure(self, gate: Gate, threshold: float, bar: tqdm) -> tuple[list[float], float]:
        """Return each sample's mean KL divergence, and the tokens kept."""
        rule = (
            Sampling(threshold) if gate.samples_at(self.length, self.context_limit) else Threshold(threshold)
        )
        selection = {"candidates" if self.has_indexer else "budget": rule}
        install(self.model, Settings(gate=gate, **selection))  # type: ignore[arg-type]
        errors, kept = [], []
        for sample, expected in zip(self.samples, self._expected, strict=True):
            reading = read(self.model, sample)
            errors.append(gap(expected.to(self.model.device), reading.logits).mean_kl)
            if len(sample.ids) == self.length:  # the curve is for that length
                kept.append(reading.kept)
            del reading  # or the next sample's cache would be made beside it
            bar.update()
        if not all(map(math.isfinite, errors)):
            raise ValueError(f"the KL divergence is {errors}; check that the model's own output is finite")
        return errors, fmean(kept)


def _check_replaceable(file: Path, gate: Gate) -> None:
    """Refuse to lose a gate that took training to make."""
    if not file.exists():
        return
    theirs, ours = load_gate(file).state_dict(), gate.state_dict()
    if any(
        not torch.equal(weight, ours.get(name, weight[:0]).cpu().bfloat16().float())
        for name, weight in theirs.items()
    ):
        raise ValueError(f"{file} holds another gate, which would be lost; choose another folder")
