"""Whole models of real shapes with random weights, timed through ``generate()`` and in a pool."""

import copy
import functools
import gc
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache, StoppingCriteria

from bench.case import DISTILLED, OURS, K, Options, Results
from bench.contest import failure
from bench.prompts import draw_selections
from sparse_attn import Batch, Group, SequencePool, ragged, sparsify
from sparse_attn.batch import PAGE_SIZE, pages_for
from sparse_attn.evals.cost import measure
from sparse_attn.evals.quality import NOT_CUDNN
from sparse_attn.gates import MLPGate
from sparse_attn.hf import CACHE_KEYWORD, ModelRunner, cache_bytes, describe
from sparse_attn.hf.forced import CUDNN, DYNAMIC, FLASH, STATIC, Mode
from sparse_attn.hf.twin import dense_twin
from sparse_attn.selectors import Blocks, GateSelector

BUDGET = 2048
NEW_TOKENS = 128
WARM_TOKENS = 5  # by then a step has been compiled or captured, and replayed
SECONDS = 1.0  # calls are repeated until they have taken this long, and the fastest counts
POOL_STEPS = 32
CHUNK_STEP = 32
OWN_STATIC = f"{OURS}, static cache"
LOCAL = f"{OURS}, local selections"
SHAPES: dict[str, dict[str, Any]] = {
    "llama": {  # Llama-3.1-8B
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
    },
    "qwen3_moe": {  # Qwen3-30B-A3B
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "deepseek_v32": {},  # its first three layers have no experts
}


class Clock(StoppingCriteria):
    """Notes when each token is ready. After the first, ``generate()`` goes on in another ``mode``."""

    def __init__(self, modes: ExitStack, mode: Mode) -> None:
        self.times: list[float] = []
        self._modes, self._mode = modes, mode

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        input_ids[0, -1].item()
        self.times.append(time.perf_counter())
        if len(self.times) == 1:
            self._modes.enter_context(self._mode.attention())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class LocalSelector(GateSelector):
    """Scores and chooses as ``gate`` does, and then gives a prompt's queries ``lists`` instead."""

    def __init__(self, gate: GateSelector, lists: Tensor) -> None:
        super().__init__(gate.layer, gate.selection, gate.backend)
        self._lists = lists

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, *args: Any, **kwargs: Any) -> Blocks:
        chosen = super().choose(q, state, batch, group, *args, **kwargs)
        assert isinstance(chosen, Blocks)
        if group.decoding:
            return chosen
        return chosen._replace(blocks=self._lists[group.length - group.size : group.length])


def generate(
    options: Options, *, shape: str, layers: int, tokens: int, compiled: int = 0, union: int = 0
) -> Results:
    """The first token and the later ones, with default settings but for the budget.

    Beyond 32K, stock's prefill runs only through cuDNN, which is far ahead of flash by then. With
    ``compiled``, both sides also decode in a static cache, which for stock means ``torch.compile``. With
    ``union``, one more side attends to lists that neighbours share, as ``draw_selections`` makes them.
    """
    model = random_model(shape, layers, options.device)
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=options.device)
    ours = functools.partial(_sparse, backend=options.backend)
    sides: dict[str, tuple[Callable[[Any], Any], Mode, Mode]] = {OURS: (ours, DYNAMIC, DYNAMIC)}
    if describe(model).target == "gqa":
        sides[DISTILLED] = functools.partial(ours, distilled=True), DYNAMIC, DYNAMIC
        if union:
            sides[LOCAL] = (
                functools.partial(_local, sparse=ours, tokens=tokens, union=union),
                DYNAMIC,
                DYNAMIC,
            )
        sides["transformers, cuDNN then flash"] = dense_twin, CUDNN, FLASH
        if tokens <= 32 * K:
            sides["transformers, flash"] = dense_twin, FLASH, FLASH
        if compiled:
            sides["transformers, static and compiled"] = dense_twin, STATIC, STATIC
    if compiled:
        sides[OWN_STATIC] = ours, STATIC, STATIC
    results = {}
    for side, (prepare, reading, writing) in sides.items():
        cache = StaticCache(model.config, tokens + NEW_TOKENS) if writing is STATIC else None
        call = functools.partial(_one_call, ids=ids, reading=reading, writing=writing, cache=cache)
        try:
            prepared = prepare(model)
            if writing is STATIC or tokens <= 8 * K:
                call(prepared, new_tokens=WARM_TOKENS)
            else:  # what a length loads, and then what a model does only in its first call
                call(prepare(_first_layers(model)), new_tokens=WARM_TOKENS)
                call(prepared, ids=ids[:, :K], new_tokens=WARM_TOKENS)
            results[side] = _fastest(functools.partial(call, prepared))
        except Exception as error:
            results[side] = failure(error)
    return results


