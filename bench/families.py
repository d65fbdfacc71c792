"""The attention of each natively sparse family at its default size, in prefill: time and working memory.

The rest of a decoder layer is left out. Both sides run inside the stock decoder, which makes masks and RoPE.
"""

import copy
from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, DynamicCache

from bench.case import OURS, K, Options, Results
from sparse_attn import sparsify
from sparse_attn.evals.cost import Cost, measure
from sparse_attn.hf import CACHE_KEYWORD, cache_bytes
from sparse_attn.hf.families import family_of

STEP = K  # of the search for the stock layer's longest prompt
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
DENSE_MLP = {"mlp_layer_types": ["dense"], "intermediate_size": 8}
# A model must have a layer with an indexer, so the other kinds of layer are measured behind one.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "hy_v4": ("hy_v4", DENSE_MLP | {"hc_mult": 1}),
    "axk2": ("axk2", DENSE_MLP),
    "dots3_note": ("dots3_note_text", DENSE_MLP),
    "dots3_note with a window": (
        "dots3_note_text",
        DENSE_MLP
        | {"layer_types": ["indexed_attention", "sliding_attention"], "mlp_layer_types": ["dense"] * 2},
    ),
    "mistral_large4": ("mistral_large4_text", DENSE_MLP),
    "glm5_next": ("glm5_next_text", DENSE_MLP | {"hc_mult": 1, "layer_types": ["full_attention"]}),
    # Its config has no default indexer. This is the released model's.
    "qwen4_exp": (
        "qwen4_exp_text",
        {"layer_types": ["full_attention"], "mlp_layer_types": ["sparse"], "hc_count": 2, "hc_lowrank": 8}
        | {"num_experts": 1, "num_experts_per_tok": 1, "indexer_n_heads": 4, "indexer_kv_heads": 1}
        | {"indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}},
    ),
    "minimax_m3_vl": (
        "minimax_m3_vl_text",
        DENSE_MLP | {"dense_intermediate_size": 8, "sparse_attention_config": {"sparse_attention_freq": [1]}},
    ),
    "kolibri1_1": ("kolibri1_1", DENSE_MLP | {"layer_types": ["indexed_attention"]}),
    **{
        title: (
            "deepseek_v4",
            {"hc_mult": 1, "layer_types": types, "mlp_layer_types": ["moe"] * len(types)}
            | {"n_routed_experts": 1, "moe_intermediate_size": 8},
        )
        for title, types in (
            ("deepseek_v4", [SPARSE]),
            ("deepseek_v4 with heavy compression", [SPARSE, HEAVY]),
        )
    },
}


class OnlyAttention(nn.Module):
    """A decoder layer without its norms, residuals and MLP."""

    def __init__(self, attention: Any, returns_indices: bool) -> None:
        super().__init__()
        self.self_attn, self.returns_indices = attention, returns_indices

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None, **arguments: Any) -> Any:
        x = hidden_states.flatten(2)[..., : self.self_attn.config.hidden_size]  # the first residual stream
        y = self.self_attn(hidden_states=x, **arguments)[0]
        return (y, None) if self.returns_indices else y


def prefill(options: Options, *, family: str, tokens: int, stock_up_to: int = 64 * K) -> Results:
    """Ours at ``tokens``, and both at the longest length that the stock model has the memory for."""
    stock = attention_only(family, options.device)
    model = sparsify(copy.deepcopy(stock), backend=options.backend)
    results = {OURS: figures(tokens, prefill_cost(model, tokens))}
    if stock_up_to:
        longest, cost = longest_cost(stock, stock_up_to)
        results[f"{OURS}, as long as stock"] = figures(longest, prefill_cost(model, longest))
        results["transformers"] = figures(longest, cost)
    return results


def longest_cost(model: Any, up_to: int) -> tuple[int, Cost]:
    """Find the longest prompt that fits. Two short ones give a parabola of memory, and so a first guess."""
    small, large = (prefill_cost(model, steps * STEP, rounds=1).peak_bytes for steps in (3, 6))
    guess = up_to // STEP
    if small is not None and large is not None:
        square = (large - 2 * small) / 18
        room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        guess = max(1, sum(square * n * (n - 3) + small * n / 3 < room for n in range(1, guess + 1)))
    costs: dict[int, Cost | None] = {}
    while 0 < guess * STEP <= up_to and guess not in costs:
        costs[guess] = None
        with suppress(torch.OutOfMemoryError):
            costs[guess] = prefill_cost(model, guess * STEP)
        torch.cuda.empty_cache()
        guess += 1 if costs[guess] else -1
    return max(((steps * STEP, cost) for steps, cost in costs.items() if cost), key=itemgetter(0))


def figures(tokens: int, cost: Cost) -> dict[str, Any]:
    return {"tokens": tokens, "ms": round(1e3 * cost.seconds, 2), "working_bytes": cost.peak_bytes}


def attention_only(family: str, device: torch.device) -> Any:
    kind, fields = MODELS[family]
    if kind not in CONFIG_MAPPING:
        raise ValueError(f"this release of transformers has no {kind}")
    layers = len(fields["mlp_layer_types"])
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = AutoConfig.for_model(
        kind, vocab_size=8, num_hidden_layers=layers, **ids, **copy.deepcopy(fields)
    )
    with device:
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    returns_indices = family_of(model).outputs == 3  # type: ignore[union-attr]
    model.layers = nn.ModuleList(OnlyAttention(layer.self_attn, returns_indices) for layer in model.layers)
    model.norm = model.hc_head = model.hyper_connection_mixer = nn.Identity()
    return model


@torch.no_grad()
def prefill_cost(model: Any, tokens: int, rounds: int = 2) -> Cost:
    """The peak leaves out the weights, the input, the output and the cache."""
    x = torch.randn(1, tokens, model.config.hidden_size, dtype=torch.bfloat16, device=model.device)
    for _ in range(rounds):  # the first round compiles the kernels
        cache, y = DynamicCache(config=model.config), None
        with measure(x.device) as cost:
            y = model(inputs_embeds=x, use_cache=True, **{CACHE_KEYWORD: cache}).last_hidden_state
    return cost.beyond(y.nbytes + cache_bytes(cache))  # type: ignore[union-attr]
