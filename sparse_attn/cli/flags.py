"""Types of flags, and the groups of flags that several commands share.

A field is a flag, and its docstring is the help. Nothing here imports transformers until a method needs it,
since that takes seconds and a mistake should not wait for it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_origin

from cyclopts import Parameter, Token

from sparse_attn.cache.buffers import FORMATS
from sparse_attn.cli.terminal import tell
from sparse_attn.evals.corpus import read_dataset, read_files

if TYPE_CHECKING:
    from sparse_attn.hf.source import ModelSource


def one_of(choices: Iterable[object]) -> Parameter:
    return Parameter(choices=tuple(map(str, choices)))


def counting(most: float = math.inf) -> Parameter:
    """Return the annotation of a flag whose values are integers from 1 to ``most``."""
    positive = _rule("a positive integer", lambda value: value > 0)
    bounded = _rule(f"at most {most}", lambda value: value <= most)
    return Parameter(converter=_integers, validator=(positive, bounded))


def _rule(text: str, holds: Callable[[Any], bool]) -> Callable[[type, Any], None]:
    """Return a validator that refuses a flag's value, or any of its values, unless ``holds`` says yes."""

    def check(_: type, given: Any) -> None:
        for value in given if isinstance(given, tuple) else [given]:
            if value is not None and not holds(value):
                raise ValueError(f"must be {text}, got '{value}'")

    return check


def _integers(hint: type, tokens: Sequence[Token]) -> int | tuple[int, ...]:
    """Convert like ``int``, where the default would round 2.5."""
    values = tuple(int(token.value) for token in tokens)
    return values if get_origin(hint) is tuple else values[-1]


_FINITE = _rule("a positive number, such as 2.5", lambda value: 0 < value < math.inf)
_SEED = _rule("an integer from 0 to 2**63 - 1", lambda value: 0 <= value < 2**63)

SEVERAL = Parameter(consume_multiple=1, show_default=False)  # as in --budgets 512 2048
Count = Annotated[int, counting()]
Counts = Annotated[tuple[int, ...], counting(), SEVERAL]
Amount = Annotated[float, Parameter(validator=_FINITE)]
Seed = Annotated[int, Parameter(converter=_integers, validator=_SEED)]
PassedOn = Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, show=False)]  # unknown flags
Dtype = Literal["bfloat16", "float16", "float32"]


@dataclass(kw_only=True)
class ModelFlags:
    model: str
    """A folder or a hub id, of a model or an adapter."""

    def source(self, dtype: str | None = None, without_indexer: bool = False) -> "ModelSource":
        check_model_path(self.model)
        from transformers.utils import logging

        from sparse_attn.hf.source import ModelSource

        if Path(self.model).is_dir():
            logging.disable_progress_bar()  # nothing will be downloaded
        return ModelSource(self.model, dtype, without_indexer)


@dataclass(kw_only=True)
class LoadingFlags(ModelFlags):
    dtype: Dtype | None = None
    """By default 16 bits, and on a CPU float32."""
    without_indexer: bool = False
    """Load a deepseek_v32 model as a dense one."""

    def loading(self) -> "ModelSource":
        return self.source(self.dtype, self.without_indexer)


@dataclass(kw_only=True)
class KernelFlags:
    """Those arguments of ``sparsify`` that decide which kernels run."""

    gate: str | None = None
    """A gate's file, folder or hub id, 'keys' or 'mean'. Without an indexer, by default 'keys'."""
    indexer: str | None = None
    """A file or folder of indexers from `sparse-attn convert`."""
    kv_cache: Annotated[str | None, one_of(FORMATS)] = None
    """The cache's format. By default the saved one, else auto."""

    def check_paths(self) -> None:
        check_gate_path(self.gate)
        check_indexer_path(self.indexer)