def eager_step(options: Options, *, layers: int, tokens: int, beams: int = 1, drafts: int = 0) -> Results:
    """A step that no graph of the whole model serves. It reorders its ``beams``, or crops its ``drafts``."""
    model, results = random_model("llama", layers, options.device), {}
    ids = torch.randint(model.config.vocab_size, (beams, tokens), device=options.device)
    order = torch.arange(beams, device=options.device).roll(1)
    sides = {OURS: _sparse(model, backend=options.backend), "transformers": dense_twin(model)}
    for side, twin in sides.items():
        with sdpa_kernel(NOT_CUDNN):  # which plans anew for each length
            cache = twin(ids, logits_to_keep=1)[CACHE_KEYWORD]
            for _ in range(2):  # the first round captures the graphs
                with measure(options.device) as cost:
                    for _ in range(POOL_STEPS):
                        twin(ids[:, : 1 + drafts], **{CACHE_KEYWORD: cache})
                        if beams > 1:
                            cache.reorder_cache(order)
                        if drafts:
                            cache.crop(-drafts)
        results[side] = {"us": round(1e6 * cost.seconds / POOL_STEPS, 1)}
    return results


def pool(options: Options, *, layers: int, sequences: int, tokens: int) -> Results:
    """A decode step of a ``ModelRunner``, against a budget that covers the context in the same pool."""
    model, results = random_model("llama", layers, options.device), {}
    room = tokens + 4 * POOL_STEPS
    sides: dict[str, dict[str, Any]] = {
        OURS: {},
        DISTILLED: {"distilled": True},
        "Dense, in the same pool": {"budget": room},
    }
    for side, settings in sides.items():
        runner = ModelRunner(
            _sparse(model, backend=options.backend, **settings),
            SequencePool(sequences * room),
            max_sequences=sequences,
            max_length=room,
        )
        step = {sequence: [0] for sequence in _random_sequences(runner, sequences, tokens)}
        for _ in range(2):  # the first round captures the graph
            with measure(options.device) as cost:
                for _ in range(POOL_STEPS):
                    runner.step(step)
        results[side] = {"us": round(1e6 * cost.seconds / POOL_STEPS, 1)}
        del runner
        _free_memory()
    return results


def mixed_step(
    options: Options, *, layers: int, decodes: int, chunks: int, tokens: int, long: int = 0
) -> Results:
    """A step of ``decodes`` single tokens, ``chunks`` chunks of 32, 64, ... tokens, and a ``long`` one."""
    model = _sparse(random_model("llama", layers, options.device), backend=options.backend)
    counts = [1] * decodes + [CHUNK_STEP * (number + 1) for number in range(chunks)] + [long] * bool(long)
    room = tokens + pages_for(max(counts)) * PAGE_SIZE
    runner = ModelRunner(model, SequencePool(len(counts) * room), max_length=room)
    sequences = _random_sequences(runner, len(counts), tokens)
    step = {sequence: [0] * count for sequence, count in zip(sequences, counts, strict=True)}

    def seconds(queries: int, pairs: int) -> float:
        limits = mock.patch.multiple(ragged, TILED_QUERIES=queries, TILED_PAIRS=pairs)
        with limits, measure(options.device) as cost:
            runner.step(step)
        for sequence in step:
            runner.pool.truncate(sequence, tokens)
        return cost.seconds

    sides = {OURS: (ragged.TILED_QUERIES, ragged.TILED_PAIRS), "A launch for each length": (0, 0)}
    if long:
        sides["One launch, the long chunk too"] = sys.maxsize, sys.maxsize
    return {
        side: {"us": round(1e6 * min(seconds(*most) for _ in range(POOL_STEPS)), 1)}
        for side, most in sides.items()
    }


