"""DeepSeek-V4's attention: selected pooled rows, a window of tokens and a sink in one softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench import peers
from bench.accuracy import gap, sample_rows
from bench.contest import Contest
from bench.inputs import causal_ends
from bench.kernels import ATTENTION_GAP
from bench.sources import RANDOM, normal
from bench.timing import Run
from sparse_attn import ops, reference
from sparse_attn.layout import FP8, LATENT_DIM
from sparse_attn.reference.v4_pages import V4_BYTES, V4_FP8_CHANNELS, V4_ROW_BYTES, V4_SCALE_BYTES

SCALE = LATENT_DIM**-0.5
WINDOW = 128
RATIO = 4  # tokens in a pooled row
WINDOW_PAGE, POOLED_PAGE = 256, 64  # as in FlashMLA's own benchmark
EXPONENT_OF_ONE = 127


def prefill(backend: str, *, keys: int, heads: int, topk: int, queries: int = 4096) -> Contest:
    """FlashMLA's prefill has one source, so it gets the two joined, before the timing."""
    q, sinks = normal(queries, heads, LATENT_DIM), torch.randn(heads)
    tokens, pooled = normal(queries + WINDOW, LATENT_DIM), normal(keys // RATIO, LATENT_DIM)
    window = (torch.arange(queries)[:, None] + torch.arange(WINDOW)).int()
    picks = RANDOM.picks(causal_ends(queries, keys) // RATIO, topk)

    def flashmla() -> Run:
        sgl, kv = peers.sgl_kernel(), torch.cat([tokens, pooled])[:, None]
        indices = torch.cat([window, picks + len(tokens)], dim=1)[:, None]
        return lambda: (sgl.sparse_prefill_fwd(q, kv, indices, SCALE, LATENT_DIM, sinks, None)[0],)

    return _contest(backend, q, sinks, (tokens, window), (pooled, picks), flashmla)


def decode(backend: str, *, batch: int, heads: int, topk: int, keys: int = 32768) -> Contest:
    """Both read the same FP8 pages."""
    q, sinks, rows = normal(batch, heads, LATENT_DIM), torch.randn(heads), keys // RATIO
    tokens, pooled = _pages(batch, WINDOW_PAGE), _pages(batch * rows // POOLED_PAGE, POOLED_PAGE)
    sequence = torch.arange(batch, dtype=torch.int32)[:, None]
    window = sequence * WINDOW_PAGE + torch.arange(WINDOW, dtype=torch.int32)
    picks = sequence * rows + RANDOM.picks(torch.full((batch,), rows, dtype=torch.int32), topk)

    def flashmla() -> Run:
        sgl = peers.sgl_kernel()
        first = q[:, None], tokens.view(FP8)[:, :, None], window[:, None], None, sinks
        second = pooled.view(FP8)[:, :, None], picks[:, None], None
        schedule = [None, None]  # the first call plans the splits, and later ones reuse the plan

        def attend() -> tuple[Tensor]:
            out, _, *schedule[:] = sgl.sparse_decode_fwd(*first, *schedule, *second, LATENT_DIM, SCALE)
            return (out[:, 0],)

        return attend

    return _contest(backend, q, sinks, (tokens, window), (pooled, picks), flashmla)


def _contest(
    backend: str,
    q: Tensor,
    sinks: Tensor,
    window: tuple[Tensor, Tensor],
    pooled: tuple[Tensor, Tensor],
    flashmla: Callable[[], Run],
) -> Contest:
    """``window`` and ``pooled`` are each a cache and its indices."""
    sample = sample_rows(q)
    options: dict[str, Any] = {"sinks": sinks, "extra_kv": pooled[0]}
    expected, _ = reference.sparse_mla(
        q[sample].float(), window[0], window[1][sample], SCALE, extra_indices=pooled[1][sample], **options
    )
    return Contest(
        ours=lambda: ops.sparse_mla(q, *window, SCALE, extra_indices=pooled[1], **options, backend=backend)[
            :1
        ],
        peers={"FlashMLA": flashmla},
        judge=lambda out: {"gap": gap(out[sample], expected)},
        limits={"gap": ATTENTION_GAP},
        peer_limits={"gap": ATTENTION_GAP},
        work={"flops": 4 * (window[1].numel() + pooled[1].numel()) * q.shape[1] * LATENT_DIM},
    )


def _pages(pages: int, page_size: int) -> Tensor:
    """Return random FP8 pages with scales of 1, a whole number of rows apart, as FlashMLA needs."""
    values = normal(pages, page_size, LATENT_DIM)
    fields = values[..., :V4_FP8_CHANNELS].to(FP8), values[..., V4_FP8_CHANNELS:]
    rows = torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=2).flatten(1)
    scale_bytes = page_size * V4_SCALE_BYTES
    stored = torch.nn.functional.pad(
        rows, (0, scale_bytes + -scale_bytes % V4_ROW_BYTES), value=EXPONENT_OF_ONE
    )
    return stored[:, : page_size * V4_BYTES].unflatten(1, (page_size, V4_BYTES))
