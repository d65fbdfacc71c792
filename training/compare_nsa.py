"""Train the model of pretrain_nsa.py with NSA or with --dense attention, and score it. See docs/nsa.md.

    python training/compare_nsa.py --tokenizer examples/tiny-dsa --data TEXTS --output_dir DIR --bf16

Both read the same samples: the text, with facts planted in it. A fact is a run of random tokens that comes
twice. It is found if the model predicts the last tokens of the repeat. The result is one line of JSON.

Several aids, the same for both, let so small a model learn to retrieve within a minute. It embeds each
token's context too, its weights start aligned, it trains with Muon, and it begins on rows full of repeats.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from finetune import read_samples
from pretrain_nsa import TRAINING_DEFAULTS, Recipe
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from sparse_attn.hf import load_tokenizer

FACT = 24  # tokens
ASKED = 3  # its last
TOKENS_PER_FACT = 96
STAGES = {0.1: 64, 0.15: 512, 0.3: 4096, 0.6: 1 << 24}  # up to each share of the steps, the longest row
CONTEXT = 16  # the latest tokens, whose sum is embedded
MUON_RATE = 2.5  # its learning rate over AdamW's
HELD_OUT = 8  # samples
DISTANCES = {"in the window": (0, 500), "up to 4K back": (500, 4096), "further": (4096, 1 << 24)}
COMPARISON_DEFAULTS = {
    "max_steps": 600,
    "per_device_train_batch_size": 2,
    "learning_rate": 4e-3,
    "warmup_steps": 30,
    "logging_steps": 50,
    "save_strategy": "no",
}


@dataclass
class Comparison(Recipe):
    layers: int = 2
    hidden_size: int = 384
    rope_theta: float = 1e20  # so that four in five channels hardly turn within a sample
    dense: bool = False


class WithContext(nn.Embedding):
    """Embeds a token, the previous one and the sum of the latest, side by side."""

    def forward(self, ids: Tensor) -> Tensor:
        x = super().forward(ids)
        latest = pad(x, (0, 0, CONTEXT - 1, 0)).unfold(1, CONTEXT, 1).sum(3)
        return torch.cat([x, pad(x, (0, 0, 1, -1)), latest / 2], 2)


@torch.no_grad()
def prepare_to_retrieve(model: Any) -> None:
    """Embed contexts, and start each head attending to similar ones and copying their tokens.

    NSA's choice of blocks has no gradient, so from random weights its selected branch seldom sees a distant
    fact, and has nothing to learn from.
    """
    vocab_size, hidden = model.lm_head.weight.shape
    width = hidden // 3
    model.embed_tokens = WithContext(vocab_size, width)
    model.lm_head.weight.copy_(pad(model.embed_tokens.weight, (0, 2 * width)) * model.lm_head.weight.std())
    for attention in (layer.attention for layer in model.layers):
        config = attention.config
        rotation = nn.init.orthogonal_(torch.empty(len(attention.k_proj.weight), width))
        keys, values = 0.35 * rotation.repeat(1, 3), 0.7 * pad(rotation, (0, 2 * width))
        for name, weight in attention.named_parameters():
            gain = config.compress_size**0.5 if name.startswith("compress_") else 1  # which a mean takes away
            if name.endswith(("k_proj.weight", "v_proj.weight")):
                weight.copy_(gain * (keys if "k_proj" in name else values))
            elif name.endswith("_pool.down_proj.weight"):
                weight.zero_()
        heads = config.num_attention_heads // config.num_key_value_heads
        keys, values = (repeat(w, "(g d) c -> (g h d) c", h=heads, d=config.head_dim) for w in (keys, values))
        attention.q_proj.weight.mul_(0.5).add_(keys)
        attention.o_proj.weight.mul_(0.5).add_(values.T, alpha=0.5)


class WithMuon(torch.optim.AdamW):
    """Leaves the hidden matrices to Muon, whose learning rate follows its own."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for name, weight in model.named_parameters():
            hidden = weight.ndim == 2 and not any(
                part in name for part in ("embed_tokens", "lm_head", "g_proj")
            )
            (matrices if hidden else others).append(weight)
        super().__init__(others, **options)
        self.muon = torch.optim.Muon(matrices, weight_decay=options["weight_decay"])

    def step(self, closure: Any = None) -> Any:
        self.muon.param_groups[0]["lr"] = MUON_RATE * self.param_groups[0]["lr"]
        self.muon.step()
        return super().step(closure)


class RepeatsFirst(Trainer):
    """Begins on rows that grow by ``STAGES``, of which every other is all repeats."""

    train_dataset: "Planted"

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        ids, step = inputs["input_ids"], self.state.global_step
        for until, longest in STAGES.items():
            if step < until * self.state.max_steps:
                length = ids.shape[1] if longest > ids.shape[1] else math.gcd(longest, ids.shape[1])
                ids = ids.view(-1, length).clone()
                ids[::2] = repeats(ids[::2].shape, self.train_dataset.vocab_size, seed=step)
                break
        return model(ids, labels=ids).loss


def repeats(shape: torch.Size, vocab_size: int, seed: int) -> Tensor:
    """Return rows of facts in a random order. A row too short for that is one run over and over."""
    rows, length = shape
    generator = torch.Generator().manual_seed(seed)
    tokens, column = torch.randint(vocab_size, (rows, length), generator=generator), torch.arange(length)
    if length < 4 * FACT:
        return tokens.gather(1, column % torch.randint(1, length // 2 + 2, (rows, 1), generator=generator))
    facts = torch.rand(rows, math.ceil(length / FACT), generator=generator).argsort(1) // 2
    return tokens.gather(1, facts[:, column // FACT] * FACT + column % FACT)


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
    if recipe.hidden_size % 3:
        raise ValueError(f"--hidden_size must be a multiple of 3, got {recipe.hidden_size}")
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
    prepare_to_retrieve(model)
    optimizer = WithMuon(
        model.to(arguments.device),  # type: ignore[arg-type]
        lr=arguments.learning_rate,
        betas=(arguments.adam_beta1, arguments.adam_beta2),
        weight_decay=arguments.weight_decay,
    )
    samples = Planted(texts[HELD_OUT:].flatten(), *sizes, count, seed=arguments.seed + 1)
    trainer = RepeatsFirst(model, arguments, train_dataset=samples, optimizers=(optimizer, None))
    trainer.train()
    curve = {entry["step"]: round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry}
    scores = score(
        trainer.model, texts[:HELD_OUT], Planted(texts[:HELD_OUT].flatten(), *sizes, HELD_OUT, seed=0)
    )
    return {"dense": recipe.dense, "tokens": count * recipe.length, "losses": curve} | scores


def make_parser() -> HfArgumentParser:
    parser = HfArgumentParser([Comparison, TrainingArguments], description=__doc__)  # type: ignore[list-item]
    parser.set_defaults(**TRAINING_DEFAULTS | COMPARISON_DEFAULTS)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    try:
        print(json.dumps(compare(*parser.parse_args_into_dataclasses(argv))))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
