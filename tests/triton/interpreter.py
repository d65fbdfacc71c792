"""Triton's interpreter, made to compute as a GPU does.

By itself it truncates to bfloat16, multiplies bfloat16 as integers, reads FP8's NaN as a number, lets NaN win
every maximum, lacks some operators on constants, and on NumPy 2.4 takes no loop's bound from a tensor.
"""

import contextlib
import warnings
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}
FLOATS = NARROW | {"fp16": torch.float16, "fp32": torch.float32}


def convert(data, source, target, rounding=None):
    bits = torch.from_numpy(np.array(data).view(f"int{source.primitive_bitwidth}"))
    converted = bits.view(FLOATS[source.name]).float().to(FLOATS[target.name])
    return converted.view(getattr(torch, f"int{target.primitive_bitwidth}")).numpy()


def widened(handle):
    if handle.dtype.name not in NARROW:
        return handle
    return TensorHandle(convert(handle.data, handle.dtype, tl.float32).view(np.float32), tl.float32)


@contextlib.contextmanager
def mended():
    dot, patch_tensor = InterpreterBuilder.create_dot, interpreter._patch_lang_tensor

    binary = InterpreterBuilder.binary_op

    def typed_binary(builder, a, b, op):
        """It gives a comparison the type of its operands."""
        result = binary(builder, a, b, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda own: own.handle.data.item())

    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_quickly(function, *args, **kwargs):
        """It patches the whole language at every call of a function, which takes most of its time."""
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    quick = mock.patch.object(interpreter.InterpretedFunction, "__call__", call_quickly)
    builder = mock.patch.multiple(
        InterpreterBuilder,
        binary_op=typed_binary,
        create_dot=lambda own, a, b, *rest: dot(own, widened(a), widened(b), *rest),
        create_maxnumf=lambda own, a, b: own.binary_op(a, b, np.fmax),
        create_minnumf=lambda own, a, b: own.binary_op(a, b, np.fmin),
    )
    module = mock.patch.multiple(interpreter, _convert_float=convert, _patch_lang_tensor=patch_index)
    operators = mock.patch.multiple(
        tl.constexpr,
        create=True,
        __rmod__=lambda own, other: other % own.value,
        __rlshift__=lambda own, other: other << own.value,
    )
    fnuz = mock.patch.object(tl.float8e4b8, "to_ir", lambda builder: builder.get_fp8e4b8_ty())
    with builder, module, quick, operators, fnuz, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        yield
