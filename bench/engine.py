"""A layer's step on vLLM's pages and metadata, beside the same step on our own pool.

A step has ``batch`` decodes and ``chunk`` tokens of a prompt. Every context has ``keys`` tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from bench.accuracy import check_error, gap, sample_rows
from bench.blocks import GROUPS, HEADS, WIDTH
from bench.contest import Contest
from bench.kernels import ATTENTION_GAP
from bench.sources import normal
from bench.timing import Run
from sparse_attn import Batch, Buffers, SequencePool, SparseMLAConfig, ops
from sparse_attn.batch import PAGE_SIZE, pages_for, slots_of
from sparse_attn.cache import BufferSpec
from sparse_attn.gates import GateSpec, KeysGate, MLPGate
from sparse_attn.modules import GQAAttention, Indexer
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import GatedIndexerSelector, GateSelector, Inputs
from sparse_attn.vllm.pages import bytes_per_head
from sparse_attn.vllm.planner import EnginePlanner
from sparse_attn.vllm.steps import AttentionStep, IndexerStep

POOL = "Our own pool"
PIECE = 1 << 15  # tokens of a context that are drawn at once


@dataclass
class Metadata:
    """The fields of vLLM's ``CommonAttentionMetadata`` that the planner reads."""

    query_start_loc_cpu: Tensor
    seq_lens: Tensor
    seq_lens_cpu_upper_bound: Tensor
    block_table_tensor: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    max_query_len: int

    @classmethod
    def of(cls, new: Sequence[int], lengths: Sequence[int], table: Tensor, padding: int = 0) -> "Metadata":
        """Describe requests that bring ``new`` of their ``lengths`` tokens, and then ``padding`` tokens."""
        columns = [
            torch.arange(length - n, length).to(table.device) for n, length in zip(new, lengths, strict=True)
        ]
        slots = torch.cat(
            [slots_of(own[None], row[None])[0] for own, row in zip(columns, table, strict=True) if len(own)]
        )
        seq_lens = torch.tensor(lengths, dtype=torch.int32, device="cpu")
        return cls(
            query_start_loc_cpu=torch.tensor([0, *new], device="cpu").cumsum(0).int(),
            seq_lens=seq_lens.to(table.device, copy=True),
            seq_lens_cpu_upper_bound=seq_lens,
            block_table_tensor=table,
            slot_mapping=pad(slots, (0, padding), value=-1),
            num_actual_tokens=len(slots) + padding,
            max_query_len=max(new),
        )


def allocate(count: int, heads: int, specs: Mapping[str, BufferSpec], device: torch.device) -> Tensor:
    """Return a layer's pages as vLLM shapes them. Every float in them is NaN."""
    shape = count, heads, PAGE_SIZE, bytes_per_head(specs, heads)
    return torch.full(shape, 0xFF, dtype=torch.uint8, device=device)


def attention(backend: str, *, batch: int, keys: int, budget: int, chunk: int = 0, fp8: int = 0) -> Contest:
    """A layer of Llama-3.1-8B's size with the gate that needs no training."""
    spec = GateSpec(target="gqa", layers=(0,), heads=HEADS, groups=GROUPS, head_dim=WIDTH, scale=WIDTH**-0.5)
    gate: Any = KeysGate(spec).layer(0)
    layer = GQAAttention(GROUPS, WIDTH, GateSelector(gate, budget, backend), backend)
    step, new = AttentionStep(layer, "fp8" if fp8 else "auto"), [1] * batch + [chunk] * bool(chunk)
    q, k, v = normal(sum(new), HEADS + 2 * GROUPS, WIDTH).split([HEADS, GROUPS, GROUPS], dim=1)

    def store(piece: Batch, caches: list[Buffers]) -> None:
        heads = normal(len(piece), GROUPS, WIDTH), normal(len(piece), GROUPS, WIDTH)
        for buffers in caches:
            layer.store(*heads, piece, buffers)

    in_pool, in_pages = _fill(step, layer, new, keys, GROUPS, store)

    def pooled() -> tuple[Tensor]:
        return (layer.attend(q, k, v, *in_pool),)

    def ours() -> tuple[Tensor]:
        out = torch.empty_like(q)
        step.run(q, k, v, *in_pages, out)
        return (out,)

    (expected,), limits = pooled(), {"gap": ATTENTION_GAP}
    dense = {"cuDNN, dense": partial(_dense, batch, chunk, keys)} if not fp8 else {}
    return Contest(
        ours,
        {POOL: lambda: pooled},
        lambda out: {"gap": gap(out, expected)},
        limits,
        limits,
        references=dense,
    )


