"""From a layer's call to its runs: one, or in a pool's step one for each batch of equally long rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparse_attn.cache import PagedCache
from sparse_attn.cache.step import PoolStep, Rows
from sparse_attn.config import LayerConfig
from sparse_attn.modules.plan import Plan, check_states, plan_call
from sparse_attn.modules.rope import Rotation

Run = Callable[[Tensor, Plan], Tensor]  # from a batch's input to its output


def call_layer(
    config: LayerConfig,
    backend: str,
    x: Tensor,
    cache: PagedCache,
    mask: Tensor | None,
    position_ids: Tensor | None,
    run: Run,
) -> Tensor:
    if cache.sequences is None:
        plan = plan_call(config, backend, x, cache, mask, position_ids)
        y = run(x, plan)
        cache.commit(plan.history)
        return y
    if mask is not None or position_ids is not None:
        raise ValueError(
            "a pool's step has no padding and counts positions itself; leave out mask and position_ids"
        )
    return _run_step(config, x, cache, cache.sequences._open_step(), run)


def _run_step(config: LayerConfig, x: Tensor, cache: PagedCache, step: PoolStep, run: Run) -> Tensor:
    check_states("x", x, config.hidden_size)
    if x.shape[:2] != (1, step.tokens):
        raise ValueError(f"x must hold the step's tokens as [1, {step.tokens}, hidden], got {list(x.shape)}")
    batches, order, copies = step.layout(x.device)
    rope = x.device, config.rope_dim, str(config.rope_parameters)
    if rope not in step.shared:
        step.shared[rope] = [Plan(rows, rows.seq, Rotation.at(rows.ends - 1, config)) for rows in batches]
    step.served.discard(cache)
    if copies is not None:
        cache.copy_pages(*copies)
    parts = [run(_inputs(x, plan.history), plan).flatten(0, 1) for plan in step.shared[rope]]
    step.served.add(cache)
    return (parts[0] if len(parts) == 1 else torch.cat(parts))[order][None]


def _inputs(x: Tensor, rows: Rows) -> Tensor:
    return x[0, rows.tokens].unflatten(0, (rows.batch, rows.seq))
