"""Fine-tune a model through sparse attention, with transformers' Trainer. See docs/training.md.

    python training/finetune.py --model M --data TEXTS --output_dir DIR --bf16
    torchrun --nproc-per-node 8 training/finetune.py --model M --data TEXTS --output_dir DIR --bf16 --fsdp

It takes every flag of ``TrainingArguments`` too. The same command resumes a run that was stopped.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from resuming import Resuming
from transformers import HfArgumentParser, Trainer, TrainingArguments

from sparse_attn import indexer_loss, sparsify
from sparse_attn.evals.corpus import read_files
from sparse_attn.evals.text import encode, opening
from sparse_attn.hf import load_model, load_tokenizer

PIECE = 1 << 20  # characters that are tokenised at once


@dataclass
class Recipe:
    model: str
    data: list[str]  # text files, JSON Lines, or folders of them
    length: int = 4096
    budget: int | None = None
    gate: str | None = None
    indexer: str | None = None


class SparseTrainer(Trainer):
    """Also logs the indexers' loss on the last batch. A plain ``Trainer`` trains just the same."""

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (loss := indexer_loss(self.accelerator.unwrap_model(self.model))) is not None:
            logs["indexer_loss"] = self.accelerator.reduce(loss, "mean").item()
        super().log(logs, *args, **kwargs)


def read_windows(tokenizer: Any, paths: list[str], length: int) -> Any:
    """Return the text as a data set of consecutive windows."""
    text, start = read_files([Path(path) for path in paths]), torch.tensor(opening(tokenizer)).long()
    ids = torch.cat(
        [torch.tensor(encode(tokenizer, text[at : at + PIECE])) for at in range(0, len(text), PIECE)]
    )
    if not 2 <= length <= len(ids):
        raise ValueError(f"--length must be from 2 to the text's {len(ids):,} tokens, got {length}")
    size = length - len(start)
    windows = [torch.cat([start, row]) for row in ids.long().unfold(0, size, size)]
    return [{"input_ids": window, "labels": window} for window in windows]


def finetune(recipe: Recipe, arguments: TrainingArguments) -> None:
    run = Resuming(arguments, asdict(recipe))
    if run.finished:
        print(f"{arguments.output_dir} holds this run's result already")
        return
    tokenizer = load_tokenizer(recipe.model)
    windows = read_windows(tokenizer, recipe.data, recipe.length)
    model = load_model(recipe.model, device="cpu", dtype=torch.float32)  # --bf16 computes in 16 bits
    sparsify(model, budget=recipe.budget, gate=recipe.gate, indexer=recipe.indexer)
    trainer = SparseTrainer(
        model, arguments, train_dataset=windows, processing_class=tokenizer, callbacks=[run]
    )
    trainer.train(resume_from_checkpoint=run.checkpoint)
    model.config.use_cache = True  # which Trainer turns off
    trainer.save_model()
    trainer.save_state()
    run.finish()


def main(argv: list[str] | None = None) -> None:
    parser = HfArgumentParser([Recipe, TrainingArguments], description=__doc__)  # type: ignore[list-item]
    parser.set_defaults(per_device_train_batch_size=1, num_train_epochs=1, logging_steps=10, save_steps=100)
    try:
        finetune(*parser.parse_args_into_dataclasses(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
