"""The contests of the backward passes. Each side's forward pass runs once, untimed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bench import blocks as gqa
from bench import inputs, peers
from bench.accuracy import gap, sample_rows
from bench.contest import Contest
from bench.inputs import SCALE, TOPK
from bench.kernels import ATTENTION_GAP, attention_gap
from bench.sources import RANDOM, Random, normal
from bench.timing import Run, capture_stream
from sparse_attn import ops, reference
from sparse_attn.layout import KEY_DIM, LATENT_DIM

LIMITS = {"gap": ATTENTION_GAP}
CHECKED_KEYS = 2
CHECKED_TILES = 2  # the last of the context: no earlier query sees their keys


def sparse_mla(
    backend: str, *, keys: int, heads: int, queries: int = 4096, source: Random = RANDOM
) -> Contest:
    """FlashMLA has no backward pass, so the yardstick is its forward pass: two GEMMs against our five."""
    q, kv, d_out = normal(queries, heads, KEY_DIM), normal(keys, KEY_DIM), normal(queries, heads, LATENT_DIM)
    indices = source.picks(inputs.causal_ends(queries, keys), TOPK)

    def expected(rows: Tensor) -> tuple[Tensor, ...]:
        def attend(q: Tensor, kv: Tensor) -> Tensor:
            return reference.sparse_mla(q, kv, indices[rows], SCALE)[0]

        return _backward(attend, (q[rows].float(), kv.float()), d_out[rows].float())()

    def judge(first: Tensor, d_kv: Tensor | None = None) -> dict[str, float]:
        if d_kv is None:
            return {"gap": attention_gap(first, q, kv, indices)}
        sample = sample_rows(q)
        gaps = [gap(first[sample], expected(sample)[0])]
        for key in indices[-1, :CHECKED_KEYS, None]:
            listing = (indices == key).any(1).nonzero()[:, 0]
            total = torch.stack([expected(rows)[1][key] for rows in listing.split(64)]).sum(0)
            gaps.append(gap(d_kv[key], total))
        return {"gap": torch.tensor(gaps).max().item()}

    def flashmla() -> Run:
        attend = peers.flashmla_prefill(q, kv)
        return lambda: (attend(indices),)

    return Contest(
        ours=_backward(
            lambda q, kv: ops.sparse_mla(q, kv, indices, SCALE, backend=backend)[0], (q, kv), d_out
        ),
        peers={"FlashMLA, forward": flashmla},
        judge=judge,
        limits=LIMITS,
        peer_limits=LIMITS,
        work={"flops": 2 * indices.numel() * heads * (3 * KEY_DIM + 2 * LATENT_DIM)},
        peer_work={"flops": 2 * indices.numel() * heads * (KEY_DIM + LATENT_DIM)},
    )


def block_sparse(backend: str, *, keys: int, blocks: int) -> Contest:
    """The backward pass of ``blocks.block_prefill``."""
    heads, (lists, make_mask) = gqa.draw_heads(keys, keys), gqa.draw_lists(keys, blocks)
    d_out, last = normal(*heads[0].shape), slice(-CHECKED_TILES * gqa.TILE, None)

    def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        column = torch.arange(keys)
        listed = (lists[last, :, :, None] == torch.arange(keys // gqa.TILE)).any(2)
        seen = listed[..., column // gqa.TILE] & (column <= column[last, None, None])
        grouped, seen = (part.unflatten(1, (gqa.GROUPS, -1)) for part in (q, seen))
        logits = torch.einsum("tghd,sgd->tghs", grouped, k) * gqa.WIDTH**-0.5
        return torch.einsum("tghs,sgd->tghd", logits.where(seen, -torch.inf).softmax(-1), v).flatten(1, 2)

    exact = heads[0][last].float(), heads[1].float(), heads[2].float()
    expected = [part[last].flatten()[None] for part in _backward(masked, exact, d_out[last].float())()]

    def judge(*gradients: Tensor) -> dict[str, float]:
        gaps = [gap(a[last].flatten()[None], b) for a, b in zip(gradients, expected, strict=True)]
        return {"gap": torch.tensor(gaps).max().item()}

    def flex() -> Run:
        laid_out = [gqa.heads_first(part[None])[0].transpose(0, 1) for part in (*heads, d_out)]
        attend = gqa.flex(make_mask())
        with torch._functorch.config.patch(donated_buffer=False):  # or the pass could run only once
            run = _backward(attend, laid_out[:3], laid_out[3])
            run()
        return run

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ops.block_sparse_attention(q, k, v, lists, gqa.TILE, backend=backend)[0]

    flops = int((lists >= 0).sum()) * 10 * gqa.TILE * gqa.WIDTH
    return Contest(
        _backward(ours, heads, d_out), {"FlexAttention": flex}, judge, LIMITS, LIMITS, {"flops": flops}
    )


def _backward(forward: Callable[..., Tensor], arguments: Sequence[Tensor], d_out: Tensor) -> Run:
    """A backward pass runs on the stream of its forward pass, which must be the one that is captured."""
    with torch.enable_grad(), capture_stream(d_out.device):
        leaves = [argument.detach().requires_grad_() for argument in arguments]
        out = forward(*leaves)
    return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)
