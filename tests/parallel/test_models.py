"""Whole models under transformers' own tensor-parallel plan, against one process."""

import os

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from sparse_attn.hf import CACHE_KEYWORD, cache_bytes
from tests.hf.test_families import assert_near, make, with_budget

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would give each rank a GPU")
DENSE_MLP = {"first_k_dense_replace": 2, "mlp_layer_types": ["dense"] * 2}


@pytest.mark.parametrize("world", [2], indirect=True, ids=["2 ranks"])
@pytest.mark.parametrize(
    ("name", "fields", "shares_cache"),
    [
        ("qwen3", {}, True),
        ("gemma2", {}, True),
        ("olmo2", {}, False),  # its plan gathers the heads
        ("deepseek_v3", DENSE_MLP, False),
        ("deepseek_v32", DENSE_MLP, False),
    ],
)
def test_logits_equal_one_processs_beyond_the_budget(world, tmp_path, name, fields, shares_cache):
    os.environ |= {"RANK": str(dist.get_rank()), "LOCAL_RANK": str(dist.get_rank()), "WORLD_SIZE": str(world)}
    whole, ids = (
        make(name, **fields),
        torch.randint(1, 96, (2, 300), generator=torch.Generator().manual_seed(0)),
    )
    whole.save_pretrained(tmp_path)
    dist.barrier()
    sharded = AutoModelForCausalLM.from_pretrained(
        tmp_path, distributed_config=DistributedConfig(tp_size=world)
    )
    dense, results = whole(ids).logits, []
    for model in (with_budget(sharded, 208), with_budget(whole, 208)):
        first = model(ids[:, :299])
        last = model(ids[:, 299:], **{CACHE_KEYWORD: first[CACHE_KEYWORD]})
        results.append((torch.cat([first.logits, last.logits], 1), cache_bytes(first[CACHE_KEYWORD])))
    (found, own_bytes), (expected, all_bytes) = results
    assert_near(found, expected)
    assert (found - dense).abs().max() > 0.01 * dense.abs().max()
    assert own_bytes * (world if shares_cache else 1) == all_bytes
    if name.startswith("deepseek"):
        with torch.enable_grad(), pytest.raises(NotImplementedError, match="MLA under tensor parallelism"):
            sharded(ids[:, :8]).logits.sum().backward()
    else:
        assert_near(*(input_gradient(model, ids[:1]) for model in (sharded, whole)))


@torch.enable_grad()
def input_gradient(model, ids):
    embeddings = model.get_input_embeddings()(ids).detach().requires_grad_()
    return torch.autograd.grad(model(inputs_embeds=embeddings, labels=ids).loss, embeddings)[0]
