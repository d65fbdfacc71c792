"""The example model with our attention and an FP8 cache, against the same weights attending densely."""

from typing import Any

from bench.case import OURS, Options, Results
from sparse_attn import sparsify
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.evals.haystack import make_haystacks
from sparse_attn.evals.quality import Quality, measure_quality
from sparse_attn.evals.text import read_text
from sparse_attn.hf import load_model, load_tokenizer


def against_dense(options: Options, *, tokens: int, windows: int, facts: int, budget: int) -> Results:
    path = options.require_text()
    tokenizer, text = load_tokenizer(EXAMPLE_MODEL), read_text(path)
    haystacks = make_haystacks(tokenizer, text, length=tokens, samples=windows, facts=facts)
    sparse = load_model(EXAMPLE_MODEL, device=options.device)
    models = {
        OURS: sparsify(sparse, budget=budget, kv_cache="fp8", backend=options.backend),
        "dense": load_model(EXAMPLE_MODEL, device=options.device, dense=True),
    }
    return {side: _figures(measure_quality(model, haystacks), path.name) for side, model in models.items()}


def _figures(quality: Quality, text: str) -> dict[str, Any]:
    return {
        "text": text,
        "perplexity": round(quality.perplexity, 4),
        "facts": len(quality.answers),
        "found_forced": quality.found_forced,
        "found_generated": quality.found_generated,
        "prefill_ms": round(1e3 * quality.prefill.seconds, 2),
        "cache_bytes": quality.cache_bytes,
    }
