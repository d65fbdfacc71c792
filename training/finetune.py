"""Fine-tune a model through sparse attention, with transformers' Trainer. See docs/training.md.

    python training/finetune.py --model M --data TEXTS --output_dir DIR --bf16
    torchrun --nproc-per-node 8 training/finetune.py --model M --data TEXTS --output_dir DIR --bf16 --fsdp

It takes every flag of ``TrainingArguments`` too. The same command resumes a run that was stopped.
"""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from resuming import Resuming
from transformers import HfArgumentParser, Trainer, TrainingArguments, default_data_collator

from sparse_attn import indexer_loss, sparsify
from sparse_attn.evals.corpus import read_files
from sparse_attn.evals.text import encode, opening
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.hf import describe, load_tokenizer
from sparse_attn.hf.gate_sources import open_gate
from sparse_attn.hf.identity import model_settings, weights_digest
from sparse_attn.hf.indexers import gather_indexers
from sparse_attn.hf.loading import load_stock_model
from sparse_attn.hf.saved import find_record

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


def read_samples(tokenizer: Any, paths: list[str], length: int) -> Any:
    """Return the text as a data set of consecutive samples."""
    text, start = read_files([Path(path) for path in paths]), torch.tensor(opening(tokenizer)).long()
    ids = torch.cat(
        [torch.tensor(encode(tokenizer, text[at : at + PIECE])) for at in range(0, len(text), PIECE)]
    )
    if not 2 <= length <= len(ids):
        raise ValueError(f"--length must be from 2 to the text's {len(ids):,} tokens, got {length}")
    size = length - len(start)
    samples = [torch.cat([start, row]) for row in ids.long().unfold(0, size, size)]
    return [{"input_ids": sample, "labels": sample} for sample in samples]


def finetune(recipe: Recipe, arguments: TrainingArguments) -> None:
    run = Resuming(arguments)
    with run.start():
        run.compare(asdict(recipe))  # a run.json of version 1 knows its inputs by their paths
        run.require({"length": recipe.length, "budget": recipe.budget})
        tokenizer = load_tokenizer(recipe.model)
        samples = read_samples(tokenizer, recipe.data, recipe.length)
        run.require({"data, by its tokens' digest": tokens_digest(samples)})
        # The weights stay in float32, and --bf16 computes in 16 bits.
        model = load_stock_model(recipe.model, device="cpu", dtype=torch.float32)
        run.require(model_settings(model) | {"saved sparse attention": find_record(model)})
        sparsify(model, budget=recipe.budget, gate=recipe.gate, indexer=recipe.indexer)
        run.require(selector_digests(model, recipe))
        if run.finished:
            print(f"{arguments.output_dir} holds this run's result already")
            return
        trainer = SparseTrainer(
            model,
            arguments,
            data_collator=default_data_collator,  # which needs no padding token
            train_dataset=samples,
            processing_class=tokenizer,
            callbacks=[run],
        )
        trainer.train(resume_from_checkpoint=run.checkpoint)
        model.config.use_cache = True  # which Trainer turns off
        run.finish(trainer)


def tokens_digest(samples: list[dict[str, torch.Tensor]]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(sample["input_ids"].numpy().data)
    return digest.hexdigest()[:16]


def selector_digests(model: Any, recipe: Recipe) -> dict[str, Any]:
    """Return what the gate and the added indexers of the sparsified ``model`` are, wherever they lie."""
    gate_digest = None
    if recipe.gate is not None:
        gate = open_gate(recipe.gate, describe(model), DEFAULT_BUDGET)
        gate_digest = [weights_digest(gate), gate.kind, gate.block_size, gate.budget]
    from_file = recipe.indexer not in (None, "new")
    indexer_digest = weights_digest(gather_indexers(model)) if from_file else recipe.indexer
    return {"gate, by its digest": gate_digest, "indexer, by its digest": indexer_digest}


def main(argv: list[str] | None = None) -> None:
    parser = HfArgumentParser([Recipe, TrainingArguments], description=__doc__)  # type: ignore[list-item]
    parser.set_defaults(per_device_train_batch_size=1, num_train_epochs=1, logging_steps=10, save_steps=100)
    try:
        finetune(*parser.parse_args_into_dataclasses(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
