"""A whole model over a ``SequencePool``: continuous batching, with one CUDA graph for all decode steps."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparse_attn.batch import Batch, pages_for
from sparse_attn.cache import SequencePool
from sparse_attn.cache.drafts import parents_of
from sparse_attn.cache.pool import Run
from sparse_attn.config import check_count
from sparse_attn.hf import forward
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.generation import can_replay
from sparse_attn.hf.linear import Call
from sparse_attn.hf.masks import finished_mask
from sparse_attn.hf.pool_cache import PoolCache
from sparse_attn.hf.replay import DecodeGraph
from sparse_attn.hf.step import STEP_KEYWORD, Step, is_selected
from sparse_attn.ragged import Row, plan_rows


class ModelRunner:
    """Runs steps of a sparsified language model on the sequences of a pool.

    Args:
        model: The model, already on its device. Make a new runner after changing it.
        pool: It must hold no tokens yet.
        max_sequences: Decode steps of up to this many tokens replay one CUDA graph, padded to that size.
            Other steps run eagerly. Sliding windows and linear layers begin with room for as many sequences.
        max_length: The most tokens in a sequence, by default as many as both the model and the pool take.
    """

    def __init__(
        self, model: Any, pool: SequencePool, *, max_sequences: int = 16, max_length: int | None = None
    ) -> None:
        decoder = find_decoder(model)
        if "sparsified" not in vars(decoder) or not is_selected(decoder.config):
            raise ValueError(
                f"model must be sparsified, got a stock {type(model).__name__}; call sparsify(model)"
            )
        if not hasattr(model, "generate") or not model._supports_default_dynamic_cache():
            raise ValueError(
                f"model must have a language head and no cache class of its own, got {type(model).__name__}"
            )
        if not isinstance(pool, SequencePool):
            raise ValueError(f"pool must be a SequencePool, got {type(pool).__name__}")
        self.model, self.pool, self._vocabulary = model, pool, decoder.config.vocab_size
        longest = min(pool.tokens, getattr(decoder.config, "max_position_embeddings", None) or pool.tokens)
        limit = decoder.sparsified.limit or pool.tokens
        self.max_length = longest if max_length is None else check_count("max_length", max_length, 1, limit)
        max_sequences = check_count("max_sequences", max_sequences)
        self.cache = PoolCache(decoder, pool, max_sequences, model.device)
        self._graph: DecodeGraph | None = None
        if can_replay(model):
            self._new_graph(Batch.for_graph(max_sequences, self.max_length, model.device))

    @torch.no_grad()
    def step(
        self, tokens: Mapping[int, Sequence[int] | Tensor], drafts: Mapping[int, Any] | None = None
    ) -> Tensor:
        """Give sequences new tokens. A step that raises, as with ``PoolFullError``, changes none.

        Args:
            tokens: For each sequence its new token ids: a prompt, a chunk of one, or the last token sampled.
            drafts: For the sequences whose tokens are drafts, the tree that ``SequencePool.step`` takes.

        Returns:
            Logits [n, vocabulary], in the order of ``tokens``: after each sequence's last token, or after
            each of its drafts.
        """
        ids, new, kept = self._read(tokens, drafts or {})
        ids = ids.to(self.model.device, non_blocking=True)
        logits, last_tokens = [], []
        with self.pool.step(new):
            step, reached = self.pool.open_step(), dict[int, Run]()
            for pieces in _passes(step.rows, forward.CHUNK_TOKENS):
                rows = sorted(pieces.values(), key=lambda row: len(row.tokens))  # the order of their batch
                checkpoints = [*self.pool.checkpoints(), *reached.values()]
                calls = self.cache.prepare(rows, step.copies, checkpoints)
                logits.append(self._run(ids, rows, calls))
                last_tokens += [row.tokens[-1] for row in rows]
                reached |= {n: Run(row.pages, row.past + len(row.tokens)) for n, row in pieces.items()}
            for buffers in self.cache.buffers.values():
                self.pool.commit(buffers)
            places = {token: place for place, token in enumerate(last_tokens)}
            order = torch.tensor([places[token] for token in kept])
            return torch.cat(logits)[order.to(logits[0].device, non_blocking=True)]

    def _run(self, ids: Tensor, rows: list[Row], calls: list[Call]) -> Tensor:
        """Pass ``rows`` through the model. Return the logits after the last token of each."""
        batch, inputs, *_ = plan_rows(rows, [], ids.device)
        continues = len(calls) < 2 and all(call.sources is not None for call in calls)
        if self._graph is None or not self._graph.batch.fits(batch) or not continues:
            last = torch.tensor([len(row.tokens) for row in rows]).cumsum(0) - 1
            last = last.to(ids.device, non_blocking=True)
            return _logits(self.model, self.cache, batch, ids[inputs], calls, last)
        if self._moves != self.cache.moves:
            self._new_graph(self._graph.batch)
        given = {"ids": ids[inputs]}
        if calls:
            given["states"] = torch.stack([calls[0].sources, calls[0].targets])
        padding = 0, len(self._graph.batch) - len(rows)
        logits = self._graph(batch, **{name: pad(tensor, padding) for name, tensor in given.items()})
        return logits[: len(rows)].clone()

    def _new_graph(self, batch: Batch) -> None:
        """A graph reads the cache where it lay, so one that has moved needs another."""
        self._graph = DecodeGraph(partial(_decode, self.model, self.cache), batch)
        self._moves = self.cache.moves

    def _read(
        self, tokens: Mapping[int, Sequence[int] | Tensor], drafts: Mapping[int, Any]
    ) -> tuple[Tensor, dict[int, Any], list[int]]:
        """Return the step's ids, the pool's step, and the tokens whose logits are wanted."""
        if not isinstance(tokens, Mapping) or not tokens or not drafts.keys() <= tokens.keys():
            raise ValueError(
                f"tokens must map one or more sequences, all with drafts included, to ids, got {tokens!r}"
            )
        parts = [torch.as_tensor(part, device="cpu") for part in tokens.values()]
        new: dict[int, Any] = {}
        kept: list[int] = []
        for sequence, part, end in zip(
            tokens, parts, accumulate(part.numel() for part in parts), strict=True
        ):
            if part.ndim != 1 or not len(part) or part.dtype not in (torch.int32, torch.int64):
                raise ValueError(
                    f"sequence {sequence} must get a list of one or more token ids, got {part!r}"
                )
            if self.pool.length(sequence) + len(part) > self.max_length:
                raise ValueError(
                    f"sequence {sequence} must have at most {self.max_length} tokens, got "
                    f"{self.pool.length(sequence)} cached and {len(part)} new; raise max_length"
                )
            new[sequence] = parents_of(drafts[sequence]) if sequence in drafts else len(part)
            if sequence in drafts and len(new[sequence]) != len(part):
                raise ValueError(f"sequence {sequence} must have a parent for each of its {len(part)} drafts")
            kept += range(end - len(part) if sequence in drafts else end - 1, end)
        ids = torch.cat(parts).long()
        if ids.min() < 0 or ids.max() >= self._vocabulary:
            raise ValueError(
                f"token ids must be from 0 to {self._vocabulary - 1}, got {ids.min()} to {ids.max()}"
            )
        return ids, new, kept


def _passes(rows: list[Row], most: int) -> list[dict[int, Row]]:
    """Cut a step into passes of about ``most`` tokens. Each has pieces of some rows, by their numbers."""
    passes: list[dict[int, Row]] = []
    room = 0
    for number, (pages, past, tokens) in enumerate(rows):
        # A last piece of one token would be taken for decoding.
        for first, stop in pairwise([0, *range(most, len(tokens) - 1, most), len(tokens)]):
            if stop - first > room:
                passes.append({})
                room = most
            room -= stop - first
            passes[-1][number] = Row(pages[: pages_for(past + stop)], past + first, tokens[first:stop])
    return passes


def _logits(
    model: Any, cache: PoolCache, batch: Batch, ids: Tensor, calls: list[Call], kept: Tensor | int = 0
) -> Tensor:
    with cache.linear.serving(calls):
        return model(
            input_ids=ids[None],
            position_ids=batch.positions[None],
            attention_mask=finished_mask(1, ids.device),
            use_cache=False,
            logits_to_keep=kept,
            **{STEP_KEYWORD: Step(cache.sparsified, batch, cache)},
        ).logits[0]


def _decode(model: Any, cache: PoolCache, batch: Batch, ids: Tensor, states: Tensor | None = None) -> Tensor:
    """The graph's step. ``states`` [2, T] are the sources and the targets of linear layers."""
    calls = [] if states is None else [Call(torch.arange(len(ids), device=ids.device)[:, None], *states)]
    return _logits(model, cache, batch, ids, calls)
