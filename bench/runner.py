"""Running cases in a worker process, which is replaced when a kernel fault ruins its CUDA context."""

import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from bench.case import OURS, Case, Options, Results
from bench.contest import failure


def run_cases(cases: Iterable[Case], options: Options) -> Iterator[Results]:
    """Yield the results of each case in turn, whatever became of the one before."""
    worker = _new_worker()
    try:
        for case in cases:
            try:
                results = worker.submit(_run_case, case, options).result()
            except Exception as error:
                results = {OURS: failure(error)}
                worker.shutdown()
                worker = _new_worker()
            yield results
    finally:
        worker.shutdown(cancel_futures=True)


def _new_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def _run_case(case: Case, options: Options) -> Results:
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            results = case.measure(options, **case.params)
    except Exception as error:
        results = {OURS: failure(error)}
    if options.device.type == "cuda":
        torch.cuda.synchronize()  # raises after a fault, and so retires this worker
        torch.cuda.empty_cache()
    return results
