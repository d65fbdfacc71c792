"""What a model's first call builds, as ``sparse-attn precompile`` does, covers what it launches later."""

import pytest
import torch

from sparse_attn import SequencePool, sparsify
from sparse_attn.gates import KeysGate, MeanGate, MLPGate
from sparse_attn.hf import ModelRunner, describe
from sparse_attn.hf.forward import build_kernels
from sparse_attn.ops.dispatch import has_nvcc


def sampling(spec, **_):
    return KeysGate(spec)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "kind", "kv_cache", "fields"),
    [
        (
            "deepseek_v32",
            None,
            "fp8",
            {"num_attention_heads": 32, "num_key_value_heads": 32, "index_topk": 512},
        ),
        ("glm_moe_dsa", MLPGate, "auto", {}),
        ("deepseek_v3", MeanGate, "fp8", {}),
        ("deepseek_v3", KeysGate, "auto", {}),
        ("deepseek_v3", sampling, "auto", {}),
        ("llama", KeysGate, "auto", {}),
        ("llama", MLPGate, "auto", {}),
        ("llama", MLPGate, "fp8", {}),
    ],
)
@pytest.mark.usefixtures("tilelang_backend")
def test_every_launched_kernel_is_listed(make_model, tokens, monkeypatch, family, kind, kv_cache, fields):
    from sparse_attn.tilelang_kernels.runtime.jit import Variant

    model = make_model(family, "cuda", **fields).bfloat16()
    gate = kind and kind(describe(model), budget=256, block_size=16)
    sparsify(model, gate=gate, kv_cache=kv_cache)
    listed = []
    monkeypatch.setattr("sparse_attn.hf.forward.build_kernels", build_kernels)
    monkeypatch.setattr(
        "sparse_attn.tilelang_kernels.runtime.precompile.build", lambda own, _: listed.append(own)
    )
    launched, call = set(), Variant.__call__
    monkeypatch.setattr(Variant, "__call__", lambda variant, *a: launched.add(variant) or call(variant, *a))
    for batch, length in [(1, 9), (20, 600), (1, 70_000)]:
        model.generate(
            tokens(batch, length, "cuda"),
            max_new_tokens=2,
            cache_implementation="static" if batch > 1 else None,
        )
    assert len(launched) > 4
    assert len(listed) == 1 and not launched - set(listed[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "kv_cache", "backend"),
    [
        ("llama", "auto", "triton"),
        ("deepseek_v3", "auto", "triton"),
        ("deepseek_v32", "fp8", "triton"),
        pytest.param(
            "deepseek_v32", "auto", "portable", marks=pytest.mark.skipif(not has_nvcc(), reason="needs nvcc")
        ),
    ],
)
def test_after_the_first_call_triton_compiles_nothing(
    make_model, tokens, monkeypatch, family, kv_cache, backend
):
    import triton

    model = make_model(family, "cuda", max_position_embeddings=1 << 17).bfloat16()
    sparsify(model, kv_cache=kv_cache, backend=backend)
    monkeypatch.setattr("sparse_attn.hf.forward.build_kernels", build_kernels)
    model(tokens(1, 1, "cuda"))
    late = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: late.append(what["key"]))
    monkeypatch.setattr(triton.knobs.runtime, "kernel_load_start_hook", lambda *what: late.append(what[2]))
    for batch, length, cache in [(1, 9, None), (20, 600, "static"), (3, 5001, None), (1, 70_003, None)]:
        model.generate(tokens(batch, length, "cuda"), max_new_tokens=4, cache_implementation=cache)
    runner = ModelRunner(model, SequencePool(20_000))
    sequences = [runner.pool.add() for _ in range(3)]
    for counts in [(6000, 7, 300), (1, 70, 1), (1, 1, 1), (33, 1, 2500)]:
        runner.step({sequence: [1] * count for sequence, count in zip(sequences, counts, strict=True)})
    assert not late


@pytest.mark.parametrize(("backend", "builds"), [("portable", 1), ("reference", 0)])
def test_kernels_are_built_once_for_a_gpu(make_model, monkeypatch, backend, builds):
    precompile = pytest.importorskip("sparse_attn.tilelang_kernels.runtime.precompile")
    decoder, built = sparsify(make_model("llama").half()).model, []
    monkeypatch.setattr("sparse_attn.ops.resolve_backend", lambda *_: backend)
    monkeypatch.setattr(precompile, "build", lambda kernels, _: built.append(kernels))
    for device in ("cpu", "cuda:0", "cuda:0"):
        build_kernels(decoder, torch.device(device))
    assert len(built) == builds
    assert all(precompile.key_codes_kernel(64, torch.float16) in kernels for kernels in built)
