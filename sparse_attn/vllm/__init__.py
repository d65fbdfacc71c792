"""Serving through vLLM, as a plugin that does nothing until it is asked for.

``pages``, ``planner``, ``steps`` and ``settings`` do the work, and import nothing of vLLM. ``backend`` and
``deepseek`` hold the classes that vLLM calls, and ``server`` starts it.
"""

import importlib
import importlib.metadata
from typing import Any

SUPPORTED = "0.36"  # vLLM's hooks change from one minor version to the next
INSTALL = f"pip install 'vllm=={SUPPORTED}.*'"

# vLLM finds its classes through this module, so that its version is checked before they are imported.
BACKEND = f"{__name__}.SparseAttnBackend"
GATED_MODEL = f"{__name__}:GatedDeepseekV32ForCausalLM"
_MODULES = {"SparseAttnBackend": "backend", "GatedDeepseekV32ForCausalLM": "deepseek"}


def register() -> None:
    """Offer the backend as ``--attention-backend CUSTOM``. vLLM calls this in each of its processes."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    custom = AttentionBackendEnum.CUSTOM
    if custom.is_overridden():  # by another plugin
        return
    register_backend(custom, BACKEND)
    if current_platform.is_cpu():
        _honour(custom, type(current_platform))


def check_version() -> None:
    """Refuse a vLLM that is missing, or not the supported one."""
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise ValueError(f"serving needs vLLM, which is not installed; run {INSTALL}") from None
    if not version.startswith(f"{SUPPORTED}."):
        raise ValueError(f"serving needs vLLM {SUPPORTED}, got {version}; run {INSTALL}")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_version()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def _honour(backend: Any, platform: Any) -> None:
    """Make vLLM's CPU platform use ``backend`` when asked to. It would silently use its own."""
    stock = platform.get_attn_backend_cls

    def choose(selected: Any, attn_selector_config: Any, **options: Any) -> str:
        if selected is not backend:
            return stock(selected, attn_selector_config, **options)
        layer = attn_selector_config._asdict()
        if reasons := backend.get_class().validate_configuration(device_capability=None, **layer):
            raise ValueError(f"sparse_attn does not serve this configuration: {', '.join(reasons)}")
        return backend.get_path()

    platform.get_attn_backend_cls = staticmethod(choose)
