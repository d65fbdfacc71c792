"""Print the peak GPU memory of distilling a gate for a Llama of Llama-2-7B's shape, with random weights.

Its 32 heads share no keys, so it is the worst case of its size.
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from sparse_attn.distill.checkpoint import Checkpoint
from sparse_attn.distill.gate import GateCourse
from sparse_attn.distill.loop import Budget, train
from sparse_attn.distill.windows import hold_out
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
        text, held_out = hold_out(tokenizer, standard_library_text(), length)
        gate = MLPGate(describe(model))
        course = GateCourse(model, tokenizer, gate, text=text, held_out=held_out, length=length, seed=0)
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder:
            train(course, Checkpoint(Path(folder), {}), Budget(steps=2))
        print(f"{length} tokens: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB at the peak")


if __name__ == "__main__":
    main()
