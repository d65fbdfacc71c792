from pathlib import Path

import pytest
import torch

from sparse_attn import sparsify
from sparse_attn.hf import load_model

EXAMPLE = Path(__file__).parents[2] / "examples/tiny-dsa"


@pytest.mark.gpu
@pytest.mark.usefixtures("tilelang_backend")
def test_new_lengths_compile_nothing(monkeypatch):
    from tilelang.jit import JITImpl

    def generate(prompt, steps):
        ids = torch.randint(1, 4096, (1, prompt), generator=torch.Generator().manual_seed(prompt)).cuda()
        model.generate(ids, min_new_tokens=steps, max_new_tokens=steps, do_sample=False)

    model = sparsify(load_model(EXAMPLE, device="cuda"), budget=64, kv_cache="fp8")
    generate(129, 2)
    generate(161, 2)
    compiled, compile_kernel = [], JITImpl.compile
    monkeypatch.setattr(JITImpl, "compile", lambda *a, **k: compiled.append(a) or compile_kernel(*a, **k))
    generate(129, 100)
    for prompt in range(130, 161):
        generate(prompt, 1)
    assert not compiled

    from sparse_attn.tilelang_kernels.cache.act_quant import act_quant_kernel

    act_quant_kernel(torch.float16, 256, True).compile()  # used nowhere else, so compiles are counted
    assert len(compiled) == 1
