"""What our kernels need of TileLang 0.1.16, for the 0.1.12 that vLLM and SGLang pin.

- Python loops and comprehensions in a kernel. The older builder knows only loops on the device, and takes
  every ``range`` for one. Ours accepts more, and traces whatever that one accepts to the same program.
- Empty tensors, which stand for absent arguments. The older compiler assumes that every size is positive, and
  so drops a kernel's test for one. That is corrected in our kernels alone.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import tilelang
import tilelang.language as T
from tilelang.language.eager import builder
from tvm import ir, tirx

_POSITIVE_SIZE = "Buffer shape should be greater than 0"  # how the compiler labels that assumption


class UnrollingBuilder(builder.Builder):
    """Repeats the body of a ``for`` over a tuple, a list or a ``zip`` while it traces, as 0.1.16 does."""

    def ctx_for(self, it: Any) -> Iterator[Any]:
        if isinstance(it, range):
            it = T.serial(it.start, it.stop, it.step)
        yield from it if isinstance(it, tuple | list | zip) else super().ctx_for(it)

    def override(self, name: str) -> Callable[..., Any]:
        return _range if name == "range" else super().override(name)

    def bind_immutable(self, name: str, value: Any) -> Any:
        """Each repeat binds the body's names anew, which needs no warning."""
        self.name_inside_frame.pop(name, None)
        return super().bind_immutable(name, value)

    def rval(self, name: str, value: Any) -> Any:
        """A Python integer has no scope on the device, even if its name has been a loop variable's there."""
        return value if isinstance(value, int) else super().rval(name, value)


def _range(*bounds: Any, **options: Any) -> Iterable[Any]:
    constant = not options and all(isinstance(bound, int) for bound in bounds)
    return range(*bounds) if constant else T.serial(*bounds, **options)


def _allow_empty(statement: tirx.AttrStmt) -> tirx.Stmt:
    """Turn the assumption ``0 < size`` into ``0 <= size``."""
    if not (isinstance(statement.node, tirx.LT) and _POSITIVE_SIZE in str(statement.value)):
        return statement
    relaxed = tirx.LE(statement.node.a, statement.node.b)
    return tirx.AttrStmt(relaxed, statement.attr_key, statement.value, statement.body)


def install(our_kernels: Container[str]) -> None:
    """Amend TileLang 0.1.12. ``our_kernels`` holds their names by the time that they are compiled."""
    inject_assumes = tilelang.transform.InjectAssumes

    @tirx.transform.prim_func_pass(opt_level=0)
    def allow_empty_tensors(program: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        if program.attrs.get("global_symbol") not in our_kernels:
            return program
        body = tirx.stmt_functor.ir_transform(program.body, None, _allow_empty, ["tirx.AttrStmt"])
        return program.with_body(body)

    builder.Builder = UnrollingBuilder
    tilelang.transform.InjectAssumes = lambda: ir.transform.Sequential(
        [inject_assumes(), allow_empty_tensors]
    )
