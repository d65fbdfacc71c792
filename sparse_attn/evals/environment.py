"""Naming what a measurement ran on."""

import importlib.metadata
import platform

import torch

from sparse_attn import __version__

PACKAGES = ("torch", "transformers", "tilelang")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def versions(packages: tuple[str, ...] = PACKAGES) -> dict[str, str | None]:
    """What is not installed has None."""
    found = {"python": platform.python_version(), "cuda": torch.version.cuda, "sparse-attn": __version__}
    for name in packages:
        found[name] = next((package.version for package in importlib.metadata.distributions(name=name)), None)
    return found
