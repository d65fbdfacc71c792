"""Every op runs its real launcher without a GPU, on meta tensors, and a stand-in takes each kernel's place.

The stand-in checks the arguments against the kernel's own signature, as TileLang does at a launch. A meta
tensor has no values, so a launcher that would wait for the GPU fails here too.
"""

import contextlib
import functools
import inspect
import json
import sys
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("tilelang")

from tvm import arith, tirx

from sparse_attn import ops
from sparse_attn.layout import FP8, KEY_DIM, LATENT_DIM, PACKED_BYTES, ROPE_DIM
from sparse_attn.ops import cache, compat
from sparse_attn.ops.blocks import store_mlp_codes
from sparse_attn.ops.dispatch import KERNEL_OPS, KernelOp
from sparse_attn.ops.keys import store_key_codes
from sparse_attn.ops.nsa import _backward_by_key
from sparse_attn.ops.rope import rotate_heads
from sparse_attn.selectors.base import DENSE_BLOCK
from sparse_attn.tilelang_kernels.cache.act_quant import act_quant_kernel
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from tests import kernel_variants
from tests.kernel_variants import BLOCK_SIZE, CODE_WIDTH, DTYPE, HEAD_WIDTH, HEADS, HIDDEN, INDEX_WIDTH

H100 = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 << 10)
PAGE = 64
TILELANG_OPS = [name for name, op in KERNEL_OPS.items() if op.module.startswith("tilelang_kernels")]


@functools.cache
def signature_of(variant):
    program = variant.factory.trace(*variant.constants)
    return [program.buffer_map.get(parameter, parameter) for parameter in program.params]


def check_launch(variant, *arguments):
    signature = signature_of(variant)
    assert len(arguments) == len(signature), f"{variant} takes {len(signature)} arguments"
    sizes = []
    for declared, given in zip(signature, arguments, strict=True):
        where = f"{declared.name} of {variant}"
        if isinstance(declared, tirx.Var):
            assert type(given) is (float if declared.dtype == "float32" else int), f"type of {where}"
            assert type(given) is float or -(2**31) <= given < 2**31, f"range of {where}"
            continue
        assert isinstance(given, torch.Tensor), f"type of {where}"
        assert given.dtype == getattr(torch, str(declared.dtype)), f"dtype of {where}"
        assert given.ndim == len(declared.shape), f"rank of {where}"
        sizes += [(f"shape of {where}", *pair) for pair in zip(declared.shape, given.shape, strict=True)]
        for axis, stride in enumerate(declared.strides):
            if given.numel() and given.shape[axis] > 1:
                sizes.append((f"strides of {where}", stride, given.stride(axis)))
    check_sizes(sizes)


