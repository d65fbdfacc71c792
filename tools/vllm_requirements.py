"""Print the installed vLLM's requirements, without those that only a GPU, images or sound need.

Those take gigabytes, and tie vLLM to the CUDA build of one release of torch.
"""

import re
from importlib.metadata import requires

LEFT_OUT = re.compile(
    r"torch|nvidia|nvtx|PyNv|flashinfer|quack|tokenspeed|humming|instanttensor|fastsafetensors|.*extra =="
)

if __name__ == "__main__":
    print("\n".join(line for line in requires("vllm") or [] if not LEFT_OUT.match(line)))
