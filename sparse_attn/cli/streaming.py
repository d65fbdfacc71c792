"""What ``generate`` and ``chat`` share: reading a long prompt with a progress bar, and printing an answer."""

from collections.abc import Callable

from torch import Tensor, nn
from tqdm import tqdm
from transformers import Cache, TextStreamer

from sparse_attn.cli.terminal import printable
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN
from sparse_attn.hf import prefill

GPU_CHUNK, CPU_CHUNK = 8192, 512  # tokens read between two updates of the progress bar
PROGRESS_DELAY = 1.0  # seconds; a shorter prefill shows no bar


def encode_within(encode: Callable[[str], list[int]], text: str, limit: int, noun: str) -> list[int]:
    """Return the ids of ``text``, if there are fewer than ``limit``.

    A huge file is slow to tokenise, so its start is tried first: that alone may be too long.
    """
    for part in dict.fromkeys((text[: CHARACTERS_PER_TOKEN * limit], text)):
        ids = encode(part)
        if len(ids) >= limit:
            count = f"{len(ids):,}" if part == text else f"over {len(ids):,}"
            raise ValueError(
                f"the {noun} must be under the model's limit of {limit:,} tokens, got {count}; shorten it"
            )
    return ids


def read_prompt(model: nn.Module, ids: Tensor, capacity: int) -> Cache:
    """Return a cache of all but the last of ``ids`` [1, seq]. On a GPU its memory is allocated once."""
    with tqdm(
        total=ids.shape[1] - 1, desc="prefill", unit=" tokens", delay=PROGRESS_DELAY, leave=False
    ) as bar:
        return prefill(
            model,
            ids,
            chunk=GPU_CHUNK if ids.is_cuda else CPU_CHUNK,
            capacity=capacity if ids.is_cuda else None,
            on_progress=lambda done, _: bar.update(done - bar.n),
        )


class Printer(TextStreamer):
    """Prints an answer as it comes, without what a terminal would obey."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def rate(tokens: int, seconds: float) -> str:
    return f"{tokens:,} tokens in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s"
