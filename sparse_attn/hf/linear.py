"""The recurrent and convolution states of linear layers, for the sequences of a pool.

The stock modules compute. Each is called on a rectangle of sequences at a time, with a stock cache that holds
their states. A state is known by the pool's slot of the last token that it has seen, and a step writes its
result to another place. So forks share a state, each draft has one, and a step that fails spoils none.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from sparse_attn.batch import PAGE_SIZE
from sparse_attn.cache.pool import Run
from sparse_attn.hf.overrides import override
from sparse_attn.hf.places import Places
from sparse_attn.hf.versions import CACHE_KEYWORDS
from sparse_attn.ragged import Pages, Row

_STATES = ("conv_states", "recurrent_states")  # of a stock cache layer: each maps numbers to a tensor or None
_SERVING: ContextVar[Callable[..., Tensor] | None] = ContextVar("sparse_attn_linear", default=None)


class Call(NamedTuple):
    """n sequences that a module takes at once. Place 0 belongs to none, and serves a graph's padding.

    Args:
        tokens: [n, new], their tokens in the batch.
        sources: [n], the places of their states so far, or None if they are at their start.
        targets: [n], the places of their states afterwards.
    """

    tokens: Tensor
    sources: Any
    targets: Tensor


class LinearStates:
    """Holds the states of the linear layers in ``decoder``, if it has any.

    It begins with room for a step of ``sequences``, and grows if more states are alive at once.
    """

    def __init__(self, decoder: Any, sequences: int, slots: int) -> None:
        self._blank = DynamicCache(config=decoder.config)
        self._keywords = _stateful_modules(decoder, self._blank.is_linear)
        self._held: dict[nn.Module, Any] = {}  # stock cache layers, with a row for each place
        self.places = Places(2 * sequences, slots)
        self.moves = 0  # how often the states have been replaced, which a CUDA graph would not follow
        for module in self._keywords:
            override(module, "forward", _forward, decoder)

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for layer in self._held.values() for state in _states(layer))

    def plan(
        self,
        rows: Sequence[Row],
        origins: Mapping[int, int],
        checkpoints: Sequence[Run],
        device: torch.device,
    ) -> list[Call]:
        """Return the calls for ``rows``, in which drafts come after their parents.

        ``origins`` maps each page that has just been copied to the one that it was copied from.
        """
        if not self._keywords:
            return []
        depths: dict[int, int] = {}  # by target
        alike = defaultdict(list)
        for row, stop in zip(rows, accumulate(len(row.tokens) for row in rows), strict=True):
            new = len(row.tokens)
            source, target = _last_slot(row.pages, row.past), _last_slot(row.pages, row.past + new)
            depths[target] = depth = depths.get(source, -1) + 1
            if not depth:
                page, offset = divmod(source, PAGE_SIZE)
                source = origins.get(page, page) * PAGE_SIZE + offset
            alike[depth, new, row.past > 0].append((stop - new, source, target))
        self.places.assign(list(depths), [_last_slot(*run) for run in checkpoints], self._grow)

        def call(new: int, continues: bool, firsts: Any, sources: Any, targets: Any) -> Call:
            tokens = (torch.tensor(firsts)[:, None] + torch.arange(new)).to(device, non_blocking=True)
            return Call(tokens, places(sources) if continues else None, places(targets))

        def places(slots: Sequence[int]) -> Tensor:
            return torch.from_numpy(1 + self.places.of(slots)).to(device, non_blocking=True)

        return [call(*kind[1:], *zip(*alike[kind], strict=True)) for kind in sorted(alike)]

    @contextmanager
    def serving(self, calls: list[Call]) -> Iterator[None]:
        """Within this, the modules take the one row of a pass as those ``calls``."""
        token = _SERVING.set(partial(self._run, calls))
        try:
            yield
        finally:
            _SERVING.reset(token)

    def check_resumes(self, run: Run) -> None:
        if self._keywords:
            raise ValueError(
                "a linear layer keeps only its latest state, so a sequence can be truncated only to 0, "
                f"got {run.length}; fork it where it may have to go back, or give it drafts"
            )

    def _run(
        self, calls: list[Call], module: Any, stock: Callable[..., Tensor], args: Any, kwargs: Any
    ) -> Any:
        row, output = (1, sum(call.tokens.numel() for call in calls)), None
        for tokens, sources, targets in calls:
            own = partial(_own_tokens, row, tokens)
            bound = inspect.signature(stock).bind(*map(own, args), **{k: own(v) for k, v in kwargs.items()})
            cache = bound.arguments[self._keywords[module]] = self._load(module, sources)
            part = stock(*bound.args, **bound.kwargs)
            self._store(module, cache.layers[module.layer_idx], targets)
            output = part.new_empty(*row, *part.shape[2:]) if output is None else output
            output[0, tokens.to(part.device)] = part
        return output

    def _load(self, module: Any, sources: Tensor | None) -> DynamicCache:
        """Return a cache with the states of ``module`` in every layer, as some modules ask the last one."""
        if sources is None:
            layer = copy.deepcopy(self._blank.layers[module.layer_idx])
        else:
            layer = _map_states(self._held[module], lambda state: state[sources.to(state.device)])
        cache = copy.copy(self._blank)
        cache.layers = [layer] * len(cache.layers)
        return cache

    def _store(self, module: nn.Module, layer: Any, targets: Tensor) -> None:
        if module not in self._held:  # only a call shows the shapes of the states
            with torch.inference_mode(False):
                self._held[module] = _resized(copy.deepcopy(layer), len(self.places))
        for held, state in zip(_states(self._held[module]), _states(layer), strict=True):
            held[targets.to(held.device)] = state

    def _grow(self, size: int) -> None:
        self.moves += 1
        with torch.inference_mode(False):
            for module, layer in self._held.items():
                self._held[module] = _resized(layer, size)


def has_mamba1(decoder: nn.Module) -> bool:
    """transformers' Mamba-1 scans from zero, not from its cached state, in any call of several tokens."""
    return any(
        hasattr(module, "ssm_state_size") and hasattr(module, "x_proj") for module in decoder.modules()
    )


