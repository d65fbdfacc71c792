import os
import sys

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():  # before Triton and the package are imported
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="run the first CPU case of each test that is not slow"
    )


def first_quick_cases(items):
    cases = {}
    for item in items:
        if not item.get_closest_marker("gpu") and not item.get_closest_marker("slow"):
            cases.setdefault((item.parent, item.originalname), item)
    return list(cases.values())


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        kept = first_quick_cases(items)
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _forget_accelerate():
    """It keeps one precision for a whole process, and ``Trainer`` sets that in the environment too."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else ["cpu"]
)
def triton_device(request):
    """Where Triton's kernels run: on the GPU, or without one in the interpreter."""
    pytest.importorskip("triton")
    if request.param == "cuda":
        yield torch.device("cuda")
        return
    from tests.triton.interpreter import mended

    with mended():
        yield torch.device("cpu")


@pytest.fixture
def tilelang_backend():
    """For a test of TileLang's own kernels through ``backend="auto"``."""
    from sparse_attn import ops

    if ops.resolve_backend("cuda") == "triton":
        pytest.skip("needs TileLang's kernels")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
