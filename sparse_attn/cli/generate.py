"""``sparse-attn generate``: the answer goes to standard output, all else to standard error."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from sparse_attn import ops, sparsify
from sparse_attn.cli.streaming import Printer, encode_within, rate, read_prompt
from sparse_attn.cli.terminal import size
from sparse_attn.evals.cost import measure
from sparse_attn.hf import CACHE_KEYWORD, cache_bytes
from sparse_attn.hf.loading import load_stock_model
from sparse_attn.hf.source import ModelSource, loading


def generate(source: ModelSource, prompt: str, *, new_tokens: int, sparsity: Mapping[str, Any]) -> None:
    """Stream the greedy continuation of ``prompt``. ``sparsity`` holds the keywords of ``sparsify``."""
    limit = source.context_limit
    tokenizer = source.tokenizer
    ids = torch.tensor([encode_within(partial(tokenizer.encode, verbose=False), prompt, limit, "prompt")])
    with loading("weights", source.name):
        model = load_stock_model(source.name)
    sparsify(model, **sparsity)
    ids, backend = ids.to(model.device), ops.resolve_backend(model.device)
    length = ids.shape[1]
    most = min(new_tokens, limit - length)

    with measure(model.device) as reading:
        cache = read_prompt(model, ids, length + most)
    with measure(model.device) as writing:
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most,
            do_sample=False,
            num_beams=1,
            streamer=Printer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **{CACHE_KEYWORD: cache},
        )

    made = output.shape[1] - length
    report = [
        f"prefill: {rate(length, reading.seconds)}",
        f"decode: {rate(made, writing.seconds)}",
        f"cache: {size(cache_bytes(cache))}",
        f"backend: {backend} on {model.device}",
    ]
    if length + made == limit and made < new_tokens:
        report.append(f"stopped at the model's limit of {limit:,} tokens")
    print(*report, sep="\n", file=sys.stderr)
