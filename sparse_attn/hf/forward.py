"""The forward pass of a sparsified model: read the arguments once, plan, run the stock decoder, commit.

A long prompt runs through the whole decoder a chunk at a time, so that no activation grows with it.
"""

import contextlib
import inspect
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from sparse_attn import ops
from sparse_attn.batch import TILE
from sparse_attn.cache import GrowingPlanner
from sparse_attn.hf import dry_run
from sparse_attn.hf.cache import ModelCache, adopt, has_stock_state, shared_of
from sparse_attn.hf.gqa import GQALayer, by_token
from sparse_attn.hf.linear import has_mamba1
from sparse_attn.hf.masks import Marks, finished_mask, given_mask, read_marks
from sparse_attn.hf.mla import MLASelfAttention
from sparse_attn.hf.rope import fused_rope
from sparse_attn.hf.step import STEP_KEYWORD, Step
from sparse_attn.hf.versions import CACHE_KEYWORD, CACHE_KEYWORDS
from sparse_attn.ops.checks import per_token
from sparse_attn.ops.dispatch import LaunchOnMeta
from sparse_attn.ops.modes import compute_dtype

CHUNK_TOKENS = 8192
EXPECTED_LENGTH = "sparse_attn_expected_length"  # an attribute that ``generate()`` leaves on its cache
WITHOUT_GRAPHS = "sparse_attn_without_graphs"  # and another

_BY_TOKEN = ("input_ids", "ple_input_ids", "inputs_embeds", "position_ids", "attention_mask")


