"""What the card reaches on the simplest jobs: the roofline that kernels are held against."""

import torch

from bench.case import OURS, Options, Results
from bench.sources import normal
from bench.timing import Captured, Run, median_microseconds
from sparse_attn.layout import FP8

SIDE = 8192
READ_BYTES = 8 << 30


def measure(options: Options) -> Results:
    """Return the work done in a microsecond, for each kind of work that a contest can state."""
    with options.device:
        a, b, one = normal(SIDE, SIDE), normal(SIDE, SIDE), torch.ones(())
    a8, b8 = a.to(FP8), b.to(FP8)
    rates = {
        "flops": _rate(2 * SIDE**3, lambda: (a @ b.T,)),
        "fp8_flops": _rate(
            2 * SIDE**3,
            lambda: (torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype, use_fast_accum=True),),
        ),
        "bytes": bandwidth(options.device),
    }
    return {OURS: {f"{work}_per_us": rate for work, rate in rates.items()}}


def bandwidth(device: torch.device) -> float:
    values = torch.rand(READ_BYTES // 4, device=device)
    return _rate(READ_BYTES, lambda: (values.sum(),))


def _rate(work: int, run: Run) -> float:
    return round(work / median_microseconds({OURS: Captured(run)})[OURS], 1)
