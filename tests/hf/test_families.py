"""Every served family on a small random config: against stock, and against attention under a dense mask."""

import copy

import pytest
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    StaticCache,
)

from sparse_attn import ops, sparsify, unsparsify
from sparse_attn.gates import MLPGate
from sparse_attn.hf import CACHE_KEYWORD, describe
from sparse_attn.hf.capture import capture

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2560,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Every expert runs for every token, so that rounding cannot flip a routing decision.
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = MOE | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
MLA = ROUTED | {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": None,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
INDEXED = MLA | {"index_n_heads": 16, "index_topk": 512}
TEXT = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": MOE | {"num_local_experts": 2},
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": MOE | {"num_experts": 2},
    "glm4": {},
    "glm4_moe": ROUTED,
    "phi3": {"hidden_size": 192, "num_attention_heads": 2, "head_dim": 96, "sliding_window": 262144},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "olmo3": SLIDING,
    "granite": {"attention_multiplier": 0.3, "embedding_multiplier": 2.0},
    "ernie4_5": {},
    "ernie4_5_moe": {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": 16},
    "minimax_m2": MOE | {"num_local_experts": 2},
    "seed_oss": {},
    "stablelm": {"hidden_size": 256},  # whose layers drop their keywords
    "gemma2": SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3_text": SLIDING | {"query_pre_attn_scalar": 96},
    "gpt_oss": SLIDING | MOE | {"num_local_experts": 2},
    "qwen3_next": HYBRID | MOE | {"num_experts": 2, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": HYBRID,
    "deepseek_v2": MLA | {"first_k_dense_replace": 2},
    "deepseek_v3": MLA,
    "glm4_moe_lite": MLA,
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
WRAPPERS = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": VISION | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "llava": (
        "llama",
        {"vision_config": VISION | {"image_size": 8, "patch_size": 4}, "image_token_index": 0},
    ),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_VISION}),
    "kimi_k25": ("deepseek_v3", {"vision_config": VISION}),
}
every_family = pytest.mark.parametrize("name", [*TEXT, *WRAPPERS])


def make(name, device="cpu", **fields):
    """A seeded float32 model with eager attention, which honours soft caps and sinks."""
    text, wrapper = WRAPPERS.get(name, (name, None))
    values = {
        key: value
        for key, value in (SMALL | TEXT.get(text, {}) | fields).items()
        if value is not None or key != "head_dim"
    }
    config, auto = AutoConfig.for_model(text, **values), AutoModelForCausalLM
    if wrapper is not None:
        config, auto = AutoConfig.for_model(name, text_config=config, **wrapper), AutoModelForImageTextToText
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="batched_mm")
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "sinks" in key:
            weight.copy_(2 + noise)
        elif weight.ndim > 1:
            weight.copy_(noise * (0.15 if "embed_tokens" in key else weight.shape[-1] ** -0.5))
    model.generation_config.update(eos_token_id=None, pad_token_id=0, cache_implementation=None)
    return model.to(device).eval()


def with_budget(model, budget):
    spec = describe(model)
    if spec.target == "indexer":
        return sparsify(model, budget=budget)
    torch.manual_seed(0)
    return sparsify(model, gate=MLPGate(spec, block_size=16, dense_layers=()), budget=budget)


def assert_near(actual, expected):
    """On CUDA attention is in bfloat16."""
    assert actual.isfinite().all()
    assert (actual - expected).abs().max() <= (0.03 if actual.is_cuda else 1e-4) * expected.abs().max()


