"""Give a ``deepseek_v32`` model and its dense twin the same fine-tune, and compare them before and after.

    python training/close_the_gap.py --model examples/tiny-dsa --data TEXTS --held-out TEXT --budget 64

The twin is the stock ``DeepseekV3ForCausalLM``. Perplexity is over whole samples of the held-out text.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from finetune import SparseTrainer, read_samples
from torch import Tensor
from transformers import TrainingArguments

from sparse_attn import sparsify
from sparse_attn.hf import load_tokenizer
from sparse_attn.hf.loading import load_stock_model


@torch.no_grad()
def sample_losses(model: Any, samples: list[dict[str, Tensor]]) -> Tensor:
    rows = (sample["input_ids"][None].to(model.device) for sample in samples)
    with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
        return torch.stack([model.eval()(ids, labels=ids, use_cache=False).loss for ids in rows]).cpu()


def train(model: Any, samples: Any, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as unused:
        arguments = TrainingArguments(
            unused,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            learning_rate=args.learning_rate,
            warmup_steps=args.steps // 10,
            bf16=torch.cuda.is_available(),
            dataloader_pin_memory=False,
            logging_steps=max(1, args.steps // 5),
            save_strategy="no",
            disable_tqdm=True,
        )
        SparseTrainer(model, arguments, train_dataset=samples).train()


def compare(args: argparse.Namespace) -> None:
    held_out = Path(args.held_out).resolve()
    if any(held_out.is_relative_to(Path(path).resolve()) for path in args.data):
        raise ValueError(
            f"--held-out must not be among --data, got {args.held_out} in both; list the other files"
        )
    tokenizer = load_tokenizer(args.model)
    samples = read_samples(tokenizer, args.data, args.length)
    tests = read_samples(tokenizer, [args.held_out], args.length)[: args.windows]
    losses = {}
    for name in ("dense", "sparse"):
        began = time.monotonic()
        model = load_stock_model(args.model, dtype=torch.float32, dense=name == "dense")
        if name == "sparse":
            sparsify(model, budget=args.budget)
        before = sample_losses(model, tests)
        train(model, samples, args)
        losses[name] = torch.stack([before, sample_losses(model, tests)])
        print(f"{name}: {time.monotonic() - began:.1f} s", flush=True)

    gaps = losses["sparse"] - losses["dense"]
    print(f"\n{len(tests)} held-out samples of {args.length} tokens\n")
    print(f"| Perplexity | Dense | Budget {args.budget} | Gap, nats a token |\n|---|---|---|---|")
    for row, when in enumerate(("Before", "After")):
        dense, sparse = (losses[name][row].mean().exp() for name in ("dense", "sparse"))
        print(f"| {when} | {dense:.2f} | {sparse:.2f} | {gaps[row].mean():.4f} |")
    closed = (gaps[0] - gaps[1]) / gaps[0].mean()
    print(
        f"\nGap closed: {closed.mean():.0%}, with a standard error of {closed.std() / len(closed) ** 0.5:.0%}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", nargs="+", required=True, help="files or folders to train on")
    parser.add_argument("--held-out", required=True, help="a text to measure on")
    parser.add_argument("--budget", type=int, default=64)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--windows", type=int, default=32, help="the most held-out samples to read")
    try:
        compare(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
