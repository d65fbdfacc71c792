"""A whole model's prefill and decode, dense and sparse: the same weights and tokens on both sides."""

import gc
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.evals.agreement import Check, check
from sparse_attn.evals.cost import measure
from sparse_attn.evals.haystack import WHOLE_TEXT
from sparse_attn.evals.reading import CHUNK
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN, encode, opening, standard_library_text
from sparse_attn.hf import cache_bytes
from sparse_attn.hf.forced import STATIC, ForcedRun, Mode, stock_modes

ROUNDS = 3  # of which the median counts: after a capture, the first has to get its memory back from CUDA
COMPARED = 32  # last positions of the prompt, and last steps
# Only PyTorch's CUDA allocator has an error type for it. The driver, cuBLAS and the CPU say these.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED", "can't allocate memory")


@dataclass(frozen=True)
class Case:
    batch_size: int
    input_length: int
    output_length: int

    @property
    def length(self) -> int:
        return self.input_length + self.output_length


@dataclass(frozen=True)
class Side:
    """Its fields, like those of ``Case`` and ``Check``, are public as the keys of ``sparse-attn bench``."""

    attention: str
    cache: str = "static"
    cuda_graph: bool | None = None
    prefill_mode: str | None = None
    decode_mode: str | None = None
    prefill_seconds: float | None = None
    prefill_tokens_per_second: float | None = None
    decode_step_seconds: float | None = None
    decode_tokens_per_second: float | None = None
    cache_bytes: int | None = None
    prefill_peak_bytes: int | None = None  # beyond weights and cache; only CUDA counts it
    error: str | None = None


@dataclass(frozen=True)
class Outcome:
    case: Case
    dense: Side
    sparse: Side
    check: Check | None


@dataclass(frozen=True)
class Prompts:
    """Python's standard library, a passage for each row: on random tokens an indexer picks differently."""

    start: Tensor
    text: Tensor

    @classmethod
    def enough_for(cls, cases: Sequence[Case], tokenizer: Any) -> "Prompts":
        characters = CHARACTERS_PER_TOKEN * max(case.batch_size * case.length for case in cases)
        text = encode(tokenizer, standard_library_text()[: min(characters, WHOLE_TEXT)])
        return cls(torch.tensor(opening(tokenizer), dtype=torch.int64), torch.tensor(text))

    def rows(self, case: Case) -> Tensor:
        """Return [batch, length]. When the text runs out it begins again."""
        ids = self.text[torch.arange(case.batch_size * case.length) % len(self.text)].view(-1, case.length)
        ids[:, : len(self.start)] = self.start
        return ids


def compare(
    dense: Any, sparse: Any, prompts: Prompts, cases: Sequence[Case], tolerance: float | None
) -> Iterator[Outcome]:
    """Yield each case's outcome as it is measured. With a ``tolerance`` the logits are checked too."""
    stock = Side(f"transformers {dense.config._attn_implementation}")
    ours = Side(f"sparse_attn {ops.resolve_backend(sparse.device)}")
    for case in cases:
        rows, checked = prompts.rows(case), tolerance is not None
        attempts = [_attempt(dense, mode, stock, rows, case, checked) for mode in stock_modes(dense)]
        dense_side = fastest([side for side, _ in attempts])
        expected = next((logits for _, logits in attempts if logits is not None), None)
        sparse_side, actual = _attempt(sparse, STATIC, ours, rows, case, checked)
        if tolerance is None:
            verdict = None
        elif expected is None or actual is None:
            verdict = Check(tolerance, passed=False)
        else:
            verdict = check(expected, actual, min(case.output_length, COMPARED), tolerance)
        yield Outcome(case, dense_side, sparse_side, verdict)


def fastest(sides: Sequence[Side]) -> Side:
    """Return the figures of the fastest prefill with those of the fastest decoding."""
    ran = [side for side in sides if side.error is None] or sides
    reading = min(ran, key=lambda side: side.prefill_seconds or 0)
    writing = min(ran, key=lambda side: side.decode_step_seconds or 0)
    return replace(writing, **{name: value for name, value in vars(reading).items() if "prefill" in name})


def _attempt(
    model: Any, mode: Mode, side: Side, rows: Tensor, case: Case, logits: bool
) -> tuple[Side, Tensor | None]:
    side = replace(side, cache=mode.cache, prefill_mode=mode.name, decode_mode=mode.name)
    if model.device.type == "cuda":
        torch.compiler.reset()  # after a few shapes, ``torch.compile`` would give up and run eagerly
        gc.collect()  # the last side's cache and graph, which cycles or a traceback may hold
        torch.cuda.empty_cache()
    try:
        chunk = case.input_length if model.device.type == "cuda" else CHUNK
        with torch.no_grad():
            run = ForcedRun(model, rows, case.input_length, chunk, mode)
            run.warm_up()
            return _time(run, side, case, model.device), _logits(run) if logits else None
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not any(s in str(error) for s in _NO_MEMORY):
            raise
        return replace(side, error="out of memory"), None


def _time(run: ForcedRun, side: Side, case: Case, device: torch.device) -> Side:
    prefills, steps = [], []
    for _ in range(ROUNDS):
        run.reset()
        with measure(device) as reading:
            run.prefill()
        with measure(device) as writing:
            deque(run.decode(), maxlen=0)
        prefills.append(reading.seconds)
        steps.append(writing.seconds / case.output_length)
    return replace(
        side,
        cuda_graph=run.replays,
        prefill_seconds=median(prefills),
        prefill_tokens_per_second=case.batch_size * case.input_length / median(prefills),
        decode_step_seconds=median(steps),
        decode_tokens_per_second=case.batch_size / median(steps),
        cache_bytes=cache_bytes(run.cache),
        prefill_peak_bytes=reading.peak_bytes,
    )


def _logits(run: ForcedRun) -> Tensor:
    """One more round, by the cache and graph that were timed. The result waits in host memory."""
    run.reset()
    prompt = run.prefill(COMPARED).cpu()
    return torch.cat([prompt, *deque((step.cpu() for step in run.decode()), maxlen=COMPARED)], 1)
