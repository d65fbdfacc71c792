"""Dense MLA attention by the fastest kernels at hand: what sparse attention has to beat.

Each function checks its own result, and returns the call to time.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bench import peers
from bench.accuracy import check_error, gap, sample_rows
from bench.inputs import PAGE_SIZE, SCALE
from bench.kernels import ATTENTION_GAP
from bench.sources import normal
from bench.timing import Run
from sparse_attn import ops
from sparse_attn.layout import KEY_DIM, LATENT_DIM

KEY_WIDTH, VALUE_WIDTH = 192, 128  # of a head, once its latents are expanded
SHARED = 16  # heads whose keys and values are stored; all of 128 would not fit the card at 1M


def prefill(queries: int, heads: int, keys: int) -> Run:
    """cuDNN over the earlier keys and, causally, over the queries' own; then the merge of the two."""
    with torch.device("cuda"):
        q = normal(heads // SHARED, SHARED, queries, KEY_WIDTH)
        k, v = (normal(1, SHARED, keys, width) for width in (KEY_WIDTH, VALUE_WIDTH))
    spans = [slice(keys - queries, keys), slice(0, keys - queries)][: 1 + (keys > queries)]

    def attend(own: Tensor) -> Tensor:
        outs, lses = zip(*(_cudnn(own, k[:, :, s], v[:, :, s], s.stop == keys) for s in spans), strict=True)
        return outs[0][0] if len(outs) == 1 else ops.merge_attention(torch.cat(outs), torch.cat(lses))[0]

    rows = sample_rows(q[0, 0])
    visible = torch.arange(keys, device=q.device) <= keys - queries + rows[:, None]
    expected = scaled_dot_product_attention(
        q[0, :1, rows].float(), k[0, :1].float(), v[0, :1].float(), visible
    )
    _check(attend(q[:1])[0, rows], expected[0])
    return lambda: tuple(attend(own) for own in q.split(1))


def decode(q: Tensor, keys: int) -> Run:
    """FlashMLA over a bfloat16 cache."""
    with q.device:
        cache = normal(len(q), keys, KEY_DIM)
        table = torch.arange(len(q) * keys // PAGE_SIZE, dtype=torch.int32).view(len(q), -1)
    attend = peers.flashmla_dense(q, cache.view(-1, PAGE_SIZE, KEY_DIM), table)
    expected = (q[-1].float() @ cache[-1].float().T * SCALE).softmax(1) @ cache[-1, :, :LATENT_DIM].float()
    _check(attend()[-1], expected)
    return lambda: (attend(),)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    return out, lse.view(out.shape[:3])


def _check(out: Tensor, expected: Tensor) -> None:
    check_error("gap", gap(out, expected), ATTENTION_GAP)
