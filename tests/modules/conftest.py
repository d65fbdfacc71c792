import pytest
import torch

from sparse_attn import SparseGQA, SparseGQAConfig, SparseMLA, SparseMLAConfig
from sparse_attn.gates import GateSpec, MLPGate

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
GQA = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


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


@pytest.fixture
def make_gated(make_layer):
    """Seeded float32 layers with a random gate."""

    def make(target="gqa", device="cpu", selection=208, kind=MLPGate, block_size=16, **fields):
        torch.manual_seed(0)
        if target == "gqa":
            plain = SparseGQA(SparseGQAConfig(**GQA | fields))
            for weight in plain.parameters():
                weight.data = torch.randn_like(weight) * weight.shape[1] ** -0.5
        else:
            plain = make_layer(index_topk=None if target == "mla" else 32, **fields)
        gate = kind(GateSpec.of(plain.config), block_size=block_size)
        for weight in gate.parameters():
            weight.data += torch.randn_like(weight) * 0.03
        layer = type(plain)(plain.config, gate=gate, selection=selection)
        layer.load_state_dict(plain.state_dict())
        return layer.to(device).requires_grad_(False)

    return make


@pytest.fixture
def assert_agree(assert_same):
    """For runs of other shapes. On CUDA their sums round otherwise, which can flip a selection's near tie.

    Such a token must be what ``expected_of(x)`` gives once noise of rounding's size has flipped it too.
    """

    def check(actual, expected_of, x):
        expected, generator = expected_of(x), torch.Generator().manual_seed(0)
        for size in torch.logspace(-6, -2.5, 48 if actual.is_cuda else 0):
            wrong = (actual - expected).abs().amax(-1, keepdim=True) > 0.04
            if wrong.any():
                noise = size * torch.randn(x.shape, generator=generator)
                expected = expected_of(x + noise.to(x.device)).where(wrong, expected)
        assert_same(actual, expected)

    return check
