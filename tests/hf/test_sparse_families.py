"""The natively sparse families on small random configs, in float32.

Stock transformers is the oracle: as it is at a full budget, and made to take our selections at a small one.
Every other way to bring the same tokens must then give the logits of that one plain pass.
"""

import copy
import inspect
import itertools
import warnings
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    StaticCache,
)

from sparse_attn import SequencePool, indexer_loss, ops, sparsify, unsparsify
from sparse_attn.families.selectors import BestBlocks
from sparse_attn.gates import MLPGate
from sparse_attn.hf import CACHE_KEYWORD, ModelRunner, cache_bytes, describe, dry_run, load_model
from sparse_attn.hf.capture import capture
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.models.kolibri1_1 import Shortlisted
from sparse_attn.hf.step import Step

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "index_n_heads": 16,
    "index_topk": 16,
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MLA = {"q_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 24, "mlp_layer_types": ["dense"] * 3}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 128.0, "original_max_position_embeddings": 64}
GQA = {"num_key_value_heads": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
QWEN = GQA | {
    "layer_types": ["full_attention"] * 2,
    "num_hidden_layers": 2,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
    "num_experts": 2,
    "hc_count": 2,
    "hc_lowrank": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
TEXT = {
    "qwen4_exp": QWEN,
    "minimax_m3_vl": GQA
    | {
        "sparse_attention_config": {"sparse_attention_freq": [1, 0, 1]},
        "mlp_layer_types": ["dense"] * 3,
        "dense_intermediate_size": 32,
        "index_n_heads": 2,
        "index_block_size": 16,
        "index_topk_blocks": 3,
        "rope_parameters": QWEN["rope_parameters"],
    },
    "kolibri1_1": GQA
    | {
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "layer_types": ["indexed_attention", "sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 0, 3],
        "index_layers": [0, 2],
        "mlp_only_layers": [0, 1, 2, 3],
        "mlp_only_intermediate_size": 32,
        "sliding_window": 24,
        "index_pool_size": 64,
        "index_num_heads": 8,
        "index_num_local_tokens": 16,
        "index_num_sink_tokens": 3,
    },
    "hy_v4": MLA | {"indexer_types": ["full", "full", "shared"], "hc_mult": 2},
    "axk2": MLA | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "dots3_note": MLA
    | {
        "layer_types": ["indexed_attention", "sliding_attention", "indexed_attention"],
        "sliding_window": 24,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 16,
        "swa_qk_nope_head_dim": 16,
        "swa_head_dim": 80,
        "swa_v_head_dim": 8,
    },
    "mistral_large4": {
        "qk_nope_head_dim": 16,
        "v_head_dim": 24,
        "num_hidden_layers": 5,
        "mlp_layer_types": ["dense"] * 5,
        "no_rope_layers": [1, 0, 1, 0, 1],
        "kv_source_layers": [0, 1, 0, 1, 4],
        "indexer_types": ["full", "full", "shared", "full", "shared"],
    },
    "glm5_next": MLA
    | {
        "layer_types": ["full_attention"] * 3,
        "indexer_types": ["full", "shared", "full"],
        "index_kpool": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "linear_num_heads": 2,
        "linear_head_dim": 16,
    },
    "deepseek_v4": {
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "layer_types": [
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "sliding_attention",
            "compressed_sparse_attention",
        ],
        "mlp_layer_types": ["moe"] * 4,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 70},
        "sliding_window": 12,
        "index_topk": 8,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
}
# On CUDA the latents and index keys have their default widths, for which there are kernels.
NARROW = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "index_head_dim": 64}
ON_CPU = {
    **{name: {"head_dim": 32, "indexer_head_dim": 64} for name in ("qwen4", "qwen4_moe", "qwen4_exp")},
    "minimax_m3_vl": {"head_dim": 32, "index_head_dim": 64},
    "kolibri1_1": {"head_dim": 32},
    "hy_v4": NARROW,
    "axk2": NARROW,
    "dots3_note": NARROW | {"swa_kv_lora_rank": 48},
    "mistral_large4": NARROW,
    "glm5_next": NARROW | {"qk_rope_head_dim": 0},
    "deepseek_v4": {"head_dim": 32, "partial_rotary_factor": 0.25, "index_head_dim": 64},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "glm5_next": {"vision_config": VISION | {"out_hidden_size": 64, "projection_intermediate_size": 16}},
    "mistral_large4": {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}},
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "indexer_types": ["full"] * 3,
    "index_kpool": 16,
    "index_topk": 32,
}
QWEN_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 1, "eos_token_id": 0}
WITH_GLM_HYBRID = [*((name, {}) for name in TEXT), ("glm5_next", HYBRID)]
VARIANTS = [
    *WITH_GLM_HYBRID,
    ("qwen4", QWEN_HYBRID | {"indexer_compress_ratio": 16, "indexer_budget": 32}),
    ("qwen4_moe", QWEN_HYBRID | NGRAMS),
]
EVERYTHING = 4096  # a budget that covers every context here
FULL = dict.fromkeys(["index_topk", "indexer_budget", "index_topk_blocks"], EVERYTHING)
FULL["index_pool_size"] = 2 * EVERYTHING
UNGATED = ("minimax_m3_vl", "kolibri1_1")  # whose indexers take no gate and no reuse
LENGTH = 150  # over two pages, and two of DeepSeek-V4's long groups
GREEDY = {"max_new_tokens": 7, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(params=list(TEXT))
def name(request):
    return request.param


def make(name, device="cpu", **fields):
    """A seeded stock model in which every weight matters."""
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {name}")
    kind = f"{name}_text" if f"{name}_text" in CONFIG_MAPPING else name
    widths = ON_CPU[name] if str(device) == "cpu" else {}
    config = AutoConfig.for_model(kind, **copy.deepcopy(SMALL | TEXT.get(name, QWEN) | widths | fields))
    auto = AutoModelForImageTextToText if name in WRAPPERS else AutoModelForCausalLM
    if name in WRAPPERS:
        config = AutoConfig.for_model(name, text_config=config, **copy.deepcopy(WRAPPERS[name]))
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="batched_mm")
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if key.endswith(("sinks", "position_bias", "_ape", "embed_tokens.weight")):
            weight.copy_(noise)
        elif weight.ndim > 1:
            weight.copy_(noise * weight.shape[-1] ** -0.5)
        elif "softmax_scaling" in key:
            weight.copy_(0.2 + noise / 10)
        else:
            weight.add_(noise / 5)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, cache_implementation=None)
    if name == "kolibri1_1" and str(device) == "cpu":  # or a rounding error could move a value in NVFP4
        model.double()
    return model.to(device).eval()


