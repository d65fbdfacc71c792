"""Small random models behind a real vLLM, for what SmolLM2 does not show."""

import copy
import json
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sparse_attn import sparsify, unsparsify
from sparse_attn.gates import MLPGate
from sparse_attn.hf import describe
from tests.vllm.servers import errors, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

SIZES = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 1024}
FLAGS = ["--skip-tokenizer-init", "--dtype=float32", "--max-num-batched-tokens=200"]
EVERY_WINDOW = (
    "--prefix-cache-retention-interval=128"  # by default few of a sliding window's pages stay cached
)
ROUNDING = 1e-4


def draw(model_type, **sizes):
    """Large weights make attention sharp, so that a wrong selection shows."""
    torch.manual_seed(0)
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **SIZES | tokens | sizes, initializer_range=0.15)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def prompts(*lengths):
    """The last one begins like the first."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randint(8, (length,), generator=generator).tolist() for length in lengths]
    return [*drawn[:-1], drawn[0][:256] + drawn[-1][256:]]


def check(server, model, prompts, tolerance=ROUNDING, tokens=12):
    """The last prompt comes after the others, and so finds its prefix cached. Return all the answers."""
    completions = [*server.complete_at_once(prompts[:-1], tokens), server.complete(prompts[-1], tokens)]
    assert server.metric("prefix_cache_hits_total") >= 128
    for prompt, completion in zip(prompts, completions, strict=True):
        assert errors(model, prompt, completion).max() < tolerance
    ungated = unsparsify(copy.deepcopy(model))
    assert errors(ungated, prompts[0], completions[0]).max() > 10 * tolerance
    return [completion.choices[0].token_ids for completion in completions]


@pytest.fixture
def gemma(tmp_path):
    """It has sliding windows, a soft cap and a scale of its own, and is saved with a gate and a budget."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 9}
    model = draw("gemma2", **heads, num_hidden_layers=4, sliding_window=100, attn_logit_softcapping=5.0)
    model.model.norm.weight.data.normal_(-1, 1)  # or its tied embeddings would repeat the last token
    sparsify(model, gate=MLPGate(describe(model), block_size=16, dense_layers=()).bfloat16(), budget=224)
    model.save_pretrained(tmp_path / "model")
    return model


def test_two_ranks_give_the_tokens_of_one_that_verifies_drafts(gemma, tmp_path):
    """The draft model is the same one, but dense, so that some of its drafts are rejected."""
    asked = prompts(500, 30, 310, 400)
    drafts = json.dumps(
        {"method": "draft_model", "model": str(tmp_path / "model"), "num_speculative_tokens": 4}
    )
    with serving(
        tmp_path, tmp_path / "model", *FLAGS, EVERY_WINDOW, "--speculative-config", drafts
    ) as server:
        of_one = check(server, gemma, asked)
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_decode_num_draft_tokens_total")
    with serving(tmp_path, tmp_path / "model", *FLAGS, EVERY_WINDOW, "--tensor-parallel-size=2") as server:
        assert check(server, gemma, asked) == of_one


def test_an_fp8_cache_and_a_budget_from_vllms_own_flags(gemma, tmp_path):
    flags = [
        "--kv-cache-dtype=fp8",
        "--additional-config",
        '{"sparse_attn": {"gate": "keys", "budget": 256}}',
    ]
    with serving(tmp_path, tmp_path / "model", *FLAGS, EVERY_WINDOW, *flags) as server:
        check(server, sparsify(gemma, gate="keys", budget=256, kv_cache="fp8"), prompts(500, 30, 400), 2e-3)


@pytest.mark.parametrize(
    ("model_type", "layers", "ranks"),
    [("deepseek_v32", {}, 1), ("glm_moe_dsa", {"indexer_types": ["full", "shared"]}, 2)],
)
def test_a_gate_in_front_of_an_indexer(tmp_path, model_type, layers, ranks):
    """Two ranks divide a prompt's queries between them."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 2, "index_topk": 128}
    model = draw(model_type, **heads, **layers, num_hidden_layers=2, first_k_dense_replace=2, q_lora_rank=32)
    model.save_pretrained(tmp_path / "model")
    gate, asked = MLPGate(describe(model), block_size=16).save(tmp_path / "gate"), prompts(330, 20, 290)
    flags = ["--gate", gate, "--candidates=208", f"--tensor-parallel-size={ranks}"]
    flags += ["--attention-config", '{"sparse_mla_shard_q_min_tokens": 64}']
    with serving(tmp_path, tmp_path / "model", *FLAGS, *flags, main="tests.vllm.sparse_mla_on_cpu") as server:
        check(server, sparsify(model, gate=gate, candidates=208), asked, tokens=4)
