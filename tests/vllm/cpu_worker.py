"""A worker for vLLM's CUDA wheel on a CPU, where Triton's interpreter runs its model runner's kernels."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

# The one compiled operator that the CPU platform cannot do without binds memory to a NUMA node.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")
_LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
_LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class Worker(CPUWorker):
    pass