def steady(name, device, **fields):
    """A sparsified model. In float64, no rounding that depends on a call's shape can flip a near tie."""
    return sparsify(
        make(name, device, **fields).to(torch.float32 if device.type == "cuda" else torch.float64)
    )


def assert_near(actual, expected):
    """On CUDA attention is in bfloat16, and its rounding may flip near ties in the next layer's selection."""
    assert actual.shape == expected.shape and actual.isfinite().all()
    errors = (actual - expected).abs().amax(-1) / expected.abs().max()
    assert errors.quantile(0.5) < 0.03 if actual.is_cuda else errors.max() < 1e-4


def cached(model, ids, cache, **arguments):
    return model(ids, use_cache=True, **{CACHE_KEYWORD: cache}, **arguments).logits


class Imposed(TorchFunctionMode):
    """Replaces each top-k in a stock indexer by ours, and measures how much worse that is by its scores."""

    def __init__(self):
        super().__init__()
        self.selections, self.regrets = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.Tensor.topk, torch.Tensor.sort):
            return result
        scores, ours = args[0], self.selections.pop(0).long()
        if scores.ndim < ours.ndim:  # the oldest Qwen4 ranks alone each query that has a key
            ours, *self.selections[:0] = ours[ours[:, 0] >= 0]
        valid = scores > -1e30
        chosen = (
            (ours[..., None] == torch.arange(scores.shape[-1], device=ours.device)).any(-2).view_as(scores)
        )
        count, k = chosen.sum(-1), ours.shape[-1]
        assert not (chosen & ~valid).any() and torch.equal(count, valid.sum(-1).clamp(max=k))
        finite = valid & scores.isfinite()
        spread = scores[finite].square().mean().sqrt()
        gap = scores.where(~chosen, -torch.inf).amax(-1) - scores.where(chosen, torch.inf).amin(-1)
        self.regrets.append((gap.clamp(min=0) / spread)[valid.sum(-1) > k])
        order = (chosen.int() - 2 * (valid & ~chosen).int()).argsort(dim=-1, descending=True)[..., :k]
        return type(result)((scores.gather(-1, order), order))


