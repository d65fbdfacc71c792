"""What ``generate()`` does otherwise in a sparsified model: it replays its steps from a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import Cache, DynamicCache, StaticCache

from sparse_attn.batch import Batch
from sparse_attn.hf.cache import ModelCache, PagedLayer, shared_of
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.forward import EXPECTED_LENGTH, WITHOUT_GRAPHS, is_observed, text_positions
from sparse_attn.hf.masks import finished_mask
from sparse_attn.hf.replay import DecodeGraph
from sparse_attn.hf.step import STEP_KEYWORD, Step
from sparse_attn.hf.versions import CACHE_KEYWORD


def prepare_cache(
    model: Any, stock: Callable[..., Any], config: Any, arguments: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Stands in for what makes the cache in every mode of ``generate()``, and tells it what will come."""
    result, cache = stock(config, arguments, *args, **kwargs), arguments.get(CACHE_KEYWORD)
    if isinstance(cache, Cache):
        setattr(cache, EXPECTED_LENGTH, config.max_length or 0)
        setattr(cache, WITHOUT_GRAPHS, bool(config.disable_compile))
    return result


def wants_decode_call(model: Any, stock: Callable[..., bool], arguments: dict[str, Any], config: Any) -> bool:
    """Stands in for the check of whether ``generate()`` should ask ``get_compiled_call`` for its step."""
    if config.compile_config is not None:
        return stock(arguments, config)
    return isinstance(arguments.get(CACHE_KEYWORD), DynamicCache | StaticCache) and not config.disable_compile


def decode_call(model: Any, stock: Callable[..., Any], compile_config: Any) -> Callable[..., Any]:
    """Stands in for ``get_compiled_call``. ``torch.compile`` takes minutes, so it runs only if asked for."""
    return ReplayedStep(model) if compile_config is None else stock(compile_config)


def refuse_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "generate_batch and transformers' continuous batching have no room in their pages for a sparsified "
        "model's codes and index keys; use sparse_attn.hf.ModelRunner, or generate() on a padded batch"
    )


def can_replay(model: Any) -> bool:
    """Whether the model is whole on one GPU, and has no hook that a replay would pass over."""
    weights = list(model.parameters())
    on_one_gpu = len({weight.device for weight in weights}) == 1 and weights[0].is_cuda
    return (
        on_one_gpu and not any(isinstance(weight, DTensor) for weight in weights) and not is_observed(model)
    )


class ReplayedStep:
    """Calls ``model`` as ``generate()`` does: with the same cache and options, and new tensors each time.

    The planner works outside the graph, so a cache can grow. The step is then captured again.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._graph: DecodeGraph | None = None
        self._layout: object = None  # what the graph was made for

    @property
    def captured(self) -> bool:
        return self._graph is not None and self._graph.captured

    @functools.cached_property
    def _can_replay(self) -> bool:
        """Asked at the first step, so that the first token does not wait for a look at every module."""
        return can_replay(self._model)

    def __call__(self, **arguments: Any) -> Any:
        ids, mask, cache = (arguments.get(name) for name in ("input_ids", "attention_mask", CACHE_KEYWORD))
        shared = shared_of(cache)
        wants_more = any(value for name, value in arguments.items() if name.startswith("output_"))
        one_token = ids is not None and ids.shape[1] == 1 and (mask is None or mask.ndim == 2)
        if not one_token or wants_more or shared is None or shared.planner.is_empty or not self._can_replay:
            return self._model(**arguments)
        return self._step(shared, cache, arguments)

    def _step(self, shared: ModelCache, cache: Any, arguments: dict[str, Any]) -> Any:
        ids, mask, planner = arguments["input_ids"], arguments.pop("attention_mask", None), shared.planner
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = ids.new_full(ids.shape, planner.length)
        shared.reserve(len(ids), planner.length + 1, ids.device, getattr(cache, EXPECTED_LENGTH, 0))
        batch = shared.plan(ids.shape, ids.device, None if mask is None else mask[:, -1:].bool(), None).batch
        if (positions := text_positions(arguments["position_ids"], ids.shape, ids.device)) is not None:
            batch = batch.at(positions.flatten())
        inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        if self._graph is None or self._layout != (shapes, planner.room, shared.moves):
            options = {name: value for name, value in arguments.items() if name not in inputs}
            self._graph = self._new_graph(shared, cache, options, ids)
        output = self._graph(batch, **inputs)
        planner.commit()
        self._layout = shapes, planner.room, shared.moves
        return output

    def _new_graph(
        self, shared: ModelCache, cache: Cache, options: dict[str, Any], ids: Tensor
    ) -> DecodeGraph:
        model, sparsified = self._model, find_decoder(self._model).sparsified
        options = options | {"attention_mask": finished_mask(len(ids), ids.device)}

        def call(batch: Batch, **inputs: Tensor) -> Any:
            return model(**inputs, **options, **{STEP_KEYWORD: Step(sparsified, batch, shared)})

        def stock_state() -> object:
            return [_describe(vars(layer)) for layer in cache.layers if not isinstance(layer, PagedLayer)]

        return DecodeGraph(call, Batch.for_graph(len(ids), shared.planner.room, ids.device), stock_state)


def _describe(state: object) -> object:
    """Return ``state`` with each tensor replaced by its address."""
    if isinstance(state, dict):
        return {name: _describe(value) for name, value in state.items()}
    if isinstance(state, list | tuple):
        return [_describe(value) for value in state]
    return state.data_ptr() if isinstance(state, Tensor) else state
