"""Choosing a backend, and registering kernel launchers with ``torch.library``."""

import functools
import importlib.metadata
import importlib.util
import inspect
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

BACKENDS = ("auto", "hopper", "portable", "triton", "reference")
USE_REFERENCE = 'pass backend="reference" for the slow PyTorch path'


def has_nvcc() -> bool:
    """Whether TileLang is installed and will find its compiler. Importing it to ask would take seconds."""
    if importlib.util.find_spec("tilelang") is None:
        return False
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return os.path.exists(f"{home}/bin/nvcc")
    installed = shutil.which("nvcc") or any(importlib.metadata.distributions(name="nvidia-cuda-nvcc"))
    return bool(installed) or os.path.exists("/usr/local/cuda/bin/nvcc")


# Read once, so that a traced or captured step cannot disagree with an eager one.
_SWITCH = os.environ.get("SPARSE_ATTN_BACKEND") or "auto"
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs kernels on the CPU, in NumPy
_HAS_NVCC = has_nvcc()

_LIBRARY = torch.library.Library("sparse_attn", "DEF")


class KernelOp(NamedTuple):
    """What runs an op on a GPU: see ``kernel_op``."""

    name: str
    module: str
    allocate: Callable[..., Any]

    def launcher(self) -> Callable[..., None]:
        return getattr(importlib.import_module(f"sparse_attn.{self.module}"), self.name)

    def run(self, *args: Any) -> Any:
        results = self.allocate(*args)
        tensors = results if isinstance(results, tuple) else () if results is None else (results,)
        first = (*tensors, *args)[0]
        if first.numel():  # an empty grid is a launch error
            with torch.cuda.device(first.get_device()):
                self.launcher()(*args, *tensors)
        return results


class TritonOp(KernelOp):
    """The same op on Triton's kernels. Its launcher lacks ``hopper``, which chooses among TileLang's."""

    def launcher(self) -> Callable[..., None]:
        return _without_hopper(self)


@functools.cache
def _without_hopper(op: KernelOp) -> Callable[..., None]:
    launcher, names = KernelOp.launcher(op), list(inspect.signature(op.allocate).parameters)
    if "hopper" not in names:
        return launcher
    at = names.index("hopper")
    return lambda *args: launcher(*args[:at], *args[at + 1 :])


KERNEL_OPS: dict[str, KernelOp] = {}
TRITON_OPS: dict[str, TritonOp] = {}
_SCORING_OPS = ("index_scores", "select_tokens")  # which have no portable kernel of TileLang's


class LaunchOnMeta(TorchDispatchMode):
    """Runs Triton's launchers for meta tensors too, which would else get the reference or fake kernels.

    It runs those of the ops for which a resolved ``backend`` launches a kernel of Triton's.
    """

    active = False

    def __init__(self, backend: str = "triton") -> None:
        super().__init__()
        self.backend = backend

    def __enter__(self) -> Any:
        LaunchOnMeta.active = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        LaunchOnMeta.active = False
        super().__exit__(*error)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "sparse_attn" and name in KERNEL_OPS:
            if KERNEL_OPS[name].module.startswith("triton_kernels"):
                return KERNEL_OPS[name].run(*args)
            if self.backend == "triton" or (self.backend == "portable" and name in _SCORING_OPS):
                return TRITON_OPS[name].run(*args)
        return op(*args, **kwargs or {})


def backend_for(arch: str) -> str:
    """Return what ``backend="auto"`` means on a GPU that is named as for a compiler, such as ``sm_90a``."""
    if arch.startswith("gfx"):
        return "triton"
    return _fastest(arch == "sm_90a") if _switch() == "auto" else _SWITCH


def _switch() -> str:
    if _SWITCH not in ("auto", "portable", "triton"):
        raise ValueError(
            f'SPARSE_ATTN_BACKEND must be "auto", "portable" or "triton", got {_SWITCH!r}; '
            "unset it, and pass backend= for any other"
        )
    return _SWITCH


