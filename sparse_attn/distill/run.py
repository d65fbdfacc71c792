"""What the distillations of a gate and of indexers share: the text, the folder, resuming and evaluating."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sparse_attn.config import check_count
from sparse_attn.distill.checkpoint import Checkpoint, Progress
from sparse_attn.distill.distiller import Corpus, Distiller
from sparse_attn.distill.log import Log
from sparse_attn.distill.loop import Duration, train
from sparse_attn.distill.processes import Processes
from sparse_attn.distill.samples import hold_out
from sparse_attn.distill.verdict import Verdict
from sparse_attn.evals.calibration import MIN_LENGTH, Calibrator, calibration_samples
from sparse_attn.evals.corpus import other_kind_of_text
from sparse_attn.evals.evaluation import REPORT_FILES, Evaluation, compare, plant, write_report
from sparse_attn.evals.facts import tasks_for
from sparse_attn.evals.settings import Setting
from sparse_attn.evals.text import encode, fills, standard_library_text
from sparse_attn.gates import Gate
from sparse_attn.gates.curve import DEFAULT_SAMPLES
from sparse_attn.hf import provenance_of
from sparse_attn.hf.identity import model_settings
from sparse_attn.hf.indexers import Indexers
from sparse_attn.hf.source import ModelSource
from sparse_attn.hf.twin import dense_twin
from sparse_attn.outputs import RunFolder, locked

DEFAULT_STEPS = 1000
MAX_SEED = 2**63 - 1
EVAL_SAMPLES = 2
TOKENIZER_PROBE = 1 << 14  # characters of the text, by whose tokens the tokenizer is known


@dataclass(frozen=True)
class Distillation:
    """What a finished run has made.

    Attributes:
        file: The gate or the indexers, for ``sparsify``.
        steps: Of training, over the whole run.
        seconds: Of training, over the whole run.
        evaluation: Of the file, on two held-out samples.
        exported: The folder of the ``deepseek_v32`` checkpoint, if one was asked for.
        verdict: For a gate, whether it beats having none trained.
    """

    file: Path
    steps: int
    seconds: float
    evaluation: Evaluation
    exported: Path | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The arguments that ``distill_gate`` and ``distill_indexers`` have in common."""

    text: str | None
    length: int | None
    steps: int | None
    minutes: float | None
    batch: int | None
    seed: int

    def duration(self) -> Duration:
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise ValueError(f"minutes must be a positive number, got {self.minutes!r}")
        usual_steps = math.inf if self.minutes else DEFAULT_STEPS
        steps = usual_steps if self.steps is None else check_count("steps", self.steps)
        return Duration(steps, 60 * (self.minutes or math.inf))


