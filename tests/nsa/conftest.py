import pytest
import torch

from sparse_attn import NativeSparseAttention, NSAConfig

SMALL = {
    "hidden_size": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "compress_size": 8,
    "compress_stride": 4,
    "block_size": 16,
    "block_count": 5,
    "window_size": 21,
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def make_layer():
    """Float64 layers whose activations are all of about unit size."""

    def make(**fields):
        layer = NativeSparseAttention(NSAConfig(**SMALL | fields)).double()
        for weight in layer.parameters():
            weight.data = torch.randn_like(weight) * weight.shape[-1] ** -0.5
        return layer

    return make
