"""Single ``mma.sync`` steps of a warp, on 16-bit operands in registers.

A step multiplies A [16, 16] by B [16, 8]. Lane ``l`` holds rows ``l // 4`` and that plus 8 of the result,
and of every 8 columns the pair at ``l % 4 * 2``: its accumulator ``4 * j + 2 * r + e`` is element ``e``
of the pair in column group ``j``, in row ``r``. Two column groups, narrowed to 16 bits, are an A.
"""

import tilelang.language as T

DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float8_e4m3fn": "e4m3"}


def load_matrices(fragment: T.BufferLoad, row: T.BufferLoad, transpose: bool = False) -> T.PrimExpr:
    """Load four 8 x 8 matrices into 8 elements from ``fragment`` on; lane ``l`` names row ``l`` of the 32."""
    return T.ptx_ldmatrix(T.bool(transpose), 4, T.access_ptr(row, "r", 8), T.access_ptr(fragment, "w", 8))


def step(
    result: T.Buffer, at: T.PrimExpr, a: T.Buffer, a_at: T.PrimExpr, b: T.Buffer, b_at: T.PrimExpr
) -> T.PrimExpr:
    """``result[at : at + 4] += a[a_at : a_at + 8] @ b[b_at : b_at + 4]``. A uint32 holds two float16."""
    name = DTYPE_NAMES["float16" if a.dtype == "uint32" else str(a.dtype)]
    operands = a.data, a_at, b.data, b_at, result.data, at
    return T.ptx_mma(T.float32, "m16n8k16", "row", "col", name, name, "fp32", *operands, T.bool(False))


@T.macro
def add_dots(
    logits: T.Buffer,
    q: T.Buffer,
    q_at: T.PrimExpr,
    keys: T.Buffer,
    stage: T.PrimExpr,
    channel: T.PrimExpr,
    lane: T.PrimExpr,
    first_key: T.PrimExpr = 0,
) -> None:
    """Add the products of one A in ``q`` with 16 channels of ``keys[stage]``, from ``first_key`` on."""
    b = T.alloc_local((8,), keys.dtype)
    for pair in T.unroll(logits.shape[0] // 8):
        key = first_key + pair * 16 + lane // 16 * 8 + lane % 8
        load_matrices(b[0], keys[stage, key, channel + lane // 8 % 2 * 8])
        for half in T.unroll(2):
            step(logits, pair * 8 + half * 4, q, q_at, b, half * 4)


@T.macro
def add_values(
    result: T.Buffer,
    weights: T.Buffer,
    values: T.Buffer,
    stage: T.PrimExpr,
    channel: T.PrimExpr,
    lane: T.PrimExpr,
) -> None:
    """Add the rows of ``values[stage]``, from ``channel`` on, times float32 ``weights``."""
    a, b = T.alloc_local((8,), values.dtype), T.alloc_local((8,), values.dtype)
    for rows in T.unroll(values.shape[1] // 16):
        for i in T.vectorized(8):
            a[i] = weights[rows * 8 + i]
        for pair in T.unroll(result.shape[0] // 8):
            load_matrices(
                b[0], values[stage, rows * 16 + lane % 16, channel + pair * 16 + lane // 16 * 8], True
            )
            for half in T.unroll(2):
                step(result, pair * 8 + half * 4, a, 0, b, half * 4)
