"""Print as JSON the kernels that random calls of each model launch, and that its dry run has not.

A process of its own, like ``compile_for.py``. It compiles nothing: it notes what Triton would.
"""

import json
import random
import sys
from types import SimpleNamespace

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from triton.runtime import JITFunction

from sparse_attn import NativeSparseAttention, NSAConfig, sparsify
from sparse_attn.gates import MeanGate, MLPGate
from sparse_attn.hf import describe, dry_run
from sparse_attn.hf.families import find_decoder
from sparse_attn.ops.dispatch import LaunchOnMeta
from sparse_attn.triton_kernels.runtime import GPUS, compiling_for
from tests.hf import test_sparse_families as families

LONGEST = 1 << 17
CALLS = 25
MODELS = {
    "llama": ({}, None, {}),
    "qwen2": (
        {"num_attention_heads": 28, "hidden_size": 3584, "num_key_value_heads": 4},
        MLPGate,
        {"kv_cache": "fp8"},
    ),
    "gemma2": ({}, None, {"budget": 1024}),
    "deepseek_v3": ({}, MeanGate, {"budget": 8192}),
    "deepseek_v32": ({}, MLPGate, {"kv_cache": "fp8"}),
}


def note(function, key, *_):
    return SimpleNamespace(hash=f"{function.__name__} {key}")


def call_of(name):
    if name == "nsa":
        config = NSAConfig(hidden_size=64, num_attention_heads=32, num_key_value_heads=2, head_dim=128)
        with dry_run.META:
            return dry_run.layer_call(NativeSparseAttention(config).bfloat16(), torch.bfloat16, "auto")
    if name in MODELS:
        fields, gate, settings = MODELS[name]
        config = AutoConfig.for_model(name, num_hidden_layers=2, **fields)
        with dry_run.META:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = sparsify(model, gate=gate and gate(describe(model)), **settings)
    else:
        model = sparsify(families.make(name, "meta").bfloat16())
    return dry_run.model_call(find_decoder(model), torch.bfloat16)


def launched(run):
    with compiling_for(GPUS["sm_90a"]) as kernels, LaunchOnMeta():
        run()
    return {kernel.hash for kernel in kernels}


@torch.no_grad()
def random_calls(call):
    draw = random.Random(0)
    for _ in range(CALLS):
        rows, tokens, past = (int(most ** draw.random()) for most in (70, 9000, LONGEST - 9000))
        tokens = draw.choice([1, tokens, tokens])
        call((min(rows, 16384 // tokens), tokens), draw.choice([0, past, past, past]))


def missing(name):
    call = call_of(name)
    ahead = launched(lambda: dry_run.run_all(call, LONGEST, training=False))
    later = launched(lambda: random_calls(call))
    return {"ahead": len(ahead), "later": len(later), "missing": sorted(later - ahead)}


if __name__ == "__main__":
    JITFunction._do_compile = note
    print(json.dumps({name: missing(name) for name in sys.argv[1:] if name in ("nsa", *CONFIG_MAPPING)}))
