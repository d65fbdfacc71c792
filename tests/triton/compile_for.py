"""Compile every kernel for the GPU that is named as the argument, and print what each needs as JSON.

A process of its own, because the tests' own has Triton's interpreter in its compiler's place. The sizes are
those that take the most shared memory.
"""

import json
import sys

import torch

from sparse_attn import ops
from sparse_attn.layout import FP8, FP8_FNUZ
from sparse_attn.ops import cache, grouped, rope
from sparse_attn.ops.dispatch import LaunchOnMeta
from sparse_attn.triton_kernels.runtime import GPUS, compiling_for

TRITON = {"backend": "triton"}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def leaf(*shape):
    return empty(*shape).requires_grad_()


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def windows(tokens):
    return {"starts": ints(tokens), "ends": ints(tokens), "page_table": ints(1, 2048), **TRITON}


def mla(fp8, small):
    for width, value_dim in [(576, 512), (1088, 1024)]:
        q, kv = leaf(4096, 128, width), leaf(9000, width)
        out, _ = ops.sparse_mla(q, kv, ints(4096, 8192), 0.1, value_dim=value_dim, **TRITON)
        if value_dim == 512 or not small:  # else it is refused
            out.sum().backward()
    packed, angles = ops.pack_kv(empty(2048, 64, 576), dtype=fp8, **TRITON), (floats(1, 32),) * 2
    ops.dense_mla(empty(1, 128, 576), packed, 0.1, rope=angles, **windows(1))
    ops.unpack_kv(packed, **TRITON)
    pages, lists = empty(9, 64, 584, dtype=torch.uint8), ints(4096, 128)
    options = {"sinks": floats(128), "extra_kv": pages, "extra_indices": lists}
    ops.sparse_mla(empty(4096, 128, 512), pages, lists, 0.1, **options, **TRITON)


def indexer(fp8):
    keys = empty(2048, 64, 128, dtype=fp8), floats(2048, 64)
    ops.select_tokens(empty(64, 128, 128, dtype=fp8), *keys, floats(64, 128), 2048, slots=True, **windows(64))
    ops.select_tokens(
        empty(1, 128, 128, dtype=fp8), *keys, floats(1, 128), 9, blocks=ints(1, 4), **windows(1)
    )
    learners, teacher = (leaf(9, 64, 128), leaf(99, 128), leaf(9, 64)), (empty(9, 128, 1088), empty(99, 1088))
    ops.indexer_loss(*learners, *teacher, 0.1, lse=floats(9, 128), **TRITON)


def gqa(fp8):
    for width in (128, 256):
        q, pages = leaf(8192, 32, width), leaf(2048, 64, 8, width)
        ops.block_sparse_attention(q, pages, pages, ints(8192, 8, 32), 128, **windows(8192))[
            0
        ].sum().backward()
    pages = empty(2048, 64, 3, 48)  # Triton's choice of layouts depends on the sizes
    ops.block_sparse_attention(empty(300, 9, 48), pages, pages, ints(300, 3, 99), 16, **windows(300))
    pages, scales = ops.act_quant(empty(2048, 64, 8, 256), block_size=256, dtype=fp8, **TRITON)
    options = dict.fromkeys(["key_scale", "value_scale"], scales[..., 0]) | {"logit_cap": 30.0}
    ops.block_sparse_attention(empty(1, 32, 256), pages, pages, None, 128, **options, **windows(1))
    cache.store_rows(empty(5, 8, 256, dtype=fp8), empty(5, dtype=torch.int64), pages, "triton")
    rope.rotate_heads(empty(1, 5, 8, 256), empty(1, 5, 2, 256), empty(1, 5, 256), empty(1, 5, 256), "triton")


def families():
    for tokens in (1, 4096):
        q = empty(tokens, 24, 256)
        grouped.token_attention(q, empty(9, 64, 2, 512), ints(tokens, 2052), 0.1, q, "triton")
    scores = empty(5, 4, 512, dtype=torch.float16)
    grouped.latest_and_best_blocks(scores, 16, 1, 128, ints(5), ints(5), "triton")


def gates():
    for tokens, width in [(1, 256), (4096, 128), (4096, 256), (4096, 576)]:
        codes = ops.key_codes(empty(2048 * 64, 1, width), **TRITON).unflatten(0, (2048, 64))
        scores = ops.key_scores(empty(tokens, 16, width), codes, 128, 0.1, **windows(tokens))
    ops.threshold_blocks(scores, 0.1, 128, groups=1, ends=ints(4096), **TRITON)
    ops.sample_blocks(scores, 0.1, 128, groups=1, ends=ints(4096), **TRITON)
    encoder = empty(4, 576, 64), empty(4, 576, 200), empty(4, 200, 64)
    ops.mlp_codes(empty(5, 4, 576), *encoder, weights=floats(5, 4), **TRITON)


if __name__ == "__main__":
    gpu = GPUS[sys.argv[1]]
    fp8 = FP8_FNUZ if gpu.fp8 == FP8_FNUZ else FP8
    with compiling_for(gpu) as kernels, LaunchOnMeta():
        mla(fp8, small=gpu.shared_bytes == 99 << 10)
        indexer(fp8)
        gqa(fp8)
        families()
        gates()
    needs = [(one.name, one.metadata.shared, getattr(one.metadata, "tmem_size", 0) or 0) for one in kernels]
    print(json.dumps(needs))