@dataclass(kw_only=True)
class SparsityFlags(KernelFlags):
    budget: Count | None = None
    """Tokens that a query attends to. By default the model's, else the gate's."""
    candidates: Count | None = None
    """Tokens that a gate passes on to the indexer. By default the gate's."""
    reuse: Count | None = None
    """Layers in a row that share one indexer's selection. By default the saved number, else 1."""

    def sparsity(self) -> dict[str, Any]:
        """Return the keywords for ``sparsify``."""
        self.check_paths()
        return {field.name: getattr(self, field.name) for field in fields(SparsityFlags)}


@dataclass(kw_only=True)
class AnsweringFlags(SparsityFlags):
    tolerance: Amount | None = None
    """In the place of a budget, the mean KL divergence from dense attention to accept. By default 0.003."""
    encoding: str | None = None
    """The file's encoding, if it is not Unicode."""

    def sparsity(self) -> dict[str, Any]:
        return super().sparsity() | {"tolerance": self.tolerance}


@dataclass(kw_only=True)
class TextFlags:
    data: Annotated[tuple[Path, ...], SEVERAL] = ()
    """Files and folders of text. By default Python's standard library."""
    dataset: Annotated[str | None, Parameter(metavar="ID[:CONFIG[:SPLIT]]")] = None
    """A data set to stream, in the place of --data."""
    field: str | None = None
    """The field of a record that holds its text."""
    encoding: str | None = None
    """Of the files that are not Unicode."""

    def text(self) -> str | None:
        if self.data and self.dataset:
            raise ValueError("pass --data or --dataset, not both")
        if self.data:
            return read_files(
                self.data, field=self.field, encoding=self.encoding, on_skip=lambda why: tell("skipped", why)
            )
        return read_dataset(self.dataset, field=self.field) if self.dataset else None


@dataclass(kw_only=True)
class TrainingFlags(TextFlags, LoadingFlags):
    out: Path
    """The run's folder, for the result, the checkpoint, the log and the evaluation."""
    steps: Count | None = None
    """Stop after this many steps. By default 1000."""
    minutes: Amount | None = None
    """Stop after this many minutes of training."""
    length: Count | None = None
    """Tokens in a sample. By default 32768, and on a CPU 4096."""
    batch: Count | None = None
    """Samples in a step. By default one for each process."""
    seed: Seed = 0
    """Of the samples and the initial weights."""

    def training(self) -> dict[str, Any]:
        """Return the keywords that ``distill_gate`` and ``distill_indexers`` share."""
        if any(self.out.resolve().is_relative_to(path.resolve()) for path in self.data):
            raise ValueError(
                f"--out must lie outside --data, or its log would be read as text, got {self.out}"
            )
        plain = {name: getattr(self, name) for name in ("out", "steps", "minutes", "length", "batch", "seed")}
        return {"text": self.text(), "model": self.loading(), **plain}


def check_model_path(model: str) -> None:
    configs = [Path(model, name) for name in ("config.json", "adapter_config.json")]
    if _is_local(model) and not any(map(Path.is_file, configs)):  # or the hub is asked
        raise ValueError(f"--model must be a folder with a config.json, or a hub id, got {model!r}")


def check_gate_path(gate: str | None) -> None:
    """Refuse a mistyped path now. It would be looked up on the hub, or show only after the weights load."""
    if (
        gate
        and gate not in ("keys", "mean")
        and (_is_local(gate) or "/" not in gate)
        and not Path(gate).exists()
    ):
        raise ValueError(f"--gate must be a gate's file, folder or hub id, 'keys' or 'mean', got {gate!r}")


def check_indexer_path(path: str | None) -> None:
    if path == "new" or (path is not None and not Path(path).exists()):
        raise ValueError(f"--indexer must be a file or folder from `sparse-attn convert`, got {path!r}")


def _is_local(name: str) -> bool:
    path = Path(name)
    return path.exists() or name.startswith((".", "/", "~")) or ("/" in name and path.parent.is_dir())
