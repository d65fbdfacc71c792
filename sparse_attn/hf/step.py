"""One forward pass of a sparsified model, from the hook before it to the hook after it.

The first hook reads the arguments once and hands every layer a ``Step``, with a stand-in for the mask so
that transformers builds none. The second commits the new tokens, so a pass that raises adds none.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sparse_attn.cache import PagedCache
from sparse_attn.cache.fixed import Advance
from sparse_attn.cache.history import History
from sparse_attn.hf.cache import adopt
from sparse_attn.hf.families import target_of
from sparse_attn.hf.masks import extend_history, marks_new_token
from sparse_attn.hf.versions import CACHE_KEYWORD, CACHE_KEYWORDS
from sparse_attn.modules.ledger import Ledger
from sparse_attn.modules.mla import Picks
from sparse_attn.modules.plan import Plan, per_token
from sparse_attn.modules.rope import Rotation

STEP_KEYWORD = "sparse_step"  # transformers hands keywords that it does not know down to the attention


class Step:
    """Not a dataclass, of which FSDP would hand each layer a copy, with its tensors cast."""

    def __init__(
        self, owner: Any, history: History | Advance, position_ids: Tensor, caches: list[PagedCache] | None
    ) -> None:
        self.owner = owner  # the outermost model that was called, whose hook commits
        self.history, self.position_ids, self.caches = history, position_ids, caches
        self.picks: dict[int, Picks] = {}  # by the layer that lent them
        self.ledgers = _open_ledgers(owner.base_model)
        self._plans: dict[torch.device, Plan] = {}

    def plan(self, device: torch.device, rotation_at: Callable[[Tensor], Rotation]) -> Plan:
        """Return the plan that all layers on ``device`` share."""
        if device not in self._plans:
            positions = self.position_ids.to(device)
            self._plans[device] = Plan(self.history.to(device), positions.shape[1], rotation_at(positions))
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

    caches = _open_caches(model, arguments)
    history, position_ids = _continue(caches, inputs, arguments, model.base_model.layers[0].self_attn.backend)
    ready = {"attention_mask": _ready_mask(model.base_model, inputs), "position_ids": position_ids}
    return (), arguments | ready | {STEP_KEYWORD: Step(model, history, position_ids, caches)}


def _continue(
    caches: list[PagedCache] | None, inputs: Tensor, arguments: dict[str, Any], backend: str
) -> tuple[History | Advance, Tensor]:
    """Return the history with the new tokens, and their positions."""
    (batch, seq), device = inputs.shape[:2], inputs.device
    mask, given = arguments.get("attention_mask"), arguments.get("position_ids")
    fixed = caches[0].steps_in_place(batch, seq, device) if caches else None
    if fixed is not None and (mask is None or marks_new_token(mask, batch, seq)):
        positions = per_token(
            "position_ids", fixed.count[None] + 0 if given is None else given, batch, 1, device
        )
        return fixed.advance(
            None if mask is None else mask.to(device).bool(), positions == 0, backend
        ), positions
    if not caches:
        past = History.empty(batch, device)
    elif not (past := caches[0].begin(batch, seq, device)).length:
        for cache in caches[1:]:  # which drops pools of another shape
            cache.begin(batch, seq, device)
    if given is None:
        given = torch.arange(past.length, past.length + seq, device=device)[None]
    positions = per_token("position_ids", given, batch, seq, device)
    return extend_history(past, positions, arguments), positions


def end_step(model: nn.Module, args: tuple, kwargs: dict[str, Any], output: object) -> None:
    step = kwargs.get(STEP_KEYWORD)
    if step is not None and step.owner is model:
        for cache in step.caches or ():
            cache.commit(step.history)


def _open_ledgers(decoder: Any) -> dict[int, Ledger | None]:
    """They belong to the pass, so that a layer finds the same one when checkpointing runs it again."""
    layers = (block.self_attn for block in decoder.layers) if torch.is_grad_enabled() else ()
    return {layer.layer_idx: layer._open_ledger() for layer in layers if hasattr(layer, "_open_ledger")}


def _open_caches(model: Any, arguments: dict[str, Any]) -> list[PagedCache] | None:
    """Return each layer's cache, if the pass has any, and leave their container in ``arguments``."""
    decoder, cache = model.base_model, _first(arguments, *CACHE_KEYWORDS)
    if decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled():
        return None  # like stock, which runs layers twice then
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
