"""Train a small model with Native Sparse Attention from scratch, with transformers' Trainer. See docs/nsa.md.

    python training/pretrain_nsa.py --tokenizer examples/tiny-dsa --data TEXTS --output_dir DIR --bf16

It takes every flag of ``TrainingArguments`` too. The same command resumes a run that was stopped.
"""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from finetune import read_samples, tokens_digest
from nsa_model import SmallConfig, SmallModel
from resuming import Resuming
from transformers import HfArgumentParser, Trainer, TrainingArguments, default_data_collator, set_seed

from sparse_attn import NSAConfig
from sparse_attn.config import check_count
from sparse_attn.hf import load_tokenizer

PATHS = ("tokenizer", "data")  # a run knows these by the tokens that they give
TRAINING_DEFAULTS = {
    "per_device_train_batch_size": 1,
    "learning_rate": 2e-3,
    "adam_beta2": 0.95,
    "warmup_steps": 100,
    "num_train_epochs": 1,
    "logging_steps": 10,
}


@dataclass
class Recipe:
    tokenizer: str  # a folder or a hub id
    data: list[str]  # text files, JSON Lines, or folders of them
    length: int = 16384
    layers: int = 4
    hidden_size: int = 256
    heads: int = 4
    kv_heads: int = 1
    head_dim: int = 128
    rope_theta: float = 1e7
    nsa: str = "{}"  # further fields of NSAConfig, in JSON

    def model(self, vocab_size: int, dense: bool = False) -> SmallModel:
        attention = {
            "hidden_size": self.hidden_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
        }
        attention |= {} if dense else self._nsa_fields()
        return SmallModel(SmallConfig(vocab_size, check_count("--layers", self.layers), attention, dense))

    def _nsa_fields(self) -> dict[str, Any]:
        given, names = json.loads(self.nsa), {field.name for field in fields(NSAConfig)}
        if not isinstance(given, dict) or given.keys() - names:
            raise ValueError(f"--nsa must be a JSON object with fields of NSAConfig, got {self.nsa}")
        return given


def pretrain(recipe: Recipe, arguments: TrainingArguments) -> None:
    run = Resuming(arguments)
    with run.start():
        run.require({name: one for name, one in asdict(recipe).items() if name not in PATHS})
        tokenizer = load_tokenizer(recipe.tokenizer)
        samples = read_samples(tokenizer, recipe.data, recipe.length)
        run.require({"data, by its tokens' digest": tokens_digest(samples)})
        if run.finished:
            print(f"{arguments.output_dir} holds this run's result already")
            return
        set_seed(arguments.seed)
        trainer = Trainer(
            recipe.model(len(tokenizer)),
            arguments,
            data_collator=default_data_collator,  # which needs no padding token
            train_dataset=samples,
            processing_class=tokenizer,
            callbacks=[run],
        )
        trainer.train(resume_from_checkpoint=run.checkpoint)
        run.finish(trainer)


def main(argv: list[str] | None = None) -> None:
    parser = HfArgumentParser([Recipe, TrainingArguments], description=__doc__)  # type: ignore[list-item]
    parser.set_defaults(**TRAINING_DEFAULTS)
    try:
        pretrain(*parser.parse_args_into_dataclasses(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
