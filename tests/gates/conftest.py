import pytest
import torch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def scramble():
    """Stand in for training: give every weight a random value that bfloat16 holds exactly."""

    def apply(gate):
        for weight in gate.parameters():
            weight.data = (torch.randn_like(weight) * 0.1).bfloat16().float()
        return gate

    return apply
