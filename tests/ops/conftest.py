from typing import NamedTuple

import pytest
import torch

from sparse_attn.ops.dispatch import has_nvcc


class Target(NamedTuple):
    device: str
    backend: str


needs_nvcc = pytest.mark.skipif(not has_nvcc(), reason="needs nvcc")
KERNELS = [
    pytest.param(Target("cuda", "auto"), marks=pytest.mark.gpu, id="auto"),
    pytest.param(Target("cuda", "portable"), marks=[pytest.mark.gpu, needs_nvcc], id="portable"),
]


@pytest.fixture(params=[pytest.param(Target("cpu", "reference"), id="reference"), *KERNELS])
def target(request):
    """Every backend, where the right answer is known without the reference."""
    return request.param


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param.backend


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