def first_call(options: Options, *, tokens: int) -> Results:
    """``generate()`` on two layers, in a new process whose kernel cache is empty."""
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process,
    ):
        seconds = process.submit(_first_call, options, tokens, cache).result()
    return {OURS: {"us": round(1e6 * seconds), "cores": len(os.sched_getaffinity(0))}}


@functools.lru_cache(1)
def random_model(shape: str, layers: int, device: torch.device) -> Any:
    sizes = SHAPES[shape] | {"num_hidden_layers": layers, "max_position_embeddings": K * K}
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(shape, **sizes), dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    return model.eval()


def _sparse(model: Any, *, backend: str, budget: int = BUDGET, distilled: bool = False) -> Any:
    """Return a sparsified twin. An untrained MLP gate takes as long as a distilled one."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    gate = MLPGate(describe(model)) if distilled else None
    return sparsify(twin, budget=budget, gate=gate, backend=backend)


def _local(model: Any, *, sparse: Callable[[Any], Any], tokens: int, union: int) -> Any:
    twin = sparse(model)
    layers = twin.model.sparsified.layers.values()
    with model.device:
        lists = draw_selections(tokens, BUDGET, next(iter(layers)).selector.block_size, union)
    for layer in layers:
        layer.selector = LocalSelector(layer.selector, lists)
    return twin


def _first_layers(model: Any) -> Any:
    """Return a model of two layers that loads the same kernels, where warming up the whole takes long."""
    return random_model.__wrapped__(model.config.model_type, 2, model.device)


def _one_call(
    model: Any, *, ids: Tensor, reading: Mode, writing: Mode, cache: StaticCache | None, new_tokens: int
) -> dict[str, Any]:
    """A static ``cache`` serves every call, so that stock compiles and records its step only once."""
    options = {} if cache is None else {CACHE_KEYWORD: cache}
    if cache is not None:
        cache.reset()
    with ExitStack() as modes, measure(ids.device) as cost:
        modes.enter_context(reading.attention())
        clock, start = Clock(modes, writing), time.perf_counter()
        output = model.generate(
            ids, max_new_tokens=new_tokens, stopping_criteria=[clock], return_dict_in_generate=True, **options
        )
    return {
        "first_token_us": round(1e6 * (clock.times[0] - start)),
        "step_us": round(1e6 * (clock.times[-1] - clock.times[0]) / (new_tokens - 1), 1),
        "working_bytes": max(0, (cost.peak_bytes or 0) - cache_bytes(getattr(output, CACHE_KEYWORD))),
    }


def _fastest(call: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """Return the figures of one whole call, with the first token of the fastest of it and shorter ones."""
    _free_memory()
    figures = call(new_tokens=NEW_TOKENS)
    firsts = [figures["first_token_us"]]
    while sum(firsts) < 1e6 * SECONDS:
        firsts.append(call(new_tokens=2)["first_token_us"])
    return figures | {"first_token_us": min(firsts)}


def _random_sequences(runner: ModelRunner, count: int, tokens: int) -> Iterator[int]:
    """Add sequences of random keys and values, which spares reading them through the model."""
    device, layers = runner.model.device, runner.model.model.sparsified.layers
    for _ in range(count):
        sequence = runner.pool.add()
        with runner.pool.step({sequence: tokens}):
            batch = runner.pool.plan((1, tokens), device).batch
            for number, layer in layers.items():
                heads = torch.randn(2, tokens, layer.groups, layer.head_dim, device=device).bfloat16()
                buffers = runner.cache.buffers[number]
                buffers.reserve(layer, runner.pool, heads.dtype, device)
                layer.store(*heads, batch, buffers)
                runner.pool.commit(buffers)
        yield sequence


def _first_call(options: Options, tokens: int, cache: str) -> float:
    os.environ["TILELANG_CACHE_DIR"] = cache
    model = _sparse(random_model("llama", 2, options.device), backend=options.backend)
    with measure(options.device) as cost:
        model.generate(torch.zeros(1, tokens, dtype=torch.int64, device=options.device), max_new_tokens=8)
    return cost.seconds


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
