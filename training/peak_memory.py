"""Print the peak GPU memory of distilling a gate for a Llama of Llama-2-7B's shape, with random weights.

Its 32 heads share no keys, so it is the worst case of its size.
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.distill.distiller import Corpus
from sparse_attn.distill.gate import GateDistiller
from sparse_attn.distill.loop import Duration, train
from sparse_attn.distill.samples import hold_out
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.evals.text import standard_library_text
from sparse_attn.gates import MLPGate
from sparse_attn.hf import describe, load_tokenizer

LENGTHS = (16384, 32768)


def main() -> None:
    with torch.device("cuda"):
        config = LlamaConfig(max_position_embeddings=max(LENGTHS))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    print(f"{torch.cuda.get_device_name()}, weights: {torch.cuda.memory_allocated() / 2**30:.1f} GiB")
    tokenizer = load_tokenizer(EXAMPLE_MODEL)
    for length in LENGTHS:
        corpus = Corpus(tokenizer, *hold_out(tokenizer, standard_library_text(), length), length, seed=0)
        distiller = GateDistiller(model, MLPGate(describe(model)), corpus)
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder:
            train(distiller, Checkpoint(Path(folder)), Duration(steps=2))
        print(f"{length} tokens: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB at the peak")


if __name__ == "__main__":
    main()
