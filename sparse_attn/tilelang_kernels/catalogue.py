"""Every kernel that a layer can launch in inference, whatever its batch and lengths, to be built ahead."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from sparse_attn.layout import FP8, LATENT_DIM
from sparse_attn.tilelang_kernels import _picking, _scoring, blocks, merge_attention, sparse_mla
from sparse_attn.tilelang_kernels._compile import logger
from sparse_attn.tilelang_kernels.block_attention_hopper import WIDTHS as HOPPER_WIDTHS
from sparse_attn.tilelang_kernels.mlp_codes import padded_hidden


class Kernel(NamedTuple):
    name: str
    arguments: tuple[Any, ...] = ()
    module: str = ""  # if it is not the name

    @property
    def factory(self) -> Callable[..., object]:
        return pkgutil.resolve_name(f"{__package__}.{self.module or self.name}:{self.name}_kernel")

    def build(self) -> None:
        """Compile into TileLang's cache, unless the kernel is there, and without saying so."""
        logger.setLevel(logging.ERROR)
        self.factory(*self.arguments)


def mla(heads: int, dtype: torch.dtype, packed: bool, hopper: bool) -> Iterator[Kernel]:
    plain = False, False  # neither windowed nor with peaks
    if sparse_mla.is_wide(heads, hopper):
        yield Kernel("sparse_mla_hopper", (packed, True, False, 1, *plain))
        yield from (
            Kernel("sparse_mla_hopper", (packed, False, False, n, *plain)) for n in (1, *sparse_mla.CLUSTERS)
        )
    else:
        yield from (
            Kernel("sparse_mla_portable", (packed, partial, False, *plain)) for partial in (False, True)
        )
    yield from _merges(LATENT_DIM, torch.bfloat16)
    yield from (Kernel("store_latents", (dtype, packed)), Kernel("advance"))
    if packed:
        yield Kernel("unpack_kv", module="packed_kv")


def indexer(heads: int, width: int, dtype: torch.dtype, interleaved: bool, hopper: bool) -> Iterator[Kernel]:
    if hopper:
        yield from (
            Kernel("index_scores_hopper", _scoring.shared_variant(heads, width, f)) for f in (True, False)
        )
        yield Kernel("index_scores_hopper", _scoring.single_variant(heads, width))
        yield Kernel("topk_lists")
    else:
        yield Kernel("index_scores_portable", (width, _scoring.padded_heads(heads)))
    yield from _topks(False, hopper)
    # Some models keep the projection of the heads' weights in float32.
    yield from (
        Kernel("store_index_keys", (width, dtype, own, interleaved)) for own in (dtype, torch.float32)
    )


def gate(one_head: bool, of_indexer: bool, scores: torch.dtype, hopper: bool) -> Iterator[Kernel]:
    """What turns block ``scores`` into lists. With ``one_head``, each list is ranked by one head's scores."""
    yield Kernel("rank_blocks", (scores,))
    yield from _topks(False, hopper)
    if one_head and scores == torch.float16:
        yield from _topks(True, hopper)
    if of_indexer:
        yield Kernel("candidates")


def codes(
    head_dim: int,
    hidden: tuple[int, int],
    width: int,
    block_size: int,
    dtype: torch.dtype,
    summed: bool,
    hopper: bool,
) -> Iterator[Kernel]:
    """The kernels of an ``MLPGate`` whose query and key encoders have those ``hidden`` widths."""
    if dtype.itemsize == 2:
        for units, code_dtype in zip(hidden, (torch.float32 if summed else FP8, FP8), strict=True):
            yield Kernel("mlp_codes", (head_dim, padded_hidden(units), width, dtype, code_dtype))
        if summed:
            yield Kernel("sum_codes", (width,))
    if hopper:
        yield from (Kernel("block_scores_hopper", (width, block_size, rows)) for rows in blocks.SCORE_ROWS)
    yield Kernel("block_scores_portable", (width, block_size))


def gqa(width: int, dtype: torch.dtype, block_size: int, fp8: bool, hopper: bool) -> Iterator[Kernel]:
    if hopper and width in HOPPER_WIDTHS:
        yield Kernel("block_attention_hopper", (width, dtype, block_size, fp8))
    else:
        yield Kernel("block_attention_portable", (width, dtype, block_size, 4, False, fp8))
    yield from (
        Kernel("block_attention_portable", (width, dtype, block_size, 1, p, fp8)) for p in (False, True)
    )
    yield from (Kernel("block_union"), Kernel("advance"))
    yield from _merges(width, dtype)
    if fp8:
        yield Kernel("act_quant", (dtype, width, False))


def _topks(of_blocks: bool, hopper: bool) -> Iterator[Kernel]:
    teams = *_picking.SHORT_TEAMS, _picking.LONG_TEAM, *(_picking.CLUSTER_TEAMS.values() if hopper else ())
    return (Kernel("topk", (*team, of_blocks)) for team in teams)


def _merges(width: int, dtype: torch.dtype) -> Iterator[Kernel]:
    return (
        Kernel("merge_attention", (width, torch.float32, dtype, ways, False)) for ways in merge_attention.WAYS
    )
