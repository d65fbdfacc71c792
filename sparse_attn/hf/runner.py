"""A whole model over a ``SequencePool``: continuous batching, with one CUDA graph for all decode steps."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sparse_attn.batch import Batch
from sparse_attn.cache import SequencePool
from sparse_attn.cache.drafts import parents_of
from sparse_attn.config import check_count
from sparse_attn.hf.cache import ModelCache
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.generation import can_replay
from sparse_attn.hf.masks import finished_mask
from sparse_attn.hf.replay import DecodeGraph
from sparse_attn.hf.step import STEP_KEYWORD, Step, is_selected


class ModelRunner:
    """Runs steps of a sparsified language model on the sequences of a pool.

    Args:
        model: The model, already on its device. Make a new runner after changing it.
        pool: It must hold no tokens yet.
        max_sequences: Decode steps of up to this many tokens replay one CUDA graph, padded to that size.
            Other steps run eagerly.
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
        if not isinstance(pool, SequencePool):
            raise ValueError(f"pool must be a SequencePool, got {type(pool).__name__}")
        if any(DynamicCache(config=decoder.config).is_linear):
            raise ValueError(
                f"a pool cannot hold the state of linear attention, which {decoder.config.model_type} has; "
                "use generate() on a padded batch"
            )
        self.model, self.pool, self._sparsified = model, pool, decoder.sparsified
        self._vocabulary = decoder.config.vocab_size
        longest = min(pool.tokens, getattr(decoder.config, "max_position_embeddings", None) or pool.tokens)
        limit = self._sparsified.limit or pool.tokens
        self.max_length = longest if max_length is None else check_count("max_length", max_length, 1, limit)
        self.cache = ModelCache(self._sparsified, pool)
        for buffers in self.cache.buffers.values():
            pool.attach(buffers)
        batch = Batch.for_graph(check_count("max_sequences", max_sequences), self.max_length, model.device)
        self._graph = DecodeGraph(self._logits, batch) if can_replay(model) else None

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
        device = self.model.device
        with self.pool.step(new):
            plan = self.pool.plan((1, len(ids)), device)
            if plan.copies is not None:
                for buffers in self.cache.buffers.values():
                    buffers.copy_pages(*plan.copies)
            ids = ids.to(device, non_blocking=True)[plan.inputs]
            if self._graph is not None and self._graph.batch.fits(plan.batch):
                padded = torch.nn.functional.pad(ids, (0, len(self._graph.batch) - len(ids)))
                logits = self._graph(plan.batch, ids=padded)[plan.outputs].clone()
            else:
                places = torch.arange(len(ids), device=device)[plan.outputs]
                logits = self._logits(plan.batch, ids, places[kept.to(device, non_blocking=True)])
            for buffers in self.cache.buffers.values():
                self.pool.commit(buffers)
        return logits

    def _logits(self, batch: Batch, ids: Tensor, kept: Tensor | int = 0) -> Tensor:
        step = {STEP_KEYWORD: Step(self._sparsified, batch, self.cache)}
        inputs = {"input_ids": ids[None], "position_ids": batch.positions[None], "logits_to_keep": kept}
        return self.model(
            **inputs, attention_mask=finished_mask(1, ids.device), use_cache=False, **step
        ).logits[0]

    def _read(
        self, tokens: Mapping[int, Sequence[int] | Tensor], drafts: Mapping[int, Any]
    ) -> tuple[Tensor, dict[int, Any], Tensor]:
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
        return ids, new, torch.tensor(kept)
