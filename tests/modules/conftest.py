import pytest
import torch

from sparse_attn import SparseMLA, SparseMLAConfig

# The latent, the index heads and both head counts are the example model's, so they cost no further compile.
SMALL = {
    "hidden_size": 64,
    "num_attention_heads": 8,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "index_n_heads": 16,
    "index_topk": 4,
}


@pytest.fixture
def make_layer():
    """Seeded float32 layers whose activations are all of about unit size."""

    def make(device="cpu", seed=0, **fields):
        layer = SparseMLA(SparseMLAConfig(**SMALL | fields))
        generator = torch.Generator().manual_seed(seed)
        for weight in layer.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = noise * weight.shape[1] ** -0.5 if weight.ndim == 2 else 1 + noise / 4
        return layer.to(device).requires_grad_(False)

    return make


@pytest.fixture
def states():
    def draw(batch, seq, device="cpu", width=64, seed=1):
        return torch.randn(batch, seq, width, generator=torch.Generator().manual_seed(seed)).to(device)

    return draw


@pytest.fixture
def assert_same():
    """On CUDA attention is bfloat16, and that rounding moves an output by up to about 0.015."""

    def check(actual, expected):
        tolerance = 0.04 if actual.is_cuda else 1e-4
        torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=0)

    return check
