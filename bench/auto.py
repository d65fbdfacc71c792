"""``"auto"`` beside a fixed budget that keeps as many tokens, in a GQA layer between its projections."""

from functools import partial

import torch
from torch import Tensor

from bench import blocks
from bench.accuracy import check_error, gap, sample_rows
from bench.blocks import GROUPS, LIMITS, WIDTH
from bench.choices import Choices
from bench.contest import Contest
from bench.timing import Run
from sparse_attn import Buffers, SequencePool, reference
from sparse_attn.batch import Batch
from sparse_attn.gates import Sampling, Threshold
from sparse_attn.gates.selection import Selection
from sparse_attn.modules import GQAAttention
from sparse_attn.selectors import GateSelector

THRESHOLD, SAMPLING = Threshold(0.1), Sampling(0.008)  # about what the default tolerance gives


def auto_budget(
    backend: str, *, batch: int, queries: int, keys: int, budget: int, block_size: int, sampled: int = 0
) -> Contest:
    """A threshold, or sampling, behind an ``MLPGate``. Queries are scaled until it keeps ``budget``."""
    (q, k, v), gate = blocks.draw_heads(batch * queries, batch * keys), blocks.random_gate(block_size)
    q = blocks.local_queries(backend, q, k, v, gate, budget) if queries > 1 else q
    k, v = k.unflatten(0, (batch, -1)), v.unflatten(0, (batch, -1))
    rule = SAMPLING if sampled else THRESHOLD
    layer = GQAAttention(GROUPS, WIDTH, GateSelector(gate, rule, backend), backend)
    step, buffers = _after_context(layer, k, v, queries)
    new_keys, new_values = (heads[:, -queries:].flatten(0, 1) for heads in (k, v))

    def attend(selector: GateSelector, q: Tensor) -> tuple[Tensor]:
        layer.selector = selector
        return (layer.attend(q, new_keys, new_values, step, buffers),)

    def under(selection: Selection, log_factor: float) -> tuple[Run, Choices]:
        selector = GateSelector(gate, selection, backend)
        run = partial(attend, selector, q * 2**log_factor)
        return run, Choices(selector, run)

    log_factor = blocks.bisect(lambda at: under(rule, at)[1].tokens_kept > budget, 0, 8)
    (ours, chosen), (fixed, best) = under(rule, log_factor), under(budget, log_factor)
    rows = sample_rows(q)
    expected = partial(_attend_exactly, rows, q * 2**log_factor, k, v)

    def judge(out: Tensor) -> dict[str, float]:
        return {"gap": gap(out[rows], expected(chosen))}

    def checked_budget() -> Run:
        check_error("gap", gap(fixed()[0][rows], expected(best)), LIMITS["gap"])
        return fixed

    work = {"tokens_kept": round(chosen.tokens_kept)}
    return Contest(ours, {}, judge, LIMITS, {}, work, references={"A fixed budget": checked_budget})


def _after_context(layer: GQAAttention, keys: Tensor, values: Tensor, queries: int) -> tuple[Batch, Buffers]:
    """Cache all but the last ``queries`` of [sequences, n, G, D], and plan the step that brings those."""
    pool, buffers = SequencePool(keys.shape[:2].numel()), Buffers()
    buffers.reserve(layer, pool, keys.dtype, keys.device)
    sequences = [pool.add() for _ in keys]
    for sequence, k, v in zip(sequences, keys[:, :-queries], values[:, :-queries], strict=True):
        with pool.step({sequence: len(k)}):
            layer.store(k, v, pool.plan((1, len(k)), k.device).batch, buffers)
    with pool.step(dict.fromkeys(sequences, queries)):
        return pool.plan((1, len(keys) * queries), keys.device).batch, buffers


def _attend_exactly(rows: Tensor, q: Tensor, keys: Tensor, values: Tensor, choices: Choices) -> Tensor:
    """Return the reference's result for some ``rows`` of ``q``, over the blocks that they chose."""
    queries, results = len(q) // len(keys), []
    for row in rows.tolist():
        own, strata = row // queries, choices.of(row)
        ends = torch.tensor([keys.shape[1] - queries + row % queries + 1], dtype=torch.int32, device=q.device)
        attend = partial(reference.block_sparse_attention, q[row, None].float(), keys[own], values[own])
        outs, lses = zip(*(attend(lists, strata.size, ends=ends) for lists in strata.blocks), strict=True)
        weights = (torch.stack(lses) + strata.log_weights[..., None]).softmax(0)
        results.append((torch.stack(outs) * weights[..., None]).sum(0))
    return torch.cat(results)
