"""NSA's kernels compile for the GPUs with the least shared memory, and fit it. This file is a script too."""

import os
import subprocess
import sys

import pytest
import torch


def compile_kernels(name):
    from sparse_attn.ops.dispatch import KERNEL_OPS
    from sparse_attn.triton_kernels.runtime import GPUS, compiling_for

    def launch(name, *arguments):
        results = KERNEL_OPS[name].allocate(*arguments)
        KERNEL_OPS[name].launcher()(*arguments, *(results if isinstance(results, tuple) else [results]))

    with compiling_for(GPUS[name]) as kernels, torch.device("meta"):
        for width, stride in [(128, 16), (256, 32)]:
            q, keys = torch.empty(99, 32, width).bfloat16(), torch.empty(2, 64, 2, width).bfloat16()
            lse, gates, blocks = torch.empty(99, 32), torch.empty(99, 32, 3), torch.empty(99, 2, 16).int()
            windows = torch.empty(99).int(), torch.empty(99).int(), torch.empty(1, 2).int()
            launch("rank_by_compressed", q, keys[:, : 64 // stride], lse, *windows, 0.1, 32, stride, 64)
            launch(
                "selected_attention_backward",
                q,
                keys,
                keys,
                blocks,
                *windows,
                lse,
                lse,
                q,
                0.1,
                64,
                q.float(),
            )
            launch("gated_sum", gates, [q] * 3)
            launch("gate_gradients", q, [q] * 3)
    needs = [(kernel.name, kernel.metadata.shared) for kernel in kernels]
    assert len(needs) == 8
    assert all(size <= GPUS[name].shared_bytes for _, size in needs), needs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sm_86", "sm_90a", "gfx942"])
def test_the_kernels_fit_a_gpu(name):
    pytest.importorskip("triton")
    subprocess.run([sys.executable, __file__, name], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


if __name__ == "__main__":
    compile_kernels(sys.argv[1])