@contextmanager
def following(stock, monkeypatch):
    """Let ``stock`` take the selections that a sparsified model has just made for one row."""
    imposed = Imposed()

    def spy(owner, method, read):
        original = getattr(owner, method)

        def call(*args, **options):
            result = original(*args, **options)
            imposed.selections += read(result, options)
            return result

        patch.setattr(owner, method, call)

    def shortlist(rows, options):
        """Kolibri's stock indexer also lists the unfinished block, while there is room. It is read anyway."""
        if "blocks" in options:
            return []
        seen = torch.arange(1, len(rows) + 1, device=rows.device)[:, None]
        free = torch.arange(rows.shape[1], device=rows.device) == seen // 16
        return [rows.where(~free | (seen % 16 == 0), seen // 16)]

    def under_mode(forward):
        def call(*args, **options):
            with imposed:
                return forward(*args, **options)

        return call

    with monkeypatch.context() as patch:
        if "minimax" in stock.config.model_type:
            spy(BestBlocks, "choose", lambda selection, _: [selection.blocks.transpose(0, 1)])
        elif "kolibri" in stock.config.model_type:
            spy(ops, "select_tokens", shortlist)
            spy(Shortlisted, "choose", lambda selection, _: [selection.slots])
        else:
            spy(ops, "select_tokens", lambda rows, _: [rows])
        for key, module in stock.named_modules():
            if key.endswith(".indexer"):
                patch.setattr(module, "forward", under_mode(module.forward))
        yield imposed
    assert imposed.regrets and not imposed.selections


@pytest.mark.parametrize(("name", "fields"), VARIANTS)
def test_selections_differ_only_at_near_ties_and_give_the_stock_logits(
    tokens, monkeypatch, device, name, fields
):
    stock, ids = make(name, device, **fields), tokens(1, LENGTH, device)
    model = sparsify(copy.deepcopy(stock))
    with following(stock, monkeypatch) as imposed:
        found, expected = model(ids).logits, stock(ids, use_cache=False).logits
    assert (found - expected).abs().max() < (0.05 if ids.is_cuda else 1e-4) * expected.abs().max()
    regrets = torch.cat(
        imposed.regrets
    )  # in units of the scores' size, of which FP8 moves each by about 0.05
    assert regrets.max() < 0.5 and regrets.mean() < 0.04
    dense = sparsify(model, budget=EVERYTHING)(ids).logits
    assert (found - dense).abs().max() > 0.05 * expected.abs().max()


@pytest.mark.parametrize(("name", "fields"), WITH_GLM_HYBRID)
def test_gradients_are_the_stock_models(tokens, monkeypatch, device, name, fields):
    stock, ids = make(name, device, **fields).requires_grad_().train(), tokens(1, LENGTH, device)
    model = sparsify(copy.deepcopy(stock))
    with following(stock, monkeypatch):
        for one in (model, stock):
            one(ids, labels=ids, use_cache=False).loss.backward()
    ours = dict(model.named_parameters())
    assert list(ours) == [key for key, _ in stock.named_parameters()]
    for key, weight in stock.named_parameters():
        if ".indexer." in key:  # which stock leaves untrained
            assert ours[key].grad.isfinite().all() and ours[key].grad.any(), key
        elif weight.grad is not None:
            error = (ours[key].grad - weight.grad).norm()
            relative, absolute = (0.1, 1e-4) if ids.is_cuda else (1e-3, 1e-6)  # a few gradients are nearly 0
            assert error <= relative * weight.grad.norm() + absolute, key


@pytest.mark.parametrize(("name", "fields"), VARIANTS)
def test_a_full_budget_generates_as_stock_does(tokens, device, name, fields):
    stock, ids = make(name, device, **fields | FULL), tokens(2, 66, device)
    model, mask = sparsify(copy.deepcopy(stock)), torch.ones_like(ids)
    mask[0, :9] = 0
    # Each row runs alone on stock, as the oldest release pools DeepSeek-V4's padding like tokens.
    alone = [stock.generate(row[seen.bool()][None], **GREEDY) for row, seen in zip(ids, mask, strict=True)]
    found = model.generate(ids, attention_mask=mask, **GREEDY)
    for row, expected in enumerate(alone):
        together = (found.sequences[row, -8:-1] == expected.sequences[0, -8:-1]).cummin(0).values
        assert ids.is_cuda or together.all()
        assert_near(torch.stack(found.logits)[together, row], torch.cat(expected.logits)[together])

    if not ids.is_cuda:
        beams = {"num_beams": 3, "max_new_tokens": 7, "do_sample": False}
        assert torch.equal(model.generate(ids, **beams), stock.generate(ids, use_cache=False, **beams))
    assert torch.equal(unsparsify(model)(ids).logits, stock(ids).logits)


def test_chunks_steps_crops_and_reordered_rows_change_nothing(tokens, monkeypatch, device, name):
    model, ids = steady(name, device), tokens(2, LENGTH, device)
    if ids.is_cuda:  # NVFP4 turns the kernels' rounding, which depends on a call's shape, into whole steps
        monkeypatch.setattr("sparse_attn.hf.models.kolibri1_1.nvfp4", torch.Tensor.detach)
    expected, cache = model(ids, use_cache=False).logits, DynamicCache(config=model.config)
    cuts = [0, 1, 2, 3, 4, 5, 62, 63, 64, 65, 69, 70, 71, 133]
    found = [cached(model, ids[:, first:stop], cache) for first, stop in itertools.pairwise(cuts)]
    assert_near(torch.cat(found, 1), expected[:, :133])

    cached(model, tokens(2, 11, device, seed=2), cache)
    cache.crop(-14)  # into a group that was finished, with other tokens
    cache.reorder_cache(torch.tensor([1, 0, 1], device=device))
    found = [cached(model, part, cache) for part in ids[[1, 0, 1], 130:].split([1, 1, 7, 1, 10], 1)]
    assert_near(torch.cat(found, 1), expected[[1, 0, 1], 130:])


@pytest.mark.parametrize(("name", "fields"), WITH_GLM_HYBRID)
def test_a_long_padded_prompt_passes_in_chunks(tokens, monkeypatch, device, name, fields):
    monkeypatch.setattr("sparse_attn.hf.forward.CHUNK_TOKENS", 128)
    model, ids, lengths = steady(name, device, **fields), tokens(2, LENGTH, device), []
    real = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [7]], device=device)
    expected = model(ids, attention_mask=real, use_cache=False).logits
    monkeypatch.setattr(
        Step, "run", lambda *args, run=Step.run: lengths.append(len(args[0]._batch)) or run(*args)
    )
    with torch.no_grad():
        found = model(ids, attention_mask=real, use_cache=True).logits
    assert_near(found[real], expected[real])
    assert lengths == [2 * 128, 2 * (LENGTH - 128)]


