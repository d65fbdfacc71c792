"""Train the model of pretrain_nsa.py with NSA or with --dense attention, and score it. See docs/nsa.md.

    python training/compare_nsa.py --tokenizer examples/tiny-dsa --data TEXTS --output_dir DIR --bf16

Both read the same samples: the text, with facts planted in it. A fact is a run of random tokens that comes
twice. It is found if the model predicts the last tokens of the repeat. The result is one line of JSON.

Three aids let so small a model learn to copy within minutes: its output layer starts as its embedding, it
embeds the previous token too, and its first steps are on short rows full of repeats.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from finetune import read_samples
from pretrain_nsa import TRAINING_DEFAULTS, Recipe
from torch import Tensor, nn
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from sparse_attn.hf import load_tokenizer

FACT = 24  # tokens
ASKED = 3  # its last
TOKENS_PER_FACT = 96
SHORT_ROWS = {0.15: 64, 0.25: 512, 0.35: 4096}  # up to each share of the steps, their length
HELD_OUT = 8  # samples
DISTANCES = {"in the window": (0, 500), "up to 4K back": (500, 4096), "further": (4096, 1 << 24)}


@dataclass
class Comparison(Recipe):
    layers: int = 2
    dense: bool = False


class WithPrevious(nn.Module):
    """Adds an embedding of the previous token to a model's own."""

    def __init__(self, own: nn.Embedding) -> None:
        super().__init__()
        self.own, self.project = own, nn.Linear(own.embedding_dim, own.embedding_dim, bias=False)
        nn.init.orthogonal_(self.project.weight)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.own(ids)
        return x + self.project(nn.functional.pad(x, (0, 0, 1, -1)))


class ShortFirst(Trainer):
    """Begins on short rows, of which every other is a run of random tokens over and over."""

    train_dataset: "Planted"

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        ids, step = inputs["input_ids"], self.state.global_step
        for until, length in SHORT_ROWS.items():
            if step < until * self.state.max_steps:
                ids = ids.view(-1, math.gcd(length, ids.shape[1])).clone()
                ids[::2] = repeated_runs(ids[::2].shape, self.train_dataset.vocab_size, seed=step)
                break
        return model(ids, labels=ids).loss


def repeated_runs(shape: torch.Size, vocab_size: int, seed: int) -> Tensor:
    rows, length = shape
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(vocab_size, (rows, length), generator=generator)
    periods = torch.randint(1, length // 2 + 2, (rows, 1), generator=generator)
    return tokens.gather(1, torch.arange(length) % periods)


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
        asked = pairs[:, 1:] + torch.arange(FACT - ASKED, FACT)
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
    model = recipe.model(len(tokenizer), recipe.dense)
    model.lm_head.weight.data = model.embed_tokens.weight.data * model.lm_head.weight.data.std()
    model.embed_tokens = WithPrevious(model.embed_tokens)  # type: ignore[assignment]
    trainer = ShortFirst(
        model, arguments, train_dataset=Planted(texts[HELD_OUT:].flatten(), *sizes, count, seed=1)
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
