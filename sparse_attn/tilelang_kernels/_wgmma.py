"""Single WGMMA steps, for schedules that ``T.wgmma_gemm`` cannot express.

A step multiplies A [64, 32 bytes] by B [n, 32 bytes], both along their rows, into float32 registers.
Thread ``t`` of the warpgroup gets rows ``t // 32 * 16 + t % 32 // 4`` and that plus 8, and of every
8 columns the pair at ``t % 4 * 2``: its accumulator ``4 * j + 2 * r + e`` is element ``e`` of the pair
in column group ``j``, in row ``r``.
"""

import tilelang.language as T

STEP_BYTES = 32
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_OPERANDS = {"bfloat16": ("k16", "bf16"), "float8_e4m3fn": ("k32", "e4m3")}


@T.macro
def describe(descriptor: T.Buffer, tile: T.Buffer, row_bytes: int, offset_bytes: T.PrimExpr) -> None:
    """Point ``descriptor`` into a shared ``tile`` that is swizzled in rows of ``row_bytes``."""
    T.initialize_wgmma_descriptor(
        descriptor, tile.access_ptr("r"), _SWIZZLE_MODES[row_bytes], 1, 8 * row_bytes // 16
    )
    T.increase_descriptor_offset(descriptor, offset_bytes)


def step_from_shared(
    result: T.Buffer,
    n: int,
    dtype: str,
    a: T.Buffer,
    a_bytes: T.PrimExpr,
    b: T.Buffer,
    b_bytes: T.PrimExpr,
    add: T.PrimExpr,
) -> T.PrimExpr:
    """Start ``result = A B^T``, or ``+=`` if ``add``. Each operand is a descriptor and bytes past it."""
    depth, name = _OPERANDS[dtype]
    operands = a.data, a_bytes // 16, b.data, b_bytes // 16, result.data, 0
    return T.ptx_wgmma_ss(T.float32, f"m64n{n}{depth}", True, True, name, name, "fp32", *operands, add, 1, 1)


def step_from_registers(
    result: T.Buffer, n: int, a: T.Buffer, a_first: T.PrimExpr, b: T.Buffer, b_bytes: T.PrimExpr
) -> T.PrimExpr:
    """Start ``result += A B^T`` for a bfloat16 A that ``ldmatrix`` left in ``a[a_first : a_first + 8]``."""
    operands = a.data, a_first, b.data, b_bytes // 16, result.data, 0
    return T.ptx_wgmma_rs(T.float32, f"m64n{n}k16", True, "bf16", "bf16", "fp32", *operands, 1, 1, 1)