@every_family
def test_a_budget_that_covers_the_context_gives_the_stock_results(tokens, device, name):
    stock, ids = make(name, device), tokens(2, 70, device)
    model, mask = with_budget(copy.deepcopy(stock), 512), torch.ones_like(ids)
    mask[0, :9] = 0
    assert_near(model(ids).logits, stock(ids).logits)
    padded = [one(ids, attention_mask=mask).logits[mask.bool()] for one in (model, stock)]
    assert_near(*padded)

    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected = stock.generate(ids, attention_mask=mask, **options)
    for cache in ({}, {CACHE_KEYWORD: StaticCache(model.config, 80)}):
        found = model.generate(ids, attention_mask=mask, **options, **cache)
        # Rounding on CUDA may change which token wins, and the texts then part for good.
        together = (found.sequences == expected.sequences)[:, 69:-1].cummin(1).values
        assert_near(torch.stack(found.logits, 1)[together], torch.stack(expected.logits, 1)[together])
        assert together[:, 1].any() if ids.is_cuda else torch.equal(found.sequences, expected.sequences)

    assert torch.equal(unsparsify(model)(ids).logits, stock(ids).logits)
    assert model.config.get_text_config()._attn_implementation == "eager"


@pytest.fixture
def selections(monkeypatch):
    """For each call of attention in one plain row, bool [lists, seq, seq]: what the ops were told to read."""
    masks, sparse_mla, block_sparse = [], ops.sparse_mla, ops.block_sparse_attention

    def by_token(q, kv, indices, *args, **options):
        masks.append((indices[..., None] == torch.arange(len(q), device=q.device)).any(1)[None])
        return sparse_mla(q, kv, indices, *args, **options)

    def by_block(q, keys, values, blocks, size, **options):
        block = torch.arange(len(q), device=q.device) // size
        listed = block.expand(len(q), 1, -1) if blocks is None else blocks
        masks.append((listed[..., None] == block).any(2).transpose(0, 1))
        return block_sparse(q, keys, values, blocks, size, **options)

    monkeypatch.setattr("sparse_attn.modules.mla.DENSE_FROM", 10**6)
    monkeypatch.setattr(ops, "sparse_mla", by_token)
    monkeypatch.setattr(ops, "block_sparse_attention", by_block)
    return masks


@every_family
def test_a_smaller_budget_gives_attention_under_that_mask(tokens, selections, device, name):
    stock, ids = make(name, device), tokens(1, 300, device)
    dense = stock(ids).logits
    found = with_budget(copy.deepcopy(stock), 208)(ids, use_cache=False).logits

    def masked(module, q, k, v, _, scaling, sliding_window=None, softcap=None, s_aux=None, **rest):
        selected, causal = selections.pop(0), torch.ones(300, 300, dtype=torch.bool, device=device).tril()
        seen = (
            causal.triu(1 - sliding_window) if sliding_window and sliding_window < 300 else causal & selected
        )
        k, v = (heads[0].double().repeat_interleave(q.shape[1] // heads.shape[1], 0) for heads in (k, v))
        logits = q[0].double() @ k.mT * scaling
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        seen = seen.view(-1, 300, 300)
        weights = logits.exp() * seen.repeat_interleave(len(k) // len(seen), 0)
        total = weights.sum(2, keepdim=True) + (0 if s_aux is None else s_aux.exp()[:, None, None])
        return (weights / total @ v).transpose(0, 1)[None].float(), None

    AttentionInterface.register("masked", masked)
    AttentionMaskInterface.register("masked", AttentionMaskInterface()["eager"])
    stock.config.get_text_config()._attn_implementation = "masked"
    with pytest.MonkeyPatch.context() as patch:
        for module in stock.modules():
            if getattr(module, "indexer", None):  # the mask says what it would
                patch.setattr(module.indexer, "forward", lambda *_, **__: torch.zeros_like(ids)[..., None])
        assert_near(found, stock(ids, use_cache=False).logits)
    assert not selections and (found - dense)[:, 260:].abs().max() > 1e-3 * dense.abs().max()


@every_family
def test_the_teacher_of_a_gate_sees_its_layers(tokens, name):
    model, ids, rows = make(name), tokens(1, 40)[0], torch.tensor([3, 39])
    spec = describe(model)
    seen = capture(sparsify(model) if spec.target == "indexer" else model, ids, rows, spec.layers)
    for q, keys, _ in seen.values():
        assert (q.shape, keys.shape) == ((2, spec.heads, spec.head_dim), (40, spec.groups, spec.head_dim))
    assert tuple(seen) == spec.layers
