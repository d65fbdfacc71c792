"""The dense warm-up: training new indexers to predict what a frozen MLA model attends to."""

from collections.abc import Iterator
from typing import Any

import torch
from einops import einsum
from torch import Tensor

from sparse_attn import ops
from sparse_attn.distill import indexer_init
from sparse_attn.distill.distiller import Corpus, Distiller, TeacherBatch
from sparse_attn.hf.capture import IndexerInputs, capture_for_indexers
from sparse_attn.hf.indexers import Indexers
from sparse_attn.ops.rope import Rotation
from sparse_attn.reference.training import divergence

RATE = 0.256  # divided by the hidden size, since Adam moves every term of a sum alike


class IndexerDistiller(Distiller[IndexerInputs]):
    """Trains ``indexers`` in float32 beside a stock ``model``. ``finish`` hands them back."""

    def __init__(
        self, model: Any, indexers: Indexers, corpus: Corpus, learning_rate: float | None = None
    ) -> None:
        config = indexers.config
        latent = config.q_lora_rank or config.hidden_size
        width = config.kv_lora_rank + config.qk_rope_head_dim
        super().__init__(
            model,
            corpus,
            budget=indexers.budget,
            heads=max(config.num_attention_heads, config.index_n_heads),
            key_numbers=len(indexers) * (config.hidden_size + width),
            query_numbers=len(indexers) * (latent + config.num_attention_heads * width),
        )
        self.student = self.indexers = indexers.to(model.device, torch.float32)
        self.config = config
        self.budget = min(indexers.budget, corpus.length)
        self.learning_rate = learning_rate or RATE / config.hidden_size
        self.rotation = Rotation.at(torch.arange(corpus.length, device=model.device), config)

    def initialize(self) -> None:
        batch = self._batch(0)
        for indexer, inputs in zip(self.indexers, batch.inputs.values(), strict=True):
            indexer_init.fit(indexer, inputs, batch.positions, self.rotation)
        next(self.losses(0)).backward()  # compiles the kernels before a time budget starts
        self.student.zero_grad()

    def finish(self) -> Indexers:
        self._batches.clear()
        return self.indexers

    def _capture(self, ids: Tensor, rows: Tensor, seed: str) -> dict[int, IndexerInputs]:
        return capture_for_indexers(self.model, ids, rows)

    def _losses(self, batch: TeacherBatch[IndexerInputs], chosen: Tensor) -> Iterator[Tensor]:
        ends = (batch.positions[chosen] + 1).int()
        dtype = torch.bfloat16 if ends.is_cuda else torch.float32
        for index_q, keys, weights, q, kv in self._operands(batch, chosen):
            index = index_q.to(dtype), keys.to(dtype), weights
            yield ops.indexer_loss(*index, q, kv, self.config.softmax_scale, ends=ends) / len(chosen)

    def _metrics(self, batch: TeacherBatch[IndexerInputs], chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        later = torch.arange(self.corpus.length, device=chosen.device) > batch.positions[chosen, None]
        for index_q, keys, weights, q, kv in self._operands(batch, chosen):
            logits = (q.float() * self.config.softmax_scale) @ kv.float().T
            target = logits.masked_fill_(later[:, None], -torch.inf).softmax(2).mean(1)
            scores = einsum(weights, (index_q @ keys.T).relu_(), "t h, t h s -> t s")
            selected = scores.masked_fill(later, -torch.inf).topk(self.budget).indices
            yield divergence(target, scores, ~later) / len(chosen), target.gather(1, selected).sum(1)

    def _operands(self, batch: TeacherBatch[IndexerInputs], chosen: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield for each layer the tensors that ``ops.indexer_loss`` takes."""
        positions = batch.positions[chosen]
        rotation = self.rotation.part(lambda table: table[positions])
        factor = (self.config.index_n_heads * self.config.index_head_dim) ** -0.5
        for indexer, inputs in zip(self.indexers, batch.inputs.values(), strict=True):
            tokens = inputs.tokens.float()
            index_q, weights = indexer.queries(tokens[positions], inputs.q_latent[chosen].float(), rotation)
            keys = indexer.keys(tokens, self.rotation)[:, 0]
            yield index_q, keys, weights * factor, inputs.q[chosen], inputs.kv