def indexer(backend: str, *, batch: int, keys: int, candidates: int, chunk: int = 0, **sizes: Any) -> Contest:
    """An indexer of DeepSeek-V3.2's size with its projections, behind a random gate of the default size."""
    config = SparseMLAConfig(**sizes)
    layer = Indexer(config, backend=backend).bfloat16().requires_grad_(False)
    gate: Any = MLPGate(GateSpec.of(config)).layer(0)
    step = IndexerStep(layer, GateSelector(gate, candidates, backend))
    selector, new = GatedIndexerSelector(layer.selector, step.gate), [1] * batch + [chunk] * bool(chunk)
    x, q_latent = normal(sum(new), config.hidden_size), normal(sum(new), layer.q_lora_rank)

    def update(x: Tensor, batch: Batch, buffers: Buffers, queries: bool) -> tuple[Any, Any]:
        inputs = LayerInputs(x, q_latent, Rotation.at(batch.positions, config), batch, buffers)
        index = layer.prepare(inputs, queries, for_gate=True)
        return index, step.gate.update(Inputs(index.keys, index.read_keys), batch, buffers)

    def store(piece: Batch, caches: list[Buffers]) -> None:
        states = normal(len(piece), config.hidden_size)
        for buffers in caches:
            update(states, piece, buffers, queries=False)

    holder = Indexer(config, backend=backend)
    holder.selector = selector
    (own, buffers), in_pages = _fill(step, holder, new, keys, 1, store)
    table = torch.cat(Rotation.at(torch.arange(keys), config).tables(), dim=1)

    def pooled() -> tuple[Tensor, ...]:
        state = update(x, own, buffers, queries=True)
        return tuple(selector.choose(x, state, own, group, buffers).slots for group in own.groups)

    out = own.ends.new_empty(len(x), layer.budget)

    def ours() -> tuple[Tensor, ...]:
        step.run(x, q_latent, table[own.positions], *in_pages, out=out)
        return (out,)

    def ungated() -> Run:
        return lambda: (layer.run(x, q_latent, own, buffers),)

    expected = pooled()

    def judge(*picks: Tensor) -> dict[str, float]:
        """Our own attention takes slots, and vLLM's columns, in one tensor and all below ``keys``."""
        slots = list(picks)
        if len(picks) == 1 and picks[0].max() < keys:
            slots = [slots_of(picks[0][group.tokens], group.page_table) for group in own.groups]
        return {"wrong_picks": (torch.cat(slots) != torch.cat(expected)).double().mean().item()}

    limits, references = {"wrong_picks": 0.0}, {"Without the gate": ungated}
    return Contest(ours, {POOL: lambda: pooled}, judge, limits, limits, references=references)


def _fill(
    step: Any,
    layer: Any,
    new: list[int],
    keys: int,
    heads: int,
    store: Callable[[Batch, list[Buffers]], None],
) -> tuple[tuple[Batch, Buffers], tuple[Batch, Tensor]]:
    """Store the same contexts in a pool and in vLLM's pages. Return each one's next batch, and its cache."""
    device, dtype = torch.get_default_device(), torch.bfloat16
    pool, buffers = SequencePool(len(new) * pages_for(keys) * PAGE_SIZE), Buffers(kv_cache=step.kv_cache)
    pages = allocate(pool.pages, heads, step.cache_spec(dtype, device), device)
    device = pages.device
    buffers.reserve(layer, pool, dtype, device)
    sequences = {pool.add(): count for count in new}
    for sequence, count in sequences.items():
        while size := min(PIECE, keys - count - pool.length(sequence)):
            with pool.step({sequence: size}):
                store(pool.plan((1, size), device).batch, [buffers, step.buffers(pages, dtype)])
    with pool.step(sequences):
        own = pool.plan((1, sum(new)), device).batch
    metadata = Metadata.of(new, [keys] * len(new), torch.cat([group.page_table for group in own.groups]))
    return (own, buffers), (EnginePlanner(sum(new), device).plan(metadata), pages)


def _dense(batch: int, chunk: int, keys: int) -> Run:
    """The decodes; the chunk over the earlier keys and, causally, over its own; the merge of those two."""
    with torch.device("cuda"):
        q, q_chunk = normal(batch, HEADS, 1, WIDTH), normal(1, HEADS, chunk, WIDTH)
        k, v = (normal(batch + 1, GROUPS, keys, WIDTH) for _ in range(2))
    cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention

    def attend() -> tuple[Tensor, ...]:
        decoded = cudnn(q, k[:batch], v[:batch], None, False)[0]
        if not chunk:
            return (decoded,)
        spans = [(slice(0, keys - chunk), False), (slice(keys - chunk, keys), True)]
        parts = [cudnn(q_chunk, k[batch:, :, s], v[batch:, :, s], None, True, 0.0, own) for s, own in spans]
        outs, lses = (torch.cat([part[n] for part in parts]) for n in range(2))
        return decoded, ops.merge_attention(outs, lses.view(outs.shape[:3]))[0][None]

    for out, own, sequence in zip(attend(), (q, q_chunk), (0, batch), strict=False):
        rows = sample_rows(own[0, 0])
        visible = torch.arange(keys, device=q.device) <= keys - own.shape[2] + rows[:, None]
        head = own[0, :1, rows].float(), k[sequence, :1].float(), v[sequence, :1].float()
        expected = scaled_dot_product_attention(*head, visible)
        check_error("gap", gap(out[0, 0, rows], expected[0]), ATTENTION_GAP)
    return attend