def test_padding_and_packing_change_nothing(tokens, device, name):
    model, texts = steady(name, device), tokens(3, 85, device)
    expected = model(texts).logits
    ids, mask = texts.new_zeros(2, 170), texts.new_zeros(2, 170, dtype=torch.bool)
    mask[0, 5:50], mask[0, 61:101], mask[1, :166] = True, True, True
    ids[mask] = torch.cat([texts[0], texts[1, :81], texts[2]])
    positions = torch.zeros_like(ids)
    positions[mask] = torch.cat([torch.arange(size, device=device) for size in (85, 81, 85)])
    found = model(ids, attention_mask=mask, position_ids=positions).logits
    assert_near(found[mask], torch.cat([expected[0], expected[1, :81], expected[2]]))


@pytest.mark.filterwarnings("error:decoding without a CUDA graph")
@pytest.mark.parametrize(("name", "fields"), WITH_GLM_HYBRID)
def test_a_static_cache_generates_the_same(tokens, device, name, fields):
    model, ids = steady(name, device, **fields), tokens(2, 66, device)
    try:
        cache = StaticCache(model.config, 80)
    except KeyError:
        pytest.skip("this release of transformers has no static cache for it")
    found = model.generate(ids, **GREEDY, **{CACHE_KEYWORD: cache})
    assert_near(torch.stack(found.logits, 1), model(found.sequences[:, :-1]).logits[:, 65:])


