"""One forward pass of a sparsified model, from the hook before it to the hook after it.

The first hook reads the arguments once and hands every layer a ``Step``, with a stand-in for the mask so
that transformers builds none. The second commits the new tokens, so a pass that raises adds none.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sparse_attn.cache import PagedCache
from sparse_attn.cache.history import History
from sparse_attn.hf.cache import adopt
from sparse_attn.hf.families import target_of
from sparse_attn.hf.masks import extend_history
from sparse_attn.hf.versions import CACHE_KEYWORD, CACHE_KEYWORDS
from sparse_attn.modules.plan import Plan, per_token
from sparse_attn.modules.rope import Rotation

STEP_KEYWORD = "sparse_step"  # transformers hands keywords that it does not know down to the attention


@dataclass
class Step:
    owner: nn.Module  # the outermost model that was called, whose hook commits
    history: History
    position_ids: Tensor
    caches: list[PagedCache] | None
    _plans: dict[torch.device, Plan] = field(default_factory=dict)

    def plan(self, device: torch.device, rotation_at: Callable[[Tensor], Rotation]) -> Plan:
        """Return the plan that all layers on ``device`` share."""
        if device not in self._plans:
            history = History(self.history.starts.to(device), self.history.ends.to(device))
            positions = self.position_ids.to(device)
            self._plans[device] = Plan(history, positions.shape[1], rotation_at(positions))
        return self._plans[device]


def begin_step(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    arguments = dict(kwargs)
    if args:
        arguments |= inspect.signature(model.forward).bind_partial(*args).arguments
    inputs = _first(arguments, "input_ids", "inputs_embeds")
    if inputs is None or STEP_KEYWORD in arguments:  # transformers will object, or an outer model has begun
        return None
    if inputs.ndim < 2 or not inputs.numel():
        raise ValueError(f"the input must be [batch, seq] with one token or more, got {list(inputs.shape)}")
    _check_options(model, arguments)

    batch, seq = inputs.shape[:2]
    caches = _open_caches(model, arguments)
    past = caches[0].begin(batch, inputs.device) if caches else History.empty(batch, inputs.device)
    position_ids = arguments.get("position_ids")
    if position_ids is None:
        position_ids = torch.arange(past.length, past.length + seq, device=inputs.device)[None]
    position_ids = per_token("position_ids", position_ids, batch, seq, inputs.device)
    step = Step(model, extend_history(past, position_ids, arguments), position_ids, caches)
    return (), arguments | {"attention_mask": _ready_mask(model.base_model, inputs), STEP_KEYWORD: step}


def end_step(model: nn.Module, args: tuple, kwargs: dict[str, Any], output: object) -> None:
    step = kwargs.get(STEP_KEYWORD)
    if step is not None and step.owner is model:
        for cache in step.caches or ():
            cache.commit(step.history)


def _open_caches(model: Any, arguments: dict[str, Any]) -> list[PagedCache] | None:
    """Return each layer's cache, if the pass has any, and leave their container in ``arguments``."""
    decoder, cache = model.base_model, _first(arguments, *CACHE_KEYWORDS)
    if decoder.gradient_checkpointing and decoder.training:  # like stock, which runs layers twice then
        return None
    if cache is None and _option(model, arguments, "use_cache"):
        cache = DynamicCache(config=model.config)
    if cache is None:
        return None
    for keyword in CACHE_KEYWORDS:
        arguments.pop(keyword, None)
    arguments[CACHE_KEYWORD] = cache
    return adopt(cache, len(decoder.layers), decoder.layers[0].self_attn.new_cache)


def _check_options(model: Any, arguments: dict[str, Any]) -> None:
    if _option(model, arguments, "output_attentions"):
        raise ValueError("output_attentions must be false: a sparsified model never forms attention weights")
    if _option(model, arguments, "is_causal") is False:
        raise ValueError("is_causal must be true: a sparsified model attends to earlier tokens only")
    if model.training and model.config.attention_dropout:
        raise ValueError(
            f"attention_dropout must be 0 in training, got {model.config.attention_dropout}; "
            "set it to 0 in the config, or call model.eval()"
        )


def _ready_mask(decoder: Any, inputs: Tensor) -> object:
    """Return an empty thing that ``decoder`` takes for a finished mask."""
    if target_of(decoder) == "indexer":
        return dict.fromkeys(decoder.config.layer_types)
    return inputs.new_empty(len(inputs), 1, 0, 0, dtype=torch.bool)


def _option(model: Any, arguments: dict[str, Any], name: str) -> Any:
    return getattr(model.config, name, None) if arguments.get(name) is None else arguments[name]


def _first(arguments: dict[str, Any], *names: str) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)
