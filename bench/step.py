"""One layer of DeepSeek-V3.2's size on a step's time scale: a decode step, and a short prompt."""

import copy
from unittest import mock

import torch

from bench import ceilings
from bench.accuracy import check_error, gap
from bench.case import OURS, Options, Results
from bench.contest import Contest
from bench.kernels import ATTENTION_GAP
from bench.sources import normal
from bench.timing import ROUNDS, Captured, median_microseconds
from sparse_attn import LatentCache, SparseMLA, SparseMLAConfig
from sparse_attn.modules import mla

CONFIG = SparseMLAConfig()
STEP_GAP = 0.05  # the layer's kernels round otherwise than its reference, which moves some of the picks


def decode(options: Options, *, batch: int, keys: int) -> Results:
    """A replayed step on a static FP8 cache, beside reading the layer's weights at the card's bandwidth."""
    with options.device:
        layer = SparseMLA(CONFIG, backend=options.backend).bfloat16()
        cache, x = LatentCache("fp8", capacity=keys), normal(batch, 1, CONFIG.hidden_size)
        layer(normal(batch, keys - ROUNDS - 2, CONFIG.hidden_size), cache=cache)
        twin, twin_cache = SparseMLA(CONFIG, backend="reference").bfloat16(), copy.deepcopy(cache)
    twin.load_state_dict(layer.state_dict())
    call = Captured(lambda: (layer(x, cache=cache),))  # which takes two steps
    twin(x, cache=twin_cache)
    error = gap(call.outputs[0], twin(x, cache=twin_cache))
    check_error("gap", error, STEP_GAP)
    size = sum(weight.nbytes for weight in layer.parameters())
    return {
        OURS: {"gap": error, "bytes": size, "us": round(median_microseconds({OURS: call})[OURS], 2)},
        "Reading its weights": {"us": round(size / ceilings.bandwidth(options.device), 2)},
    }


def short_prompt(backend: str, *, tokens: int) -> Contest:
    """A prompt that fits the budget, by the dense path and by the sparse kernel with every token listed."""
    layer, x = SparseMLA(CONFIG, backend=backend).bfloat16(), normal(1, tokens, CONFIG.hidden_size)

    def run(dense_from: int) -> tuple[torch.Tensor]:
        with mock.patch.object(mla, "DENSE_FROM", dense_from):
            return (layer(x)[0],)

    (expected,), limits = run(tokens + 1), {"gap": 5 * ATTENTION_GAP}  # each rounds its own intermediates
    peers = {"sparse_mla": lambda: lambda: run(tokens + 1)}
    return Contest(lambda: run(1), peers, lambda y: {"gap": gap(y, expected)}, limits, limits)