@pytest.mark.filterwarnings("error:decoding without a CUDA graph")
def test_a_pool_serves_prompts_forks_and_drafts(tokens, monkeypatch, device, name):
    if device.type == "cuda":  # where NVFP4 would turn bfloat16's rounding into other picks for most tokens
        monkeypatch.setattr("sparse_attn.hf.models.kolibri1_1.nvfp4", torch.Tensor.detach)
    model, ids = steady(name, device), tokens(2, 80, device)
    ids[1, :66] = ids[0, :66]
    expected, pool = model(ids).logits, SequencePool(1024)
    runner = ModelRunner(model, pool, max_sequences=4)
    first, late = pool.add(), pool.add()
    found = [runner.step({first: ids[0, :66]})]
    second = pool.fork(first)
    found.append(runner.step({first: ids[0, 66:69], second: ids[1, 66:67], late: ids[1, :7]}))
    wanted = [expected[0, 65], expected[0, 68], expected[1, 66], expected[1, 6]]
    for step in range(4):
        found.append(runner.step({first: ids[0, 69 + step, None], second: ids[1, 67 + step, None]}))
        wanted += [expected[0, 69 + step], expected[1, 67 + step]]
    drafts = torch.stack([ids[0, 0], ids[1, 71], ids[1, 72]])
    found.append(runner.step({second: drafts}, drafts={second: [-1, -1, 1]})[1:])
    pool.accept(second, 2)
    found.append(runner.step({second: ids[1, 73:]}))
    assert_near(torch.cat(found), torch.stack([*wanted, *expected[1, [71, 72, 79]]]))


@pytest.mark.parametrize("name", ["dots3_note", "glm5_next", "deepseek_v4", "kolibri1_1"])
def test_windows_and_tails_free_their_old_pages(tokens, monkeypatch, device, name):
    monkeypatch.setattr("sparse_attn.hf.ring.SPARE_TOKENS", 8)
    monkeypatch.setattr("sparse_attn.hf.forward.CHUNK_TOKENS", 128)
    model, ids = steady(name, device), tokens(1, 470, device)
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        found = [cached(model, part, cache) for part in ids.split([460, 1, 1, 8], 1)]
        assert_near(torch.cat(found, 1), model(ids, use_cache=False).logits)
    with pytest.raises(ValueError, match="no more than those can be cropped"):
        cache.crop(-300)

    monkeypatch.setattr("sparse_attn.hf.ring.SPARE_TOKENS", 512)
    whole = DynamicCache(config=model.config)
    cached(model, ids, whole)
    assert cache_bytes(cache) < 0.9 * cache_bytes(whole)


