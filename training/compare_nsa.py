"""Train the model of pretrain_nsa.py with NSA or with --dense attention, and score it. See docs/nsa.md.

    python training/compare_nsa.py --tokenizer examples/tiny-dsa --data TEXTS --output_dir DIR --bf16

Both read the same samples: the text, with facts planted in it. A fact is a run of random tokens that comes
twice. It is found if the model, given the first half of the repeat, predicts all of the second half.
The result is one line of JSON, and no file.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
from finetune import read_samples
from pretrain_nsa import TRAINING_DEFAULTS, Recipe
from torch import Tensor
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from sparse_attn.hf import load_tokenizer

FACT = 12  # tokens
TOKENS_PER_FACT = 64
HELD_OUT = 8  # samples
DISTANCES = {"in the window": (0, 500), "up to 4K back": (500, 4096), "further": (4096, 1 << 24)}


@dataclass
class Comparison(Recipe):
    dense: bool = False


class Planted(torch.utils.data.Dataset[dict[str, Tensor]]):
    """``count`` samples from anywhere in ``tokens``, each with facts of its own."""

    def __init__(self, tokens: Tensor, length: int, vocab_size: int, count: int, seed: int) -> None:
        self.tokens, self.length, self.vocab_size, self.count, self.seed = (
            tokens,
            length,
            vocab_size,
            count,
            seed,
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        ids = self.draw(number)[0]
        return {"input_ids": ids, "labels": ids}

    def draw(self, number: int) -> tuple[Tensor, Tensor]:
        """Return a sample, and [facts, 2]: where each is stated and repeated, near as often as far apart."""
        generator = torch.Generator().manual_seed(self.seed * self.count + number)
        start = int(torch.randint(len(self.tokens) - self.length + 1, (), generator=generator))
        ids, places = self.tokens[start : start + self.length].clone(), self.length // FACT
        wanted = self.length // TOKENS_PER_FACT
        distances = (places ** torch.rand(wanted, generator=generator)).long().clamp(max=places - 1)
        first = (torch.rand(wanted, generator=generator) * (places - distances)).long()
        pairs = torch.stack([first, first + distances], 1)
        pairs = FACT * pairs[(pairs.flatten().bincount()[pairs] == 1).all(1)]  # none may overlap
        facts = torch.randint(self.vocab_size, (len(pairs), 1, FACT), generator=generator)
        ids[pairs[..., None] + torch.arange(FACT)] = facts
        return ids, pairs


@torch.no_grad()
def score(model: Any, texts: Tensor, planted: Planted) -> dict[str, Any]:
    """Return the loss on plain ``texts``, and at each distance the facts found, of how many."""
    losses = [model(text[None], labels=text[None]).loss for text in texts.to(model.device)]
    found, distances = [], []
    for ids, pairs in map(planted.draw, range(len(planted))):
        guesses = model(ids[None].to(model.device)).logits[0].argmax(-1).cpu()
        asked = pairs[:, 1:] + torch.arange(FACT // 2, FACT)
        found.append((guesses[asked - 1] == ids[asked]).all(1))
        distances.append(pairs.diff()[:, 0])
    right, distance = torch.cat(found), torch.cat(distances)
    among = {name: right[(low <= distance) & (distance < high)] for name, (low, high) in DISTANCES.items()}
    facts = {name: [int(some.sum()), len(some)] for name, some in among.items()}
    return {"held-out loss": torch.stack(losses).mean().item(), "facts": facts}


def compare(recipe: Comparison, arguments: TrainingArguments) -> dict[str, Any]:
    tokenizer = load_tokenizer(recipe.tokenizer)
    texts = torch.stack(
        [sample["input_ids"] for sample in read_samples(tokenizer, recipe.data, recipe.length)]
    )
    if len(texts) <= HELD_OUT or arguments.max_steps < 1:
        raise ValueError(
            f"the text must fill more than {HELD_OUT} samples, and --max_steps be positive, "
            f"got {len(texts)} and {arguments.max_steps}; add text or lower --length"
        )
    texts = texts[torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))]
    batch = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    sizes, count = (recipe.length, len(tokenizer)), arguments.max_steps * batch
    set_seed(arguments.seed)
    trainer = Trainer(
        recipe.model(len(tokenizer), recipe.dense),
        arguments,
        train_dataset=Planted(texts[HELD_OUT:].flatten(), *sizes, count, seed=1),
    )
    trainer.train()
    curve = {entry["step"]: round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry}
    scores = score(
        trainer.model, texts[:HELD_OUT], Planted(texts[:HELD_OUT].flatten(), *sizes, HELD_OUT, seed=0)
    )
    return {"dense": recipe.dense, "tokens": count * recipe.length, "losses": curve} | scores


def main(argv: list[str] | None = None) -> None:
    parser = HfArgumentParser([Comparison, TrainingArguments], description=__doc__)  # type: ignore[list-item]
    parser.set_defaults(
        **TRAINING_DEFAULTS | {"max_steps": 2000, "logging_steps": 100, "save_strategy": "no"}
    )
    try:
        print(json.dumps(compare(*parser.parse_args_into_dataclasses(argv))))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