def check_sizes(sizes):
    """A dynamic size takes its value where it first stands alone, and must have that value everywhere."""
    values = {}
    for _, declared, given in sizes:
        if isinstance(declared, tirx.Var):
            values.setdefault(declared, given)
        elif isinstance(declared, tirx.Mul) and isinstance(declared.a, tirx.Var):
            with contextlib.suppress(TypeError):  # unless the other factor is a constant
                values.setdefault(declared.a, given // int(declared.b))
    constants = {size: tirx.const(value, size.dtype) for size, value in values.items()}
    simplify = arith.Analyzer().simplify
    for where, declared, given in sizes:
        assert int(simplify(tirx.stmt_functor.substitute(declared, constants))) == given, where


class RunLaunchers(TorchDispatchMode):
    """Sends our ops to the code that serves CUDA tensors, in the place of their fake kernels."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparse_attn":
            return KERNEL_OPS[op.overloadpacket.__name__].run(*args)
        return op(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _target(monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", json.dumps({"kind": "cuda", "arch": "sm_90a"}))


@pytest.fixture(params=["hopper", "portable"])
def gpu(request, monkeypatch):
    """Make the meta device look like an H100. The result collects the ops that ran, and their variants."""
    seen = SimpleNamespace(hopper=request.param == "hopper", ops=set(), variants=set())
    launcher = KernelOp.launcher
    for name, module in list(sys.modules.items()):
        if name.startswith("sparse_attn.ops") and hasattr(module, "resolve_backend"):
            monkeypatch.setattr(module, "resolve_backend", lambda *_: request.param)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: H100)
    monkeypatch.setattr(KernelOp, "launcher", lambda op: seen.ops.add(op.name) or launcher(op))
    monkeypatch.setattr(Variant, "__call__", lambda v, *a: seen.variants.add(v) or check_launch(v, *a))
    monkeypatch.setattr("sparse_attn.triton_kernels.index_scores.score", lambda *_, **__: None)
    with RunLaunchers():
        yield seen
    launch.sm_count.cache_clear()
    torch.use_deterministic_algorithms(False)


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def layouts(tokens, length):
    """Yield a cache's leading sizes and the arguments that go with it: flat, and in pages with windows."""
    yield (length,), {}
    table = ints(2 - tokens % 2, length // PAGE)
    yield (length // PAGE + 3, PAGE), {"starts": ints(tokens), "ends": ints(tokens), "page_table": table}


def latents(*leading, packed):
    return empty(*leading, PACKED_BYTES, dtype=torch.uint8) if packed else empty(*leading, KEY_DIM)


SHORT_LISTS = (512, 4160)  # for which one query of 32 heads takes the portable kernel, plain and windowed


def call_mla(packed, logit_cap):
    for tokens, splits in [(1, None), (4, 2), (4, 4), (4, np.int64(3)), (600, None)]:
        q = empty(tokens, HEADS, KEY_DIM)
        for leading, _ in layouts(tokens, 4096):
            kv = latents(*leading, packed=packed)
            for k in (2048, 8192):
                ops.sparse_mla(q, kv, ints(tokens, k), 0.1, logit_cap=logit_cap, splits=splits)
    for k in SHORT_LISTS:
        ops.sparse_mla(empty(1, 32, KEY_DIM), kv, ints(1, k), 0.1, logit_cap=logit_cap)


def call_dense_mla(packed, logit_cap):
    for tokens, splits in [(1, None), (4, 2), (4, 4), (4, 3), (600, None)]:
        options = {"logit_cap": logit_cap, "splits": splits, "rope": (floats(tokens, ROPE_DIM // 2),) * 2}
        for leading, windows in layouts(tokens, 4096):
            kv = latents(*leading, packed=packed)
            ops.dense_mla(empty(tokens, HEADS, KEY_DIM), kv, 0.1, **windows, **options)


def call_gqa(width, fp8, logit_cap):
    for tokens, length in [(1, 8192), (1, 128), (2000, 8192), (1, 32), (40, 512), (600, 1 << 17)]:
        for (leading, options), size in product(layouts(tokens, length), (BLOCK_SIZE, DENSE_BLOCK)):
            rows = empty(*leading, 2, width, dtype=FP8 if fp8 else DTYPE)
            if fp8:
                options = options | dict.fromkeys(["key_scale", "value_scale"], floats(*leading, 2))
            for blocks in (ints(tokens, 2, 1), ints(tokens, 2, length // size), None):
                inputs = empty(tokens, 8, width), rows, rows, blocks, np.int64(size)
                ops.block_sparse_attention(*inputs, logit_cap=logit_cap, **options)
    if fp8:
        ops.act_quant(empty(5, 2, width), block_size=np.int64(width))


def call_indexer():
    for tokens, length in [(1, 1024), (2, 2048), (64, 8192), (2, 1 << 17), (64, 1 << 17), (600, 1 << 17)]:
        q, weights = empty(tokens, HEADS, INDEX_WIDTH, dtype=FP8), floats(tokens, HEADS)
        for leading, windows in layouts(tokens, length):
            inputs = q, empty(*leading, INDEX_WIDTH, dtype=FP8), floats(*leading), weights
            ops.topk(ops.index_scores(*inputs, **windows), np.int64(512))
            ops.select_tokens(*inputs, np.int64(512), **windows, slots=True)
            ops.select_tokens(*inputs, 512, **windows, blocks=ints(tokens, 9), block_size=np.int64(64))


def call_gate():
    encoder = [(INDEX_WIDTH, CODE_WIDTH), (INDEX_WIDTH, HIDDEN), (HIDDEN, CODE_WIDTH)]
    for weights in (None, floats(5, 4)):
        ops.mlp_codes(empty(5, 4, INDEX_WIDTH), *(empty(4, *sizes) for sizes in encoder), weights=weights)
    slots, pages = empty(5, dtype=torch.int64), empty(3, 4, PAGE, CODE_WIDTH, dtype=FP8).transpose(1, 2)
    store_mlp_codes(empty(5, 4, INDEX_WIDTH), *(empty(4, *sizes) for sizes in encoder), slots, pages)
    store_key_codes(empty(5, 1, KEY_DIM), slots, ops.key_codes(empty(PAGE, 1, KEY_DIM))[None], "auto")
    sizes = [(1, 100), (2, 2000), (20, 8000), (2, 20_000), (64, 20_000), (600, 100), (600, 2000)]
    for tokens, blocks in sizes:
        for leading, windows in layouts(tokens, blocks * BLOCK_SIZE):
            q, codes = empty(tokens, 1, CODE_WIDTH, dtype=FP8), empty(*leading, 1, CODE_WIDTH, dtype=FP8)
            scores = ops.block_scores(q, codes, np.int64(BLOCK_SIZE), **windows)
            ops.rank_blocks(scores, np.int64(BLOCK_SIZE), groups=np.int64(1), ends=ints(tokens))
            ops.best_blocks(scores, np.int64(32), np.int64(BLOCK_SIZE), ends=ints(tokens))
            codes = empty(*leading, 1, KEY_DIM // 2, dtype=torch.uint8)
            scores = ops.key_scores(empty(tokens, 1, KEY_DIM), codes, np.int64(BLOCK_SIZE), 1, **windows)
            ops.threshold_blocks(scores, 0, BLOCK_SIZE, groups=1, ends=ints(tokens), at_least=np.int64(3))
            ops.sample_blocks(scores, 0, np.int64(BLOCK_SIZE), groups=np.int64(1), ends=ints(tokens))
    ops.sample_blocks(empty(600, 8, 100, dtype=torch.float16), 0, BLOCK_SIZE, groups=1, ends=ints(600))
    ops.merge_attention(empty(3, 5, HEADS, INDEX_WIDTH), floats(3, 5, HEADS))


def call_cache_writes():
    rotation = floats(5, ROPE_DIM // 2), floats(5, ROPE_DIM // 2), False
    slots, q = empty(5, dtype=torch.int64), empty(5, HEADS, KEY_DIM)[..., LATENT_DIM:]
    for packed in (False, True):
        buffer = latents(3, PAGE, packed=packed)
        cache.store_latents(empty(5, KEY_DIM), empty(LATENT_DIM), 1e-6, q, *rotation, slots, q, buffer)
    ops.unpack_kv(latents(5, packed=True))
    cache.block_slots(ints(6, 9), BLOCK_SIZE, ints(6), ints(6), ints(2, 3), PAGE, 100)
    keys = empty(5, INDEX_WIDTH), empty(INDEX_WIDTH), empty(INDEX_WIDTH), 1e-6
    buffers = empty(3, PAGE, INDEX_WIDTH, dtype=torch.uint8), floats(3, PAGE)
    for weights, keep_q in [(empty(5, HEADS), False), (floats(5, HEADS), True)]:
        cache.store_index_keys(
            *keys, empty(5, HEADS, INDEX_WIDTH), weights, *rotation, keep_q, slots, *buffers
        )
    for flags in (None, empty(5, 1, dtype=torch.bool)):
        cache.advance(ints(2, 5, 130), empty(1, dtype=torch.int64), PAGE, flags, flags)
    for row, dtype in [((), torch.float32), ((2,), torch.float32), ((656,), torch.uint8), ((2, 16), FP8)]:
        cache.store_rows(empty(5, *row, dtype=dtype), slots, empty(3, 2, PAGE, *row, dtype=dtype)[:, 0])
    heads, pages = empty(2, 5, 2, 16, dtype=torch.bfloat16), empty(2, 3, PAGE, 2, 16, dtype=torch.bfloat16)
    cache.store_heads(*heads, slots, *pages, "auto")


def call_inference(hopper):
    for fp8 in (False, True):
        call_mla(fp8, 0.0)
        call_gqa(HEAD_WIDTH[hopper], fp8, logit_cap=30.0 * fp8)
    heads, angles = empty(2, 5, 8, HEAD_WIDTH[hopper]), empty(1, 5, HEAD_WIDTH[hopper])
    rotate_heads(heads, heads[:, :, :1], angles, angles, "portable")
    call_indexer()
    call_gate()
    call_cache_writes()


def call_training(hopper):
    def leaf(*shape):
        return empty(*shape).requires_grad_()

    width = HEAD_WIDTH[hopper]
    for repeatable, (leading, windows) in product((False, True), layouts(600, 4096)):
        torch.use_deterministic_algorithms(repeatable)
        q, kv, indices = leaf(600, HEADS, KEY_DIM), leaf(*leading, KEY_DIM), ints(600, 2048)
        for logit_cap in (0.0, 30.0):
            ops.sparse_mla(q, kv, indices, 0.1, logit_cap=logit_cap)[0].sum().backward()
            heads = leaf(600, 8, width), leaf(*leading, 2, width), leaf(*leading, 2, width)
            options = windows | {"logit_cap": logit_cap}
            ops.block_sparse_attention(*heads, ints(600, 2, 9), BLOCK_SIZE, **options)[0].sum().backward()
        indexer = leaf(600, HEADS, INDEX_WIDTH), leaf(*leading, INDEX_WIDTH), leaf(600, HEADS)
        for seen in (windows, {"indices": indices, "lse": floats(600, HEADS)}):
            ops.indexer_loss(*indexer, q, kv, 0.1, **seen).backward()
    for blocks in (None, ints(600, 2, 16)) if hopper else ():
        q, pages, rows = empty(600, 8, 128), empty(20, PAGE, 2, 128), floats(600, 8)
        windows = ints(600), ints(600), ints(2, 10)
        _backward_by_key(q, pages, pages, blocks, *windows, rows, rows, q, 0.1, 64, q.float())


def call_other_ops():
    for packed, logit_cap in product((False, True), (0.0, 30.0)):
        call_mla(packed, logit_cap)
        call_dense_mla(packed, logit_cap)
    for tokens, k, with_max_logits in [(1, 2048, False), (1, 160, False), (20, 2048, False), (1, 64, True)]:
        inputs = empty(tokens, HEADS, KEY_DIM), empty(4096, KEY_DIM), ints(tokens, k), 0.1, LATENT_DIM
        compat.marked_sparse_mla(*inputs, with_max_logits=with_max_logits)
    compat.mapped_topk(floats(5, 100), 9, ints(5), ints(5), ints(5), ints(1, 500))
    ops.pack_kv(empty(5, KEY_DIM))


def call_few_heads():
    for tokens, splits in [(1, None), (4, 1), (4, 3), (603, None), (600, None)]:
        torch.use_deterministic_algorithms(tokens % 2 == 1)
        q = empty(kernel_variants.FEW_HEADS, tokens, KEY_DIM).transpose(0, 1).requires_grad_()
        ops.sparse_mla(q, empty(99, KEY_DIM), ints(tokens, 2048), 0.1, splits=splits)[0].sum().backward()


def call_other_rows():
    sinks, pages = floats(HEADS).requires_grad_(), empty(9, PAGE, 584, dtype=torch.uint8)
    for tokens, splits in [(1, None), (4, 2), (4, 4), (4, 3), (600, None)]:
        torch.use_deterministic_algorithms(splits == 2)
        for k in (2048, 8192):
            options = {
                "sinks": sinks,
                "extra_kv": pages[:5],
                "extra_indices": ints(tokens, k),
                "splits": splits,
            }
            out, _ = ops.sparse_mla(empty(tokens, HEADS, 512), pages, ints(tokens, 100), 0.1, **options)
            out.sum().backward()
        for rows in (kernel_variants.NARROWEST, kernel_variants.WIDEST):
            q, kv = empty(tokens, HEADS, rows.width).requires_grad_(), empty(99, 2, rows.width)[:, 0]
            indices = ints(tokens, 2048)
            ops.sparse_mla(q, kv, indices, 0.1, value_dim=rows.latent, splits=splits)[0].sum().backward()
            indexer = empty(tokens, HEADS, INDEX_WIDTH).requires_grad_(), empty(99, INDEX_WIDTH)
            ops.indexer_loss(*indexer, empty(tokens, HEADS), q, kv, 0.1, indices=indices)
    for k in SHORT_LISTS:
        options = {"sinks": sinks[:32], "extra_kv": pages[:5], "extra_indices": ints(1, k)}
        ops.sparse_mla(empty(1, 32, 512), pages, ints(1, 100), 0.1, **options)
    ops.sparse_mla(empty(1, 32, 160), empty(99, 160), ints(1, 512), 0.1, value_dim=128)


@pytest.mark.parametrize("name", TILELANG_OPS)
def test_a_launcher_takes_its_ops_arguments_and_then_its_results(name):
    schema = getattr(torch.ops.sparse_attn, name).default._schema
    parameters = inspect.signature(KERNEL_OPS[name].launcher()).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    arguments = inspect.signature(KERNEL_OPS[name].allocate).parameters.values()
    assert required[: len(schema.arguments)] == list(arguments)
    results = required[len(schema.arguments) :]
    assert [result.annotation for result in results] == [torch.Tensor] * len(schema.returns)


@pytest.mark.slow
def test_every_op_launches_just_the_listed_variants_with_the_arguments_that_they_declare(gpu):
    call_inference(gpu.hopper)
    assert gpu.variants == set(kernel_variants.inference(gpu.hopper))
    call_training(gpu.hopper)
    call_other_ops()
    call_few_heads()
    assert gpu.variants == set(kernel_variants.listed(gpu.hopper))
    ops.merge_attention(empty(3, 5, 8, 96), floats(3, 5, 8))
    assert gpu.ops == set(TILELANG_OPS) - (set() if gpu.hopper else {"backward_by_key"})


@pytest.mark.slow
def test_other_rows_launch_just_their_listed_variants(gpu):
    call_other_rows()
    assert gpu.variants == set(kernel_variants.other_rows(gpu.hopper))


def test_the_widest_values_are_refused_where_shared_memory_is_short(gpu, monkeypatch):
    monkeypatch.setattr(H100, "shared_memory_per_block_optin", 99 << 10)
    with pytest.raises(ValueError, match="1024 channels need 144 KB of shared memory, and this GPU has 99"):
        ops.sparse_mla(empty(1, 8, 1088), empty(9, 1088), ints(1, 4), 0.1, value_dim=1024)


@pytest.mark.parametrize("width", [72, 272])
def test_a_head_width_that_no_kernel_serves_is_named(gpu, width):
    q, rows = empty(1, 8, width), empty(64, 2, width)
    with pytest.raises(ValueError, match=f"width 16 to 256 in steps of 16, got {width}; pass backend="):
        ops.block_sparse_attention(q, rows, rows, ints(1, 2, 1), BLOCK_SIZE)


def test_a_backward_pass_over_an_fp8_cache_is_refused(gpu):
    width = HEAD_WIDTH[gpu.hopper]
    q, rows = empty(600, 8, width).requires_grad_(), empty(600, 2, width, dtype=FP8)
    scales = dict.fromkeys(["key_scale", "value_scale"], floats(600, 2))
    out, _ = ops.block_sparse_attention(q, rows, rows, ints(600, 2, 9), BLOCK_SIZE, **scales)
    with pytest.raises(NotImplementedError, match="no backward pass over an FP8 cache"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ((), "takes 3 arguments"),
        ((1,), "type of x"),
        ((floats(5, 128),), "dtype of x"),
        ((empty(5, 1, 128),), "rank of x"),
        ((empty(5, 64),), "shape of x"),
        ((empty(6, 128),), "shape of quantized"),
        ((empty(5, 256)[:, :128],), "strides of x"),
    ],
)
def test_the_stand_in_refuses_what_the_kernel_would(x, message):
    variant, results = act_quant_kernel(DTYPE, 128, False), (empty(5, 128, dtype=FP8), floats(5))
    check_launch(variant, empty(5, 128), *results)
    with pytest.raises(AssertionError, match=message):
        check_launch(variant, *x, *results)
