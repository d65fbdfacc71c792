"""Saving a sparsified model or its adapter: the stock files, and beside them what keeps it sparse."""

import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparse_attn.hf.export import is_first_process, save_converted
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.indexers import gather_indexers, has_added_indexers
from sparse_attn.hf.saved import add_record, check_folder


def save_model(model: Any, stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Stands in for ``save_pretrained``. A model with adapters of transformers' own saves only those."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments
    folder = Path(given["save_directory"])
    check_folder(folder)
    pushes = given.pop("push_to_hub", False)  # transformers would push before the settings are there
    writes = given.get("is_main_process", True) and is_first_process()
    adapted = getattr(model, "_hf_peft_config_loaded", False)
    if has_added_indexers(find_decoder(model)) and not adapted:
        save_converted(model, stock, call, writes)
    else:
        stock(*call.args, **call.kwargs)
        if writes and adapted:
            _add_to_adapter(model, folder, given.get("state_dict"))
        elif writes:
            add_record(model, folder)
    if pushes and writes:
        accepted = inspect.signature(model.push_to_hub).parameters
        options = {"repo_id": folder.name, **given, **given.get("kwargs", {})}
        model.push_to_hub(**{name: value for name, value in options.items() if name in accepted})


@functools.cache
def follow_peft() -> None:
    """Extend ``PeftModel.save_pretrained``. peft may wrap a model later, and tells it nothing of a save."""
    if importlib.util.find_spec("peft") is None:
        return
    from peft import PeftModel

    stock = PeftModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        given = inspect.signature(stock).bind(model, *args, **kwargs).arguments
        is_ours = any("sparsified" in vars(module) for module in model.modules())
        if is_ours and given.get("is_main_process", True) and is_first_process():
            for name in given.get("selected_adapters") or model.peft_config:
                folder = Path(given["save_directory"], "" if name == "default" else name)
                _add_to_adapter(model, folder, given.get("kwargs", {}).get("state_dict"))

    PeftModel.save_pretrained = save_pretrained  # type: ignore[method-assign, assignment]


def _add_to_adapter(model: Any, folder: Path, state: Any) -> None:
    """The base model's checkpoint has no added indexers, so they go with the adapter."""
    check_folder(folder)
    try:
        indexers = gather_indexers(model, state) if has_added_indexers(find_decoder(model)) else None
    except ValueError:
        warnings.warn(
            "the adapter is saved without the model's added indexers and settings, because it adapts those "
            "indexers; add them to the base model again before loading it",
            stacklevel=3,
        )
    else:
        add_record(model, folder, indexers=indexers, adapter=True)