def resolve_backend(device: torch.device | str, backend: str = "auto") -> str:
    """Say which backend runs an op on a device.

    Args:
        device: Where the tensors are.
        backend: ``"auto"`` takes the reference on a CPU, and on a GPU the fastest kernels that work there.
            ``"triton"`` names those for NVIDIA GPUs from Ampere on and for AMD's. ``"hopper"`` and
            ``"portable"`` name TileLang's, which need ``nvcc``: for an H100 or H200, and for any of those
            NVIDIA GPUs. ``"reference"`` is plain PyTorch, on any device.

    Returns:
        ``"hopper"``, ``"portable"``, ``"triton"`` or ``"reference"``.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    device = torch.device(device)
    wanted = _switch() if backend == "auto" else backend
    if device.type == "meta" and LaunchOnMeta.active:
        return "triton"
    if backend == "reference" or (backend == "auto" and device.type in ("cpu", "meta")):
        return "reference"
    if backend == "triton" and (device.type == "meta" or (device.type == "cpu" and _INTERPRETED)):
        return "triton"
    if device.type != "cuda":
        raise ValueError(f"backend={backend!r} needs CUDA tensors, got {device}; {USE_REFERENCE}")
    if torch.version.hip:  # AMD's GPUs are "cuda" devices too, and gfx90a and gfx942 have major version 9
        if wanted in ("hopper", "portable"):
            raise ValueError(
                f"backend={wanted!r} needs an NVIDIA GPU, got a ROCm build of torch "
                f'(HIP {torch.version.hip}); pass backend="triton"'
            )
        return "triton"
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8 or (backend == "hopper" and gpu.major != 9):
        needed = "9.0" if backend == "hopper" else "8.0 or more"
        raise ValueError(
            f"backend={backend!r} needs compute capability {needed}, "
            f"got {gpu.major}.{gpu.minor} ({gpu.name}); {USE_REFERENCE}"
        )
    if wanted in ("hopper", "portable") and not _HAS_NVCC:
        raise ValueError(
            f'backend={wanted!r} needs TileLang and nvcc; install them, or pass backend="triton"'
        )
    return _fastest(gpu.major == 9) if wanted == "auto" else wanted


def _fastest(hopper: bool) -> str:
    return "triton" if not _HAS_NVCC else "hopper" if hopper else "portable"


def kernel_op(
    module: str, mutates: tuple[str, ...] = (), backward: Callable[..., Sequence[Tensor | None]] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function that allocates an op's results into that op.

    The decorated function gives the name, the schema and the fake kernel. The launcher of the same
    name in ``sparse_attn.<module>`` fills the results, which it takes as its last arguments. It is
    imported at first use, so that importing the package loads no compiler.

    The op has an overload for the Triton backend, which ``kernel_for`` finds. Its launcher has that name
    too, in ``triton_kernels.launchers``.

    ``backward`` takes the arguments, the results and the results' gradients, and for that overload
    ``backend="triton"``. It returns the gradients of the leading arguments.
    """

    def register(allocate: Callable[..., Any]) -> Callable[..., Any]:
        name = allocate.__name__.lstrip("_")
        KERNEL_OPS[name] = KernelOp(name, module, allocate)
        TRITON_OPS[name] = TritonOp(name, "triton_kernels.launchers", allocate)

        def refuse_backward(*_: Any) -> NoReturn:
            raise NotImplementedError(f"the {name} kernel has no backward pass; {USE_REFERENCE}")

        def define(overload: str, kernels: KernelOp, **options: str) -> None:
            _LIBRARY.define(overload + torch.library.infer_schema(allocate, mutates_args=mutates))
            for device in ("CUDA", "CPU") if _INTERPRETED else ("CUDA",):
                _LIBRARY.impl(overload, kernels.run, device)
            qualified = f"sparse_attn::{overload}"
            torch.library.register_fake(qualified, allocate, lib=_LIBRARY)
            if backward is not None:
                differentiate = functools.partial(_differentiate, functools.partial(backward, **options))
                torch.library.register_autograd(qualified, differentiate, setup_context=_keep, lib=_LIBRARY)
            elif not mutates:  # an op that changes its arguments cannot have a backward
                torch.library.register_autograd(qualified, refuse_backward, lib=_LIBRARY)

        define(name, KERNEL_OPS[name])
        define(f"{name}.triton", TRITON_OPS[name], backend="triton")
        return getattr(torch.ops.sparse_attn, name).default

    return register


def kernel_for(backend: str, op: Any) -> Callable[..., Any]:
    """Return the overload of ``op``, a ``kernel_op``, that runs on the kernels of a resolved ``backend``."""
    return op.overloadpacket.triton if backend == "triton" else op


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.constants = {at: value for at, value in enumerate(inputs) if not isinstance(value, Tensor)}
    ctx.save_for_backward(
        *(None if at in ctx.constants else value for at, value in enumerate(inputs)), *output
    )


def _differentiate(backward: Callable[..., Sequence[Tensor | None]], ctx: Any, *gradients: Tensor) -> Any:
    kept = [ctx.constants.get(at, value) for at, value in enumerate(ctx.saved_tensors)]
    leading = backward(*kept, *gradients)
    return *leading, *[None] * (len(ctx.needs_input_grad) - len(leading))
