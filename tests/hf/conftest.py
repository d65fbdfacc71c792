import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sparse_attn import ops

VOCABULARY = 96
KEPT = 32  # channels of the residual stream that no layer writes

# The latent, the index heads and both head counts are the example model's, so they cost no further compile.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "index_n_heads": 16,
    "index_topk": 4,
    "max_position_embeddings": 2560,
    "pad_token_id": 0,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64, "mscale": 1.0}
FAMILIES = {
    "deepseek_v32": {
        "num_hidden_layers": 2,
        "mlp_layer_types": ["dense", "sparse"],
        "rope_parameters": YARN | {"rope_theta": 10000.0, "mscale_all_dim": 1.0},
    },
    "glm_moe_dsa": {
        "num_hidden_layers": 4,
        "mlp_layer_types": ["dense"] * 4,
        "indexer_types": ["full", "full", "shared", "shared"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    },
}
DENSE_MLA = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "rope_parameters": FAMILIES["deepseek_v32"]["rope_parameters"],
}
GQA = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
WITHOUT_INDEXER = {
    "deepseek_v2": DENSE_MLA | {"q_lora_rank": None},
    "deepseek_v3": DENSE_MLA,
    "llama": GQA,
    "mistral": GQA | {"sliding_window": None},
    "qwen2": GQA,
    "qwen3": GQA,
}


@pytest.fixture(autouse=True)
def _lazy_kernels(monkeypatch):
    """A test compiles only the kernels that it launches, and not all that its model could."""
    monkeypatch.setattr("sparse_attn.hf.forward.build_kernels", lambda *_: None)


@pytest.fixture(params=list(FAMILIES))
def family(request):
    return request.param


@pytest.fixture(params=[*FAMILIES, *WITHOUT_INDEXER])
def architecture(request):
    return request.param


@pytest.fixture
def make_model():
    """Seeded float32 stock models with logits of about unit size.

    Indexers read only channels that no layer writes. So picks differ from layer to layer, but rounding in
    one layer's attention cannot flip a near-tie in the next, and two runs can be compared closely.
    """

    def make(family="deepseek_v32", device="cpu", **fields):
        config = AutoConfig.for_model(family, **SMALL | (FAMILIES | WITHOUT_INDEXER)[family] | fields)
        model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        generator = torch.Generator().manual_seed(0)
        for name, weight in model.requires_grad_(False).named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(noise * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1 + noise / 4)
            if "embed_tokens" in name:
                weight.copy_(noise)
            elif "o_proj" in name or "down_proj" in name:
                weight.transpose(0, max(0, weight.ndim - 2))[:KEPT] = 0
            elif name.endswith(("q_a_proj.weight", "wk.weight", "weights_proj.weight")):
                weight[:, KEPT:] = 0
        return model.to(device).eval()

    return make


@pytest.fixture
def tokens():
    """Random ids. None repeats within 95 tokens of a row, and none is the padding id."""

    def draw(batch, seq, device="cpu", seed=1):
        generator = torch.Generator().manual_seed(seed)
        order = torch.rand(batch, seq // (VOCABULARY - 1) + 1, VOCABULARY - 1, generator=generator).argsort()
        return (order.flatten(1)[:, :seq] + 1).to(device)

    return draw


@pytest.fixture
def assert_same():
    """On CUDA each layer attends in bfloat16, and that rounding moves a logit by about 0.02."""

    def check(actual, expected):
        torch.testing.assert_close(actual, expected, atol=0.08 if actual.is_cuda else 2e-4, rtol=0)

    return check


@pytest.fixture
def attended(monkeypatch):
    """The indices of each call to attention. With one row in the batch they number its real tokens."""
    seen, sparse_mla = [], ops.sparse_mla

    def spy(q, kv, indices, *args, **kwargs):
        seen.append(indices)
        return sparse_mla(q, kv, indices, *args, **kwargs)

    monkeypatch.setattr(ops, "sparse_mla", spy)
    return seen
