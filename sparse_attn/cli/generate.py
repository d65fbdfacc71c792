"""``sparse-attn generate``: the answer goes to standard output, all else to standard error."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import TextStreamer

from sparse_attn import ops, sparsify
from sparse_attn.cli.terminal import printable, size
from sparse_attn.evals.cost import measure
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN
from sparse_attn.hf import CACHE_KEYWORD, cache_bytes, prefill
from sparse_attn.hf.loading import load_stock_model
from sparse_attn.hf.source import ModelSource, loading

GPU_CHUNK, CPU_CHUNK = 8192, 512  # tokens read between two updates of the progress bar
PROGRESS_DELAY = 1.0  # seconds; a shorter prefill shows no bar


def generate(source: ModelSource, prompt: str, *, new_tokens: int, sparsity: Mapping[str, Any]) -> None:
    """Stream the greedy continuation of ``prompt``. ``sparsity`` holds the keywords of ``sparsify``."""
    limit = source.context_limit
    tokenizer = source.tokenizer
    ids = _encode(tokenizer, prompt, limit)
    with loading("weights", source.name):
        model = load_stock_model(source.name)
    sparsify(model, **sparsity)
    ids, backend = ids.to(model.device), ops.resolve_backend(model.device)
    length = ids.shape[1]
    most = min(new_tokens, limit - length)

    bar = tqdm(total=length - 1, desc="prefill", unit=" tokens", delay=PROGRESS_DELAY, leave=False)
    with bar, measure(model.device) as reading:
        # With a static cache, generate() replays its steps from a CUDA graph.
        chunk, capacity = (GPU_CHUNK, length + most) if ids.is_cuda else (CPU_CHUNK, None)
        cache = prefill(
            model, ids, chunk=chunk, capacity=capacity, on_progress=lambda done, _: bar.update(done - bar.n)
        )
    with measure(model.device) as writing:
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most,
            do_sample=False,
            num_beams=1,
            streamer=_Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **{CACHE_KEYWORD: cache},
        )

    made = output.shape[1] - length
    report = [
        f"prefill: {_rate(length, reading.seconds)}",
        f"decode: {_rate(made, writing.seconds)}",
        f"cache: {size(cache_bytes(cache))}",
        f"backend: {backend} on {model.device}",
    ]
    if length + made == limit and made < new_tokens:
        report.append(f"stopped at the model's limit of {limit:,} tokens")
    print(*report, sep="\n", file=sys.stderr)


class _Streamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def _encode(tokenizer: Any, prompt: str, limit: int) -> Tensor:
    """A huge file is slow to tokenise, so its start is tried first: that alone may be too long."""
    for part in dict.fromkeys((prompt[: CHARACTERS_PER_TOKEN * limit], prompt)):
        ids = tokenizer.encode(part, verbose=False)
        if len(ids) >= limit:
            count = f"{len(ids):,}" if part == prompt else f"over {len(ids):,}"
            raise ValueError(
                f"the prompt must be under the model's limit of {limit:,} tokens, got {count}; shorten it"
            )
    return torch.tensor([ids])


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens:,} tokens in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s"