def _forward(module: nn.Module, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    run = None if torch.compiler.is_compiling() else _SERVING.get()
    return stock(*args, **kwargs) if run is None else run(module, stock, args, kwargs)


def _stateful_modules(decoder: Any, is_linear: list[bool]) -> dict[nn.Module, str]:
    """Return the parts of decoder layers that keep a state, each with its name for the cache."""
    kinds = getattr(decoder.config, "layer_types", None) or [None] * len(is_linear)
    numbers = {n for n, linear in enumerate(is_linear) if linear and kinds[n] not in ("mlp", "moe")}
    layers = (one for one in decoder.modules() if isinstance(one, GradientCheckpointingLayer))
    keywords = {
        part: name
        for layer in layers
        for part in layer.children()
        if getattr(part, "layer_idx", None) in numbers
        for name in inspect.signature(part.forward).parameters
        if name in (*CACHE_KEYWORDS, "cache_params")
    }
    if numbers - {part.layer_idx for part in keywords} or has_mamba1(decoder):
        raise ValueError(
            f"a pool needs linear layers that go on from a cached state, which {decoder.config.model_type}'s "
            "do not; use generate() on a padded batch"
        )
    return keywords


def _own_tokens(row: tuple[int, int], tokens: Tensor, value: Any) -> Any:
    """Return the part of an argument that belongs to ``tokens``, if it has an entry for each of ``row``."""
    by_token = isinstance(value, Tensor) and value.shape[:2] == row
    return value[0, tokens.to(value.device)] if by_token else value


def _last_slot(pages: Pages, length: int) -> int:
    """Return the slot of the last of ``length`` tokens, or -1 for none."""
    page, offset = divmod(length - 1, PAGE_SIZE)
    return int(pages[page]) * PAGE_SIZE + offset if length else -1


def _states(layer: Any) -> list[Tensor]:
    return [state for name in _STATES for state in getattr(layer, name).values() if state is not None]


def _map_states(layer: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of a stock cache layer, with each state changed."""
    layer = copy.copy(layer)
    for name in _STATES:
        states = getattr(layer, name).items()
        setattr(layer, name, {key: None if state is None else change(state) for key, state in states})
    return layer


def _resized(layer: Any, places: int) -> Any:
    return _map_states(
        layer, lambda state: pad(state, (0, 0) * (state.ndim - 1) + (0, 1 + places - len(state)))
    )