def model_forward(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """``forward`` of a model around the decoder: if its head raises, the decoder's tokens are dropped too."""
    cache = next((given for given in (*args, *kwargs.values()) if isinstance(given, Cache)), None)
    if cache is None or STEP_KEYWORD in kwargs or torch.compiler.is_compiling():
        return stock(*args, **kwargs)
    with _Undo(cache):
        return stock(*args, **kwargs)


def decoder_forward(decoder: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = dict(kwargs)
    if args:
        arguments |= inspect.signature(stock).bind_partial(*args).arguments
    inputs = _first(arguments, "input_ids", "inputs_embeds")
    if inputs is None:  # transformers will object
        return stock(**arguments)
    if inputs.ndim < 2 or not inputs.numel():
        raise ValueError(f"the input must be [batch, seq] with one token or more, got {list(inputs.shape)}")
    _check_options(decoder, arguments)
    if not torch.compiler.is_compiling():
        build_kernels(decoder, inputs.device)
    if STEP_KEYWORD in arguments:  # a CUDA graph or a pool has planned the pass, and will commit it
        return _run(decoder, stock, arguments, arguments.pop(STEP_KEYWORD))
    cache = _open_cache(decoder, arguments)
    if cache is None or torch.compiler.is_compiling():
        return _plan_and_run(decoder, stock, arguments, inputs, cache)
    with _Undo(cache):
        return _plan_and_run(decoder, stock, arguments, inputs, cache)


def build_kernels(decoder: Any, device: torch.device) -> None:
    """Build all that ``decoder`` can launch on ``device``, once, so that no later request compiles."""
    sparsified = decoder.sparsified
    if device.type != "cuda" or device in sparsified.built:
        return
    backend = ops.resolve_backend(device, sparsified.backend)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else decoder.dtype
    if backend in ("hopper", "portable"):
        from sparse_attn.hf.kernels import kernels_of
        from sparse_attn.tilelang_kernels.runtime.precompile import build

        build(kernels_of(decoder, dtype, backend == "hopper"), device)
    if dry_run.launches_triton(decoder, backend):
        from sparse_attn.triton_kernels.runtime import loading_on

        # A size that an op refuses is refused when a request comes to that op.
        with loading_on(device), LaunchOnMeta(backend), contextlib.suppress(ValueError):
            dry_run.run_model(decoder, dtype)
    sparsified.built.add(device)


def _plan_and_run(
    decoder: Any, stock: Callable[..., Any], arguments: dict[str, Any], inputs: Tensor, cache: Cache | None
) -> Any:
    sparsified, shape, device = decoder.sparsified, inputs.shape[:2], inputs.device
    if cache is None:
        shared = ModelCache(sparsified, GrowingPlanner(), lasting=False)
    else:
        shared, prefix = adopt(cache, decoder)
        if prefix:
            _store_prefix(decoder, shared, prefix, given_mask(arguments.get("attention_mask")))
    past = shared.planner.next_position
    if isinstance(past, int):
        shared.reserve(shape[0], past + shape[1], device, getattr(cache, EXPECTED_LENGTH, 0))
    elif shape[1] > 1:
        past = shared.planner.length
    positions = text_positions(arguments.get("position_ids"), shape, device)
    marks = read_marks(shared, shape, device, None if positions is None else positions == 0, arguments)
    # DeepSeek-V4 pools real tokens, and by default its positions count those, as the planner's do.
    counted = positions is None and getattr(next(iter(sparsified.layers.values())), "counts_positions", False)
    if positions is None:
        positions = (torch.arange(shape[1], device=device) + past).expand(shape)
    mask = given_mask(arguments.get("attention_mask"))  # linear attention reads a 2-D one itself
    arguments["attention_mask"] = mask if mask is None or mask.ndim == 2 else finished_mask(shape[0], device)

    def run(span: slice, arguments: dict[str, Any]) -> Any:
        real, opens = (flags if flags is None else flags[:, span] for flags in marks)
        plan = shared.plan((shape[0], span.stop - span.start), device, real, opens)
        batch = plan.batch if counted else plan.batch.at(positions[:, span].flatten())
        if counted:
            arguments = arguments | {"position_ids": batch.positions.view(shape[0], -1)}
        step = Step(sparsified, batch, shared, decoder.training)
        step.may_replay = not getattr(cache, WITHOUT_GRAPHS, False)
        output = _run(decoder, stock, arguments, step)
        shared.planner.commit()
        if plan.overflow is not None and not isinstance(past, int):
            output[0].add_(plan.overflow[0].to(output[0].device))
        return output

    spans = _chunks(decoder, arguments, shape) if cache is not None else []
    if len(spans) < 2:
        return run(slice(0, shape[1]), arguments)
    hidden = None
    for span in spans:
        output = run(span, _part(arguments, span, past) | {"return_dict": True})
        part = output.last_hidden_state
        hidden = part.new_empty(*shape, part.shape[2]) if hidden is None else hidden
        hidden[:, span] = part
    output.last_hidden_state = hidden
    return output.to_tuple() if _option(decoder, arguments, "return_dict") is False else output


def _run(decoder: Any, stock: Callable[..., Any], arguments: dict[str, Any], step: Step) -> Any:
    first = next(iter(step.layers.values()))
    if isinstance(first, MLASelfAttention) and first.family.indexed:  # its masks bypass the interface
        masks = dict.fromkeys(decoder.config.layer_types)
        mask, seq = arguments.get("attention_mask"), _first(arguments, "input_ids", "inputs_embeds").shape[1]
        if "linear_attention" in masks and mask is not None and mask.ndim == 2 and seq > 1:
            masks["linear_attention"] = mask[:, -seq:]
        arguments = arguments | {"attention_mask": masks}
        # The oldest Qwen4 collects all positions there, for an indexer that we have replaced.
        if not torch.compiler.is_compiling() and hasattr(arguments.get(CACHE_KEYWORD), "position_ids"):
            del arguments[CACHE_KEYWORD].position_ids
    if torch.compiler.is_compiling() or not isinstance(first, GQALayer):
        return step.run(stock, arguments)
    with fused_rope(decoder, _first(arguments, "input_ids", "inputs_embeds").device):
        return step.run(stock, arguments)


def text_positions(given: Tensor | None, shape: torch.Size, device: torch.device) -> Tensor | None:
    """Return ``position_ids`` as ``shape``. Multimodal RoPE has three axes more, or only those."""
    if isinstance(given, Tensor) and given.ndim == 3:
        given = given[0] if len(given) == 4 else None
    return None if given is None else per_token("position_ids", given, shape, device)


def _chunks(decoder: Any, arguments: dict[str, Any], shape: torch.Size) -> list[slice]:
    """Cut a long call, unless anyone could tell: by a gradient, a hook, an output, RoPE or a lost state."""
    rows, seq = shape
    step = max(1, CHUNK_TOKENS // rows // TILE) * TILE
    if seq < step + 2 or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return []
    others = [value for name, value in arguments.items() if name not in _BY_TOKEN]
    outputs = [name for name in (*arguments, *vars(decoder.config)) if name.startswith("output_")]
    rope = str(getattr(decoder.config, "rope_parameters", None))
    if (
        any(isinstance(value, Tensor | list | tuple) for value in others)
        or any(_option(decoder, arguments, name) for name in outputs)
        or "dynamic" in rope  # these two depend on the last position of a call
        or "longrope" in rope
        or has_mamba1(decoder)
        or any(map(is_observed, decoder.children()))
    ):
        return []
    cuts = [*range(0, seq - 1, step), seq]  # a last chunk of one token would be taken for decoding
    return [slice(*span) for span in pairwise(cuts)]


def is_observed(module: nn.Module) -> bool:
    """Whether a hook, other than transformers' own for its outputs, watches anything in ``module``."""
    everywhere = torch.nn.modules.module
    tables = [table for one in module.modules() for table in (one._forward_hooks, one._forward_pre_hooks)]
    tables += [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    hooks = (hook for table in tables for hook in table.values())
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


def _part(arguments: dict[str, Any], span: slice, past: int) -> dict[str, Any]:
    """Return the arguments of a call on the positions ``span``."""
    cuts = {
        "input_ids": (slice(None), span),
        "ple_input_ids": (slice(None), span),
        "inputs_embeds": (slice(None), span),
        "position_ids": (..., span),
    }
    if (mask := arguments["attention_mask"]) is not None and mask.ndim == 2:
        cuts["attention_mask"] = ..., slice(past + span.stop)
    return arguments | {
        name: arguments[name][cut] for name, cut in cuts.items() if arguments.get(name) is not None
    }


def _store_prefix(
    decoder: Any, shared: ModelCache, prefix: dict[int, tuple[Tensor, Tensor]], mask: Any
) -> None:
    first = next(iter(prefix.values()))[0]
    rows, length = first.shape[0], first.shape[2]
    padded = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] > length
    marks = Marks(mask[:, :length].to(first.device).bool().expand(rows, -1) if padded else None, None)
    step = Step(decoder.sparsified, shared.plan((rows, length), first.device, *marks).batch, shared)
    for number, (keys, values) in prefix.items():
        layer = decoder.sparsified.layers[number]
        keys, values = (
            heads.to(compute_dtype(heads.new_empty(0, dtype=decoder.dtype))) for heads in (keys, values)
        )
        layer.store(by_token(keys), by_token(values), *layer.open(step, keys, values))
    shared.planner.commit()


def _open_cache(decoder: Any, arguments: dict[str, Any]) -> Any:
    """Return the pass's cache, if it has one, and leave it in ``arguments`` under this release's name."""
    cache = _first(arguments, *CACHE_KEYWORDS)
    if getattr(decoder, "gradient_checkpointing", False) and decoder.training and torch.is_grad_enabled():
        cache, arguments["use_cache"] = None, False  # like stock, which runs layers twice then
    if cache is None and _option(decoder, arguments, "use_cache"):
        cache = DynamicCache(config=decoder.config)
    for keyword in CACHE_KEYWORDS:
        arguments.pop(keyword, None)
    arguments[CACHE_KEYWORD] = cache
    return cache


def _check_options(decoder: Any, arguments: dict[str, Any]) -> None:
    if _option(decoder, arguments, "output_attentions"):
        raise ValueError("output_attentions must be false: a sparsified model never forms attention weights")
    if _option(decoder, arguments, "is_causal") is False:
        raise ValueError("is_causal must be true: a sparsified model attends to earlier tokens only")
    if decoder.training and (dropout := getattr(decoder.config, "attention_dropout", 0)):
        raise ValueError(
            f"attention_dropout must be 0 in training, got {dropout}; set it to 0 in the config, or call "
            "model.eval()"
        )


class _Undo:
    """A context that takes a cache back to its length if the block raises."""

    def __init__(self, cache: Cache) -> None:
        shared = shared_of(cache)
        self._cache, self._layers = cache, list(cache.layers)
        self._length = 0 if shared is None else shared.planner.next_position
        if shared is not None:
            shared.touched = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or (shared := shared_of(self._cache)) is None or not isinstance(self._length, int):
            return
        if has_stock_state(self._cache) and shared.touched:
            shared.spoiled = True  # the state of linear attention cannot be taken back
        elif not any(getattr(layer, "shared", None) is shared for layer in self._layers):
            self._cache.layers = self._layers or self._cache.layers  # with what stock attention had cached
            shared.truncate(0)
        elif shared.planner.length != self._length:
            try:
                shared.truncate(self._length)
            except ValueError:  # a sliding window has moved on
                shared.spoiled = True


def _option(decoder: Any, arguments: dict[str, Any], name: str) -> Any:
    return getattr(decoder.config, name, None) if arguments.get(name) is None else arguments[name]


def _first(arguments: dict[str, Any], *names: str) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)