class Run:
    """One distillation in the folder ``out``. Only the main process writes.

    ``student_settings`` shape the student. A run resumes only with the same, and the same model and text.
    """

    def __init__(
        self, source: ModelSource, out: Path, options: TrainingOptions, student_settings: Mapping[str, Any]
    ) -> None:
        self.source = source
        self.out = out
        self.duration = options.duration()
        self.seed = check_count("seed", options.seed, 0, MAX_SEED)
        self.processes = Processes(options.batch)
        self.length = source.sample_length(options.length)
        if self.length < MIN_LENGTH:
            raise ValueError(f"--length must be at least {MIN_LENGTH} tokens, got {self.length}")
        tokenizer = source.tokenizer
        text = standard_library_text() if options.text is None else options.text
        self._text_is_default = options.text is None
        training, held_out = hold_out(tokenizer, text, self.length)
        self.corpus = Corpus(tokenizer, training, held_out, self.length, self.seed)
        self._haystacks = plant(tokenizer, held_out, [self.length], EVAL_SAMPLES, tasks_for(tokenizer))
        self._training = {"length": self.length, "batch": self.processes.batch, "seed": self.seed}
        self._settings = {
            **student_settings,
            **self._training,
            "text": f"{len(text)} characters with checksum {_checksum(text)}",
            "tokenizer": _checksum(str(encode(tokenizer, text[:TOKENIZER_PROBE]))),
        }

    @contextmanager
    def start(self, result: str, noun: str, also_writes: Sequence[str] = ()) -> Iterator[Any]:
        """Hold the folder and yield the model, or refuse before anything in the folder has changed.

        Args:
            result: The name of the student's file.
            noun: What an error calls the student.
            also_writes: Glob patterns of further files that the caller will write into ``self.folder``.
        """
        self._result = result
        outputs = [result, *REPORT_FILES, *also_writes]
        subfolders = sorted({str(Path(pattern).parent) for pattern in also_writes})
        with locked(self.out, subfolders) if self.processes.is_main else nullcontext():
            self._checkpoint = checkpoint = Checkpoint(self.out)
            self.folder = RunFolder(self.out, checkpoint.run)
            checkpoint.require(self._settings)
            checkpoint.compare(_model_as_version_1_knew_it(self.source))
            if self.processes.is_main:
                self._check_folder(outputs, noun)
            self.model = self.source.model()
            checkpoint.require(model_settings(self.model))
            if self.processes.is_main and checkpoint.outdated:
                self.folder.inherit(outputs)
                self.folder.check(outputs)
            self._dense = dense_twin(self.model)
            self._provenance = provenance_of(self.model)
            yield self.model

    def train(self, distiller: Distiller) -> Progress:
        return train(distiller, self._checkpoint, self.duration, self.processes)

    def mixed_corpus(self) -> Corpus:
        """Add the other kind of text that calibration tests, whose error would else set the threshold."""
        other, _ = other_kind_of_text(self.length, is_default=self._text_is_default)
        is_enough = fills(self.corpus.tokenizer, other, self.length)
        return replace(self.corpus, other_kind=other if is_enough else "")

    def calibrator(self, target: str) -> Calibrator:
        samples = calibration_samples(
            self.corpus.tokenizer,
            target,
            self.corpus.held_out,
            self.length,
            DEFAULT_SAMPLES,
            is_default=self._text_is_default,
            limit=self.source.context_limit,
        )
        return Calibrator(self._dense, self.model, samples, self.source.context_limit)

    def finish(
        self, student: Gate | Indexers, progress: Progress, settings_for: Callable[[Path], list[Setting]]
    ) -> Distillation:
        """Save ``student``, evaluate the file under the ``settings_for`` it, and add the outcome to it."""
        provenance = replace(self._provenance, training=self._training | {"steps": progress.step})
        student.provenance = provenance
        file = self._save(student)  # now, so that an evaluation that fails loses nothing
        settings = settings_for(file)
        evaluation = compare(self.source.name, self._dense, self.model, settings, self._haystacks)
        write_report(evaluation, self.folder)
        quality = {name: value for name, value in asdict(evaluation).items() if name != "model"}
        student.provenance = replace(provenance, quality=quality)
        self._save(student)
        del self._dense, self.model  # an export loads the model once more
        return Distillation(file, progress.step, progress.seconds, evaluation)

    def _check_folder(self, outputs: Sequence[str], noun: str) -> None:
        resumed = self._checkpoint.progress
        if resumed is None and (self.out / self._result).exists():
            raise ValueError(
                f"{self.out} holds {noun}, and no run to resume; move it away, or choose another folder"
            )
        if not self._checkpoint.outdated:
            self.folder.check(outputs)
        Log(self.out, resumed)  # which refuses another's log

    def _save(self, student: Gate | Indexers) -> Path:
        with self.folder.write() as scratch:
            student.save(scratch / self._result)
        return self.out / self._result


def _model_as_version_1_knew_it(source: ModelSource) -> dict[str, Any]:
    folder = Path(source.name)
    name = str(folder.resolve()) if folder.is_dir() else source.name
    return {"model": name, "without-indexer": source.without_indexer}


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
