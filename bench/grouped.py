"""Qwen4's and MiniMax's selection and attention, against the Triton kernels of vLLM's own layers.

Each side starts from projected queries and a filled cache in its own layout, and cuts a prompt as suits it.
One query for each sequence is a decode step. Inputs are random, so neighbours share few tokens.
"""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.accuracy import gap, sample_rows
from bench.case import K
from bench.contest import Contest
from bench.peers import NotInstalled
from bench.sources import normal
from bench.timing import Run
from sparse_attn import Batch, Buffers
from sparse_attn.batch import PAGE_SIZE, Group, join
from sparse_attn.families.grouped import grouped_attention, query_chunks
from sparse_attn.families.pooling import in_rows
from sparse_attn.families.selectors import BestBlocks, PooledTokens
from sparse_attn.layout import FP8
from sparse_attn.selectors import IndexerSelector, Selector, Strata
from sparse_attn.selectors.indexer import Index

BUDGET = 2048
INDEX_HEADS, INDEX_WIDTH = 4, 128
QWEN4_RATIO = 4
MINIMAX_BLOCK = 128
VLLM_CHUNK = 16 * K  # the most tokens in one of its steps, by default on an H100
LIMITS = {"gap": 2e-4}


def qwen4(backend: str, *, batch: int, queries: int, keys: int) -> Contest:
    """The released model's sizes. Both sides apply the output gate too."""
    job = _Job(batch, queries, keys, heads=24, groups=2, width=256, ratio=QWEN4_RATIO)
    gate, weights = normal(*job.q.shape), torch.ones(job.index_q.shape[:2])
    count = BUDGET // QWEN4_RATIO
    selector = PooledTokens(IndexerSelector(count, INDEX_WIDTH, backend), QWEN4_RATIO)
    index = Index(job.index_keys, job.index_q, job.index_q, weights, weights, job.index_keys.__getitem__)
    index_keys = job.index_keys.view(-1, PAGE_SIZE // QWEN4_RATIO, INDEX_WIDTH)
    buffers = {"index_keys": index_keys, "index_scale": torch.ones(index_keys.shape[:2])}
    attend = job.ours(selector, (in_rows(job.batch, QWEN4_RATIO), index), buffers, backend, gate)

    def vllm(dtype: torch.dtype) -> Run:
        indexer, attention = (_vllm(f"qwen4_exp.nvidia.ops.{name}") for name in ("qsa_indexer", "qsa"))
        page = 1024  # its pages hold as many bytes as a linear layer's state
        index_q, cache = (
            job.index_q.to(dtype),
            job.index_keys.to(dtype).view(-1, page // QWEN4_RATIO, 1, INDEX_WIDTH),
        )
        heads, table = job.rows.view(-1, page, *job.rows.shape[2:]).chunk(2, 3), job.table(page)
        visible, owners = (
            job.batch.ends // QWEN4_RATIO,
            torch.arange(batch, device=job.q.device).int().repeat_interleave(queries),
        )
        out, chosen = torch.empty_like(job.q), job.batch.ends.new_empty(len(job.q), count)
        steps = list(job.vllm_steps())

        def run() -> tuple[Tensor]:
            for own, bounds, _, longest in steps:
                search, sizes = (index_q[own], cache, table), (visible[own], BUDGET, QWEN4_RATIO)
                if queries == 1:
                    indexer.qsa_select_paged_decode(*search, *sizes, 1, chosen)
                else:
                    indexer.qsa_select_paged_prefill(
                        *search, bounds, *sizes, len(out[own]), chosen[own], longest
                    )
                attention.qsa_sparse_paged_attention(
                    job.q[own],
                    *heads,
                    chosen[own],
                    table,
                    owners[own],
                    queries > 1,
                    out[own],
                    output_gate=gate[own],
                    positions=job.batch.positions[own],
                    compress_ratio=QWEN4_RATIO,
                )
            return (out,)

        return run

    def seen(index_q: Tensor, index_keys: Tensor, length: int) -> Tensor:
        scores = (index_q @ index_keys[: length // QWEN4_RATIO].T).relu().sum(0)
        best = scores.topk(min(count, len(scores))).indices
        group = torch.arange(length, device=scores.device) // QWEN4_RATIO
        return (torch.isin(group, best) | (group == len(scores)))[None]

    judge = partial(job.judge, seen, gate.sigmoid())
    return Contest(lambda: (attend(),), _either_dtype(vllm), judge, LIMITS, LIMITS)


def minimax(backend: str, *, batch: int, queries: int, keys: int) -> Contest:
    """MiniMax-M3's default sizes."""
    job = _Job(batch, queries, keys, heads=64, groups=INDEX_HEADS, width=128, ratio=1)
    count = BUDGET // MINIMAX_BLOCK
    selector = BestBlocks(BUDGET, MINIMAX_BLOCK, 1, INDEX_WIDTH, backend)
    attend = job.ours(
        selector, job.index_q, {"index_keys": job.index_keys.view(-1, PAGE_SIZE, 1, INDEX_WIDTH)}, backend
    )

    def vllm(dtype: torch.dtype) -> Run:
        indexer, attention = (
            _vllm(f"minimax_m3.common.ops.{name}") for name in ("index_topk", "sparse_attn")
        )
        index_q, cache = job.index_q.to(dtype), job.index_keys.to(dtype).view(-1, MINIMAX_BLOCK, INDEX_WIDTH)
        rows = job.rows.view(-1, MINIMAX_BLOCK, *job.rows.shape[2:]).transpose(1, 2).contiguous()
        out, table, steps = torch.empty_like(job.q), job.table(MINIMAX_BLOCK), list(job.vllm_steps())
        sizes, kept = (INDEX_HEADS, job.scale), (count, 0, 1)

        def decode() -> tuple[Tensor]:
            ends = job.batch.ends
            chosen = indexer.minimax_m3_index_decode(
                index_q, cache, table, ends, keys, *kept, INDEX_HEADS, 1, 1
            )
            attention.minimax_m3_sparse_attn_decode(job.q, rows, chosen, table, ends, *sizes, out, 1)
            return (out,)

        def prefill() -> tuple[Tensor]:
            for own, bounds, (before, after), longest in steps:
                step = table, bounds, after, before, len(out[own])
                scores = indexer.minimax_m3_index_score(index_q[own], cache, *step, longest, INDEX_HEADS)
                chosen = indexer.minimax_m3_index_topk(scores, bounds, before, len(out[own]), *kept)
                attention.minimax_m3_sparse_attn(job.q[own], rows, chosen, *step, *sizes, out[own])
            return (out,)

        return decode if queries == 1 else prefill

    def seen(index_q: Tensor, index_keys: Tensor, length: int) -> Tensor:
        block, own = (
            torch.arange(length, device=index_q.device) // MINIMAX_BLOCK,
            (length - 1) // MINIMAX_BLOCK,
        )
        scores = (index_q @ index_keys[: own * MINIMAX_BLOCK].T).view(INDEX_HEADS, own, MINIMAX_BLOCK).amax(2)
        best = scores.topk(min(count - 1, own)).indices
        return (best[..., None] == block).any(1) | (block == own)

    judge = partial(job.judge, seen, torch.ones(()).expand_as(job.q))
    return Contest(lambda: (attend(),), _either_dtype(vllm), judge, LIMITS, LIMITS)


class _Job:
    """The last ``queries`` of ``batch`` sequences, on pages of their own. A prompt comes alone."""

    def __init__(
        self, batch: int, queries: int, keys: int, *, heads: int, groups: int, width: int, ratio: int
    ) -> None:
        self.sequences, self.queries, self.keys, self.scale = batch, queries, keys, width**-0.5
        self.q = normal(batch * queries, heads, width)
        self.rows = normal(batch * keys // PAGE_SIZE, PAGE_SIZE, groups, 2 * width)
        self.index_q = normal(batch * queries, INDEX_HEADS, INDEX_WIDTH).to(FP8)
        self.index_keys = normal(batch * keys // ratio, INDEX_WIDTH).to(FP8)
        positions = torch.arange(keys - queries, keys).repeat(batch)
        group, ends = Group(slice(0, len(positions)), self.table(PAGE_SIZE), keys), positions.int() + 1
        self.batch = Batch(positions, torch.full_like(positions, -1), torch.zeros_like(ends), ends, (group,))

    def table(self, page_size: int) -> Tensor:
        pages = self.sequences * self.keys // page_size
        return torch.arange(pages, device=self.q.device).int().view(self.sequences, -1)

    def ours(
        self,
        selector: Selector,
        state: Any,
        index_buffers: dict[str, Tensor],
        backend: str,
        gate: Tensor | None = None,
    ) -> Callable[[], Tensor]:
        """The loop of ``GroupedLayer.attend_heads``."""
        buffers, batch = Buffers(index_buffers), self.batch

        def attend(group: Group) -> Tensor:
            q, own = self.q[group.tokens], None if gate is None else gate[group.tokens]
            selection = selector.select(q, state, batch, group, buffers)
            assert not isinstance(selection, Strata)
            return grouped_attention(
                q, self.rows, selection, batch, group, scale=self.scale, gate=own, backend=backend
            )

        return lambda: join(map(attend, query_chunks(batch, selector)), self.q)

    def vllm_steps(self) -> Iterator[tuple[slice, Tensor, tuple[Tensor, Tensor], int]]:
        """Yield each step's queries, their bounds, the lengths before and after it, and the longest."""
        for first in range(0, len(self.q), VLLM_CHUNK):
            size = min(VLLM_CHUNK, len(self.q) - first)
            before = self.keys - self.queries + first
            lengths = self.batch.ends.new_tensor([before]), self.batch.ends.new_tensor([before + size])
            yield slice(first, first + size), self.batch.ends.new_tensor([0, size]), lengths, before + size

    def judge(self, seen: Callable[..., Tensor], factors: Tensor, out: Tensor) -> dict[str, float]:
        """Take the median over queries and groups: rounding may swap two entries of nearly equal score."""
        groups, gaps = self.rows.shape[2], []
        for token in sample_rows(out).tolist():
            sequence, length = token // self.queries, int(self.batch.ends[token])
            index_keys = self.index_keys.chunk(self.sequences)[sequence].float()
            visible = seen(self.index_q[token].float(), index_keys, length)
            keys, values = (
                self.rows.chunk(self.sequences)[sequence].flatten(0, 1)[:length].float().chunk(2, 2)
            )
            logits = torch.einsum("ghd,sgd->ghs", self.q[token].float().unflatten(0, (groups, -1)), keys)
            weights = (logits * self.scale).where(visible[:, None], -torch.inf).softmax(2)
            expected = torch.einsum("ghs,sgd->ghd", weights, values).flatten(0, 1) * factors[token]
            gaps += [
                gap(*pair) for pair in zip(out[token].chunk(groups), expected.chunk(groups), strict=True)
            ]
        return {"gap": torch.tensor(gaps).median().item()}


def _either_dtype(vllm: Callable[[torch.dtype], Run]) -> dict[str, Callable[[], Run]]:
    return {"vLLM": partial(vllm, torch.bfloat16), "vLLM, FP8 index keys": partial(vllm, FP8)}


def _vllm(module: str) -> Any:
    if importlib.util.find_spec("vllm") is None:
        raise NotInstalled
    return importlib.import_module(f"vllm.models.{module}")
