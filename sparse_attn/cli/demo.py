"""``sparse-attn demo``: one model reads one text with dense and with sparse attention."""

from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from sparse_attn import SparseMLAConfig, ops, sparsify
from sparse_attn.cli.checkpoint import context_limit, loading
from sparse_attn.cli.terminal import one_line, size
from sparse_attn.evals.haystack import Haystack, make_haystacks
from sparse_attn.evals.layer import layer_cost
from sparse_attn.evals.quality import Quality, evaluate
from sparse_attn.evals.text import CHARACTERS_PER_TOKEN, standard_library_text
from sparse_attn.hf import load_model, load_tokenizer

GPU_TOKENS, CPU_TOKENS = 32768, 4096
FACTS = 8
LAYER_TOKENS = 131072


def demo(name: str) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu, backend = device.type == "cuda", ops.resolve_backend(device)
    length = min(GPU_TOKENS if gpu else CPU_TOKENS, context_limit(name, ["deepseek_v32"]))
    dtype = torch.bfloat16 if gpu else torch.float32  # most CPUs are slow at bfloat16
    with loading("files", name):
        tokenizer = load_tokenizer(name)
        stock, model = (load_model(name, device=device, dtype=dtype, dense=dense) for dense in (True, False))
    sparsify(model, kv_cache="fp8")
    text = standard_library_text(length * CHARACTERS_PER_TOKEN)
    haystacks = make_haystacks(tokenizer, text, length=length, windows=1, facts=FACTS)
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    console.print(f"Hiding {FACTS} facts in {length:,} tokens of Python's standard library.")
    console.print(f"Dense: stock transformers, with a {str(dtype).removeprefix('torch.')} cache.")
    dense = _evaluate_warm(stock, haystacks)
    where = torch.cuda.get_device_name(device) if gpu else "the CPU"
    console.print(f"Sparse: top {model.config.index_topk} tokens, FP8 cache, {backend} backend on {where}.")
    sparse = _evaluate_warm(model, haystacks)
    console.print(_answers(dense, sparse, tokenizer, length), _summary(dense, sparse))

    if gpu:
        cost = layer_cost(SparseMLAConfig(), LAYER_TOKENS, device)
        console.print(
            f"One layer of DeepSeek-V3.2's size prefills {LAYER_TOKENS:,} tokens in {cost.seconds:.2f} s, "
            f"with {size(cost.peak_bytes or 0)} beyond its weights, input, output and cache."
        )
    else:
        console.print("A CPU runs the slow PyTorch reference. The fast kernels need a GPU.")


def _evaluate_warm(model: Any, haystacks: list[Haystack]) -> Quality:
    if model.device.type == "cuda":
        evaluate(model, haystacks)  # compiles the kernels
    return evaluate(model, haystacks)


def _answers(dense: Quality, sparse: Quality, tokenizer: Any, length: int) -> Table:
    table = Table("The secret code of the", "Depth", "Planted", "Dense says", "Sparse says")
    for answers in zip(dense.answers, sparse.answers, strict=True):
        fact = answers[0].fact
        said = [
            one_line(tokenizer.decode(answer.generated))
            + ("" if answer.generated == fact.answer else " (wrong)")
            for answer in answers
        ]
        table.add_row(fact.place, f"{fact.position / length:.0%}", fact.code, *said)
    return table


def _summary(dense: Quality, sparse: Quality) -> Table:
    rows: dict[str, Callable[[Quality], str]] = {
        "Facts found": lambda quality: f"{quality.found_generated} of {len(quality.answers)}",
        "Perplexity": lambda quality: f"{quality.perplexity:.2f}",
        "Time to read the text": lambda quality: f"{quality.prefill.seconds:.3f} s",
        "Cache memory": lambda quality: size(quality.cache_bytes),
    }
    if dense.prefill.peak_bytes is not None:
        rows["Peak GPU memory beyond weights"] = lambda quality: size(quality.prefill.peak_bytes or 0)
    table = Table("", "Dense", "Sparse")
    for title, show in rows.items():
        table.add_row(title, show(dense), show(sparse))
    return table
