"""``sparse-attn demo``: one model reads one text with dense, sparse and gated attention."""

from collections.abc import Callable
from typing import Any

import torch
from rich.table import Table

from sparse_attn import SparseMLAConfig, ops, sparsify
from sparse_attn.cli.terminal import console, one_line, size
from sparse_attn.evals.haystack import Haystack, make_haystacks
from sparse_attn.evals.layer import layer_cost
from sparse_attn.evals.quality import Quality, measure_quality
from sparse_attn.evals.settings import gate_settings
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN, standard_library_text
from sparse_attn.hf.loading import load_stock_model
from sparse_attn.hf.source import ModelSource, loading

FACTS = 8
LAYER_TOKENS = 131072


def demo(source: ModelSource, gate: str | None) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu = device.type == "cuda"
    backend = ops.resolve_backend(device)
    length = source.sample_length(None)
    tokenizer = source.tokenizer
    dtype = torch.bfloat16 if gpu else torch.float32  # most CPUs are slow at bfloat16
    with loading("weights", source.name):
        stock = load_stock_model(source.name, device=device, dtype=dtype, dense=True)
        model = load_stock_model(source.name, device=device, dtype=dtype)
    gated = gate_settings(model, {gate: gate})[-1] if gate else None
    sparsify(model, kv_cache="fp8")
    text = standard_library_text(length * CHARACTERS_PER_TOKEN)
    haystacks = make_haystacks(tokenizer, text, length=length, samples=1, facts=FACTS)
    say = console().print

    say(f"Hiding {FACTS} facts in {length:,} tokens of Python's standard library.")
    say(f"Dense: stock transformers, with a {str(dtype).removeprefix('torch.')} cache.")
    runs = {"Dense": _evaluate_warm(stock, haystacks)}
    where = torch.cuda.get_device_name(device) if gpu else "the CPU"
    say(f"Sparse: top {model.config.index_topk} tokens, FP8 cache, {backend} backend on {where}.")
    runs["Sparse"] = _evaluate_warm(model, haystacks)
    if gated is not None:
        say("Gated: the same, but the indexer reads only the tokens that a gate selects.")
        sparsify(model, gate=gated.gate, candidates=gated.candidates, kv_cache="fp8")
        runs["Gated"] = _evaluate_warm(model, haystacks)
    say(_answers(runs, tokenizer, length), _summary(runs))

    if gpu:
        cost = layer_cost(SparseMLAConfig(), LAYER_TOKENS, device)
        say(
            f"One layer of DeepSeek-V3.2's size prefills {LAYER_TOKENS:,} tokens in {cost.seconds:.2f} s, "
            f"with {size(cost.peak_bytes or 0)} beyond its weights, input, output and cache."
        )
    else:
        say("A CPU runs the slow PyTorch reference. The fast kernels need a GPU.")


def _evaluate_warm(model: Any, haystacks: list[Haystack]) -> Quality:
    if model.device.type == "cuda":
        measure_quality(model, haystacks)  # compiles the kernels
    return measure_quality(model, haystacks)


def _answers(runs: dict[str, Quality], tokenizer: Any, length: int) -> Table:
    table = Table("The secret code of the", "Depth", "Planted", *(f"{name} says" for name in runs))
    for answers in zip(*(quality.answers for quality in runs.values()), strict=True):
        fact = answers[0].fact
        said = [
            one_line(tokenizer.decode(answer.generated))
            + ("" if answer.generated == fact.answer else " (wrong)")
            for answer in answers
        ]
        table.add_row(fact.key, f"{fact.position / length:.0%}", fact.value, *said)
    return table


def _summary(runs: dict[str, Quality]) -> Table:
    rows: dict[str, Callable[[Quality], str]] = {
        "Facts found": lambda quality: f"{quality.found_generated} of {len(quality.answers)}",
        "Perplexity": lambda quality: f"{quality.perplexity:.2f}",
        "Time to read the text": lambda quality: f"{quality.prefill.seconds:.3f} s",
        "Cache memory": lambda quality: size(quality.cache_bytes),
    }
    if runs["Dense"].prefill.peak_bytes is not None:
        rows["Peak GPU memory beyond weights"] = lambda quality: size(quality.prefill.peak_bytes or 0)
    table = Table("", *runs)
    for title, show in rows.items():
        table.add_row(title, *map(show, runs.values()))
    return table