@pytest.mark.filterwarnings("error:decoding without a CUDA graph")
@pytest.mark.parametrize(
    "name", ["hy_v4", "axk2", "dots3_note", "mistral_large4", "glm5_next", "deepseek_v4"]
)
def test_an_indexer_searches_only_the_blocks_that_its_gate_ranks_highest(tokens, monkeypatch, device, name):
    monkeypatch.setattr("sparse_attn.gates.choosing.SCORES_AT_ONCE", 1)
    ratio = 4 if name in ("glm5_next", "deepseek_v4") else 1
    fields = {key: value[:1] for key, value in TEXT[name].items() if isinstance(value, list)}
    model = steady(name, device, **fields, num_hidden_layers=1)
    ids, calls = tokens(1, 260 * ratio, device), []
    torch.manual_seed(0)
    gate, rows = MLPGate(describe(model), block_size=16), torch.arange(ids.shape[1], device=device)
    q, keys, weights = (part.cpu().float() for part in capture(model, ids[0], rows, [0])[0])
    wanted = gate.layer(0)(q, keys[ratio - 1 :: ratio], weights)[:, 0, :256].unflatten(1, (16, 16)).amax(2)

    def spy(*args, select_tokens=ops.select_tokens, **options):
        calls.append((options["blocks"], select_tokens(*args, **options)))
        return calls[-1][1]

    monkeypatch.setattr(ops, "select_tokens", spy)
    sparsify(model, gate=gate, candidates=208 * (4 if name == "glm5_next" else 1))
    expected = model(ids).logits
    ((blocks, selected),) = calls
    last = slice(-3 * ratio, None)  # these see 17 blocks, of which the first 4 and the last 5 are forced
    kept = (blocks[last, :, None].cpu() == torch.arange(16)).any(1)[:, 4:12]
    scores = wanted[last, 4:12]
    lowest, highest = scores.where(kept, torch.inf).amin(1), scores.where(~kept, -torch.inf).amax(1)
    assert kept.any(1).all() and not kept.all(1).any() and (lowest > highest - 0.15 * wanted.std()).all()
    assert (selected[last, :, None] // 16 == blocks[last, None]).any(2).all()

    cache, parts = DynamicCache(config=model.config), ids.split([ids.shape[1] - 12, 1, 1, 1, 1, 8], 1)
    assert_near(torch.cat([cached(model, part, cache) for part in parts], 1), expected)

    monkeypatch.setattr(
        "sparse_attn.hf.runner.can_replay", lambda model: True
    )  # a CPU runs its batch eagerly
    runner = ModelRunner(model, SequencePool(2048), max_sequences=2)
    sequence = runner.pool.add()
    found = [runner.step({sequence: part[0]}) for part in parts]
    assert_near(torch.cat(found), expected[0, [-13, -12, -11, -10, -9, -1]])


def test_checkpointing_changes_no_gradient_and_the_indexers_learn(tokens, name):
    model, ids = sparsify(make(name)).train(), tokens(1, 50)
    gradients = []
    for checkpointing in (False, True):
        model.requires_grad_().zero_grad()
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append({key: one.grad for key, one in model.named_parameters() if one.grad is not None})
    torch.testing.assert_close(*gradients)

    before = indexer_loss(model)
    indexers = [weight for key, weight in model.named_parameters() if ".indexer." in key]
    if name == "kolibri1_1":  # which searches with its attention's own heads
        assert before is None and not indexers
        return
    torch.optim.SGD(indexers, lr=0.05).step()
    model(ids, labels=ids, use_cache=False)
    assert indexer_loss(model) < before


def test_each_of_minimax_s_index_heads_learns_its_group_s_attention(tokens, monkeypatch, device):
    layers = {"sparse_attention_config": {"sparse_attention_freq": [1]}, "mlp_layer_types": ["dense"]}
    stock, ids = make("minimax_m3_vl", device, num_hidden_layers=1, **layers), tokens(1, 90, device)
    model, layer = sparsify(copy.deepcopy(stock)).requires_grad_().train(), stock.model.layers[0]
    with following(stock, monkeypatch):
        model(ids, labels=ids, use_cache=False).loss.backward()
        (attention,) = stock(ids, use_cache=False, output_attentions=True).attentions
    target = attention[0].unflatten(0, (2, -1)).mean(1)

    indexer, x = (
        layer.self_attn.indexer.requires_grad_(),
        layer.input_layernorm(stock.model.embed_tokens(ids)),
    )
    q = indexer.q_norm(indexer.q_proj(x).view(1, 90, 2, -1)).transpose(1, 2)
    keys = indexer.k_norm(indexer.k_proj(x))[:, None]
    tables = stock.model.rotary_emb(x, torch.arange(90, device=device)[None])
    q, keys = inspect.getmodule(indexer).apply_rotary_pos_emb(q, keys, *tables)
    scores = (q @ keys.mT * q.shape[3] ** -0.5)[0].where(target > 0, -1e9)
    expected = (target.xlogy(target) - target * scores.log_softmax(2)).sum() / (
        2 * 89
    )  # the first has one key
    expected.backward()
    tolerance = 0.05 if ids.is_cuda else 1e-3
    assert float(indexer_loss(model)) == pytest.approx(expected.item(), rel=tolerance)
    for key, weight in model.model.layers[0].self_attn.indexer.named_parameters():
        exact = indexer.get_parameter(key).grad
        assert (weight.grad - exact).norm() < tolerance * exact.norm(), key


def test_a_saved_model_loads_with_its_settings(tokens, tmp_path, name):
    model, ids = sparsify(make(name), budget=32, reuse=1 if name in UNGATED else 2), tokens(1, 140)
    model.save_pretrained(tmp_path)
    found = load_model(tmp_path, device="cpu")(ids).logits
    assert_near(found, model(ids).logits)
    assert (
        found - sparsify(model, budget=64 if name in UNGATED else 32, reuse=1)(ids).logits
    ).abs().max() > 0.01


def test_qwen4_turns_a_group_by_all_axes_of_its_first_position(tokens, monkeypatch):
    rope = QWEN["rope_parameters"] | {"mrope_section": [2, 1, 1]}
    stock, ids = make("qwen4_exp", rope_parameters=rope), tokens(1, 60)
    positions = torch.stack([torch.arange(60) // step for step in (1, 30, 7, 2)])[:, None]
    model = sparsify(copy.deepcopy(stock))
    with following(stock, monkeypatch) as imposed:
        assert_near(*(one(ids, position_ids=positions, use_cache=False).logits for one in (model, stock)))
    assert torch.cat(imposed.regrets).mean() < 0.04


def test_deepseek_v4_loads_with_its_own_names_for_fp8_scales(tokens, tmp_path):
    model, ids = make("deepseek_v4", index_topk=EVERYTHING), tokens(1, 9)
    weight = model.model.layers[0].self_attn.kv_proj.weight
    weight.copy_(weight.to(torch.float8_e4m3fn))
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    (key,) = (key for key, saved in state.items() if torch.equal(saved, weight))
    state[key.replace("weight", "scale")] = torch.full((2, 4), 0.5)
    state[key] = (2 * state[key]).to(torch.float8_e4m3fn)
    save_file(state, tmp_path / "model.safetensors")
    model.config.quantization_config = {
        "quant_method": "fp8",
        "weight_block_size": [16, 16],
        "dequantize": True,
    }
    model.config.save_pretrained(tmp_path)
    assert_near(sparsify(load_model(tmp_path, device="cpu"))(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4", "qwen4_exp"])
def test_adapters_act_as_in_the_stock_model(tokens, name):
    peft = pytest.importorskip("peft")
    stock, ids, found = make(name, **FULL), tokens(1, 40), []
    linear = [
        key for key, one in stock.named_modules() if type(one) is torch.nn.Linear and "self_attn" in key
    ]
    for model in (sparsify(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)  # a bias on the keys changes their weight against the sinks
        config = peft.LoraConfig(r=2, target_modules=linear, init_lora_weights=False, lora_bias=True)
        with warnings.catch_warnings(action="ignore"):
            found.append(peft.get_peft_model(model, config)(input_ids=ids).logits)
    assert_near(*found)


@pytest.mark.parametrize("name", ["mistral_large4", "kolibri1_1"])
def test_shared_keys_refuse_the_checkpointing_that_would_lose_their_gradient(tokens, name):
    model, ids = sparsify(make(name)).requires_grad_().train(), tokens(1, 9)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model(ids, labels=ids).loss.backward()


@pytest.mark.parametrize(
    ("name", "fields", "options", "message"),
    [
        ("deepseek_v4", {}, {"kv_cache": "fp8"}, 'deepseek_v4 with kv_cache="fp8"'),
        ("axk2", {}, {"offload": True}, "axk2 with offload"),
        ("deepseek_v4", {}, {"gate": "mean"}, "must be an MLPGate"),
        ("glm5_next", {}, {"budget": 18}, "multiple of a group's 4 tokens"),
        ("minimax_m3_vl", {}, {"gate": "mean"}, "with a gate"),
        ("minimax_m3_vl", {}, {"reuse": 2}, "with reuse"),
        ("minimax_m3_vl", {"index_local_blocks": 0}, {}, "index_local_blocks"),
        ("kolibri1_1", {"index_compression": 4}, {}, "index_compression"),
        ("kolibri1_1", {"index_pool_size": 32}, {}, "index_pool_size"),
        ("glm5_next", {"index_kpool": 3, "index_topk": 18}, {}, "a power of two"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, {}, "always_select_tail"),
        ("deepseek_v4", {"layer_types": ["sliding_attention"] * 4}, {}, "no layer with an indexer"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tokens, name, fields, options, message):
    model = make(name, **fields)
    with pytest.raises(ValueError, match=message):
        sparsify(model, **options)
    assert model.config.get_text_config()._attn_implementation == "eager"


@pytest.mark.gpu
def test_every_launched_kernel_is_listed(tilelang_backend, tokens, monkeypatch, name):
    from sparse_attn.hf.kernels import kernels_of
    from sparse_attn.tilelang_kernels.runtime.jit import Variant

    model, launched, call = sparsify(make(name, "cuda")), set(), Variant.__call__
    monkeypatch.setattr(Variant, "__call__", lambda variant, *a: launched.add(variant) or call(variant, *a))
    model.generate(tokens(2, 66, "cuda"), max_new_tokens=2)
    hopper = ops.resolve_backend(model.device, "auto") == "hopper"
    assert len(launched) > 4 and not launched - set(kernels_of(model.get_decoder(), torch.float32, hopper))


@pytest.mark.parametrize(
    ("name", "launches"), [("qwen4_exp", True), ("minimax_m3_vl", True), ("axk2", False)]
)
def test_a_first_call_on_hopper_builds_the_triton_kernels_of_grouped_layers(name, launches):
    assert dry_run.launches_triton(find_decoder(sparsify(make(name, "cpu"))), "hopper") == launches
