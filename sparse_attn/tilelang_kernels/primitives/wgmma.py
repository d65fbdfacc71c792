"""Single WGMMA steps, for schedules that ``T.wgmma_gemm`` cannot express.

A step multiplies A [64, 32 bytes] by B into registers. Warp ``w`` of the warpgroup gets rows ``16 * w`` to
``16 * w + 15``, laid out as ``mma`` says. Operands in shared memory are swizzled, and stored as panels whose
rows are at most 128 bytes.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.mma import DTYPE_NAMES

STEP_BYTES = 32
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@T.macro
def describe(
    descriptor: T.Buffer, tile: T.Buffer, row_bytes: int, offset_bytes: T.PrimExpr, panel_bytes: int = 16
) -> None:
    """Point ``descriptor`` into a shared ``tile``. Only a B read across its rows needs ``panel_bytes``."""
    mode = _SWIZZLE_MODES[row_bytes]
    T.initialize_wgmma_descriptor(
        descriptor, tile.access_ptr("r"), mode, panel_bytes // 16, 8 * row_bytes // 16
    )
    T.increase_descriptor_offset(descriptor, offset_bytes)


def described(tile: T.Buffer, row_bytes: int, panel_bytes: int = 16) -> T.Buffer:
    """Return a descriptor of ``tile``. Make it outside loops: one made anew carries its spare bits along."""
    descriptor = T.alloc_wgmma_desc()
    describe(descriptor, tile, row_bytes, 0, panel_bytes)
    return descriptor


def step_bytes(step: T.PrimExpr, rows: int, row_bytes: int = 128) -> T.PrimExpr:
    """Where a step along the rows starts, in panels of ``rows`` rows."""
    steps = row_bytes // STEP_BYTES
    return step // steps * (rows * row_bytes) + step % steps * STEP_BYTES


def step_from_shared(
    result: T.Buffer,
    n: int,
    dtype: str,
    a: T.Buffer,
    a_bytes: T.PrimExpr,
    b: T.Buffer,
    b_bytes: T.PrimExpr,
    add: T.PrimExpr,
    across: bool = False,
) -> T.PrimExpr:
    """Start ``result = A B^T``, or ``+=`` if ``add``. Each operand is a descriptor and bytes past it.

    With ``across``, both 16-bit operands are read across their rows, which gives ``A^T B``.
    """
    name, shape = DTYPE_NAMES[dtype], f"m64n{n}k{32 if dtype == 'float8_e4m3fn' else 16}"
    operands = a.data, a_bytes // 16, b.data, b_bytes // 16, result.data, 0, T.Select(add, 1, 0)
    return T.ptx_wgmma_ss(T.float32, shape, not across, not across, name, name, "fp32", *operands, 1, 1)


def step_from_registers(
    result: T.Buffer,
    n: int,
    a: T.Buffer,
    a_at: T.PrimExpr,
    b: T.Buffer,
    b_bytes: T.PrimExpr,
    transpose: bool = True,
    add: T.PrimExpr = True,
) -> T.PrimExpr:
    """The same for the 16-bit A in ``a[a_at : a_at + 8]``; with B for B^T unless ``transpose``."""
    name = DTYPE_NAMES[str(a.dtype)]
    operands = a.data, a_at, b.data, b_bytes // 16, result.data, 0
    return T.ptx_wgmma_rs(
        T.float32, f"m64n{n}k16", transpose, name, name, "fp32", *operands, T.Select(add, 1, 0), 1, 1
    )


def fp8_step_from_registers(
    result: T.Buffer, a: T.Buffer, a_at: T.PrimExpr, b: T.Buffer, b_bytes: T.PrimExpr, add: T.PrimExpr
) -> T.PrimExpr:
    """The same for the FP8 A in the words ``a[a_at : a_at + 4]``. A word of ``result`` holds two float16."""
    operands = a.data, a_at, b.data, b_bytes // 16, result.data, 0, T.Select(add, 1, 0)
    return T.ptx_wgmma_rs(
        T.float16, f"m64n{4 * result.shape[0]}k32", True, "e4m3", "e4m3", "fp16", *operands, 1, 1
    )


@T.macro
def begin(result: T.Buffer) -> None:
    """Call before a run of steps into ``result``; ``T.warpgroup_commit_batch()`` ends the run."""
    T.warpgroup_fence_operand(result, num_regs=result.shape[0])
    T.warpgroup_arrive()


@T.macro
def wait(result: T.Buffer, pending: int = 0) -> None:
    """Wait for ``result``, which all but the last ``pending`` runs complete."""
    T.wait_wgmma(pending)
    T.warpgroup_fence_operand(result, num_regs=result.shape[0])
