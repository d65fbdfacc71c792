"""What the sparse families with grouped-query attention need beside the public ops.

These ops are internal: the layers check the arguments. Their Triton kernels serve every GPU backend.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparse_attn import ops
from sparse_attn.ops.dispatch import kernel_op
from sparse_attn.ops.modes import needs_gradient
from sparse_attn.reference import grouped as reference


def token_attention(
    q: Tensor, rows: Tensor, slots: Tensor, scale: float, gate: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Attend each query to the tokens that it lists.

    The reference and the backward pass are those of ``sparse_mla``, which reads a row as a latent. The
    query is padded with zeros to meet only the key, and the output's second half is the mix of the values.

    Args:
        q: [T, H, D].
        rows: [pages, page_size, G, 2 * D], each KV head's key and then its value.
        slots: int32 [T, k], for all heads. -1 is skipped.
        scale: The factor on the logits.
        gate: [T, H, D], whose sigmoid multiplies the output.
        backend: See ``resolve_backend``.

    Returns:
        [T, H, D].
    """
    if (
        not needs_gradient(q, rows, q if gate is None else gate)
        and ops.resolve_backend(q.device, backend) != "reference"
    ):
        return _grouped_attention(q, rows.flatten(0, 1), slots, scale, gate)[0]
    width = q.shape[2]
    queries, slots = as_latent_queries(q, slots, rows.shape[2])
    out, _ = ops.sparse_mla(queries, rows.flatten(1, 2), slots, scale, value_dim=2 * width, backend=backend)
    return gated(out[..., width:].reshape(q.shape), gate)


def gated(out: Tensor, gate: Tensor | None) -> Tensor:
    return out if gate is None else out * gate.sigmoid()


def as_latent_queries(q: Tensor, slots: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Make a query [H / G, 2 * D] of each token's heads for one KV head, and list that head's rows for it.

    ``slots`` are [T, k], or [T, G, k].
    """
    heads = torch.arange(groups, dtype=slots.dtype, device=slots.device)[:, None]
    own = torch.add(heads, slots if slots.ndim == 3 else slots[:, None], alpha=groups)  # -1 stays negative
    return pad(q, (0, q.shape[2])).view(len(q) * groups, -1, 2 * q.shape[2]), own.flatten(0, 1)


def latest_and_best_blocks(
    scores: Tensor, count: int, latest: int, block_size: int, starts: Tensor, ends: Tensor, backend: str
) -> Tensor:
    """See ``reference.grouped.latest_and_best_blocks``."""
    on_reference = ops.resolve_backend(scores.device, backend) == "reference"
    run = reference.latest_and_best_blocks if on_reference else _latest_and_best_blocks
    return run(scores, count, latest, block_size, starts, ends)


@kernel_op("triton_kernels.grouped_attention")
def _grouped_attention(
    q: Tensor, rows: Tensor, slots: Tensor, scale: float, gate: Tensor | None
) -> tuple[Tensor, Tensor]:
    return (q if gate is None else gate).new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@kernel_op("triton_kernels.grouped_blocks")
def _latest_and_best_blocks(
    scores: Tensor, count: int, latest: int, block_size: int, starts: Tensor, ends: Tensor
) -> Tensor:
    return ends.new_empty(*scores.shape[:2], count)
