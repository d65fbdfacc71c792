"""FlashMLA, SGLang's kernels (both from ``sglang-kernel``), DeepGEMM (``sgl-deep-gemm``) and DeepSelect.

Each function does the set-up that a server would do once for all its layers, and returns the call to
time. That call's result is a view in the layout of our op.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.inputs import PAGE_SIZE, SCALE, TOPK, IndexerInputs
from sparse_attn.layout import FP8, FP8_MAX, LATENT_DIM, SCALE_BLOCK

FLASHMLA_HEADS = 64  # it serves multiples of this


class NotInstalled(Exception):
    """The peer is absent, so it sits the contest out."""


def flashmla_prefill(q: Tensor, kv: Tensor) -> Callable[[Tensor], Tensor]:
    sgl, padded = sgl_kernel(), _pad_heads(q)

    def attend(indices: Tensor) -> Tensor:
        out, *_ = sgl.sparse_prefill_fwd(padded, kv[:, None], indices[:, None], SCALE, LATENT_DIM, None, None)
        return out[:, : q.shape[1]]

    return attend


def flashmla_decode(q: Tensor, cache: Tensor, batch: int) -> Callable[[Tensor], Tensor]:
    sgl, padded = sgl_kernel(), _pad_heads(q).unflatten(0, (batch, -1))
    pages = cache.view(FP8).unsqueeze(2)
    schedule = [None, None]  # the first call plans the splits, and later ones reuse the plan

    def attend(slots: Tensor) -> Tensor:
        slots = slots.view(batch, -1, TOPK)
        out, _, *schedule[:] = sgl.sparse_decode_fwd(
            padded, pages, slots, None, None, *schedule, None, None, None, LATENT_DIM, SCALE
        )
        return out.flatten(0, 1)[:, : q.shape[1]]

    return attend


def flashmla_dense(q: Tensor, cache: Tensor, table: Tensor) -> Callable[[], Tensor]:
    """Each query attends to all the bfloat16 pages of ``cache`` in its row of ``table``."""
    sgl = sgl_kernel()
    lengths, schedule = torch.full_like(table[:, 0], table.shape[1] * PAGE_SIZE).contiguous(), [None, None]

    def attend() -> Tensor:
        out, _, *schedule[:] = sgl.dense_decode_fwd(
            q[:, None], cache.unsqueeze(2), LATENT_DIM, lengths, table, SCALE, False, *schedule
        )
        return out[:, 0]

    return attend


def deepgemm_scores(inputs: IndexerInputs) -> Callable[[], Tensor]:
    """Columns outside a window are left unwritten, which is DeepGEMM's faster mode."""
    library = deep_gemm()
    q, weights, ends, table = inputs.q, inputs.weights, inputs.ends, inputs.page_table
    if table is None:
        keys, starts = (inputs.keys, inputs.key_scale), torch.zeros_like(ends)
        return lambda: library.fp8_mqa_logits(q, keys, weights, starts, ends, False)
    q, lengths, columns = q.unsqueeze(1), ends.view(-1, 1), table.shape[1] * PAGE_SIZE
    plan = library.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, library.get_num_sms())
    return lambda: library.fp8_paged_mqa_logits(
        q, inputs.pages, weights, lengths, table, plan, columns, False
    )


def sglang_topk(ends: Tensor, page_table: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """With a ``page_table`` the picks are cache slots, which the same kernel looks up."""
    sgl, picks = sgl_kernel(), ends.new_empty(len(ends), TOPK)
    if page_table is not None:
        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device=ends.device)
        slots = (page_table[..., None] * PAGE_SIZE + offsets).flatten(1)
        first_queries = torch.arange(len(ends) + 1, dtype=torch.int32, device=ends.device)

    def pick(scores: Tensor) -> Tensor:
        if page_table is None:
            sgl.fast_topk(scores, picks, ends, None)
        else:
            sgl.fast_topk_transform_fused(scores, ends, picks, slots, first_queries, None)
        return picks

    return pick


def deepselect_topk(scores: Tensor, ends: Tensor) -> Callable[[], Tensor]:
    """Unsorted indices without values, which is its fastest mode."""
    _locate("deep_select")
    topk = importlib.import_module("deep_select").topk
    options = {"indices_type": torch.int32, "return_value": False, "abort_when_nan_found": False}
    return lambda: topk(scores, TOPK, end=ends, **options)[1]


def sglang_quant(x: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    sgl = sgl_kernel()
    values = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty(len(x), x.shape[1] // SCALE_BLOCK, dtype=torch.float32)

    def quantise() -> tuple[Tensor, Tensor]:
        sgl.sgl_per_token_group_quant_8bit_v2(
            x, values, scales, SCALE_BLOCK, 1e-10, -FP8_MAX, FP8_MAX, False, False, None
        )
        return values, scales

    return quantise


def _pad_heads(q: Tensor) -> Tensor:
    return torch.nn.functional.pad(q, (0, 0, 0, -q.shape[1] % FLASHMLA_HEADS))


@functools.cache
def sgl_kernel() -> Any:
    """Load only the two libraries that we call: importing the package needs much of SGLang's stack."""
    folder = _locate("sgl_kernel")
    for pattern in ("flashmla_ops*.so", "sm90/common_ops*.so"):
        torch.ops.load_library(str(next(folder.glob(pattern))))
    return torch.ops.sgl_kernel


def deep_gemm() -> Any:
    _locate("deep_gemm")
    return importlib.import_module("deep_gemm")


def _locate(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise NotInstalled(package)
    return Path(spec.submodule_search_locations[0])
