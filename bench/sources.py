"""Where an indexer's inputs come from: random numbers, or the example model reading a text."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.gates import GateLayer, GateSpec, MLPGate, load_gate
from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.gates.spec import GateInputs
from sparse_attn.layout import FP8
from sparse_attn.ops.hadamard import quantize_heads

INDEX_HEADS, INDEX_DIM = 64, 128
GATE_BLOCK = 16  # with codes of 32 bytes, the setting at which the example model keeps its quality
LAYER = 2
WINDOW = 32768  # the example model's context


class Drawn(NamedTuple):
    """One sequence's keys, and the queries of its last tokens."""

    q: Tensor
    keys: Tensor
    key_scale: Tensor
    weights: Tensor
    shown: GateInputs


class Random:
    """Inputs without any pattern, and an untrained gate, which costs what a trained one does."""

    code_width = 32

    def draw(self, queries: int, keys: int) -> Drawn:
        q, all_keys = normal(queries, INDEX_HEADS, INDEX_DIM), normal(keys, 1, INDEX_DIM)
        shown = GateInputs(q, all_keys, weights := torch.randn(queries, INDEX_HEADS))
        return Drawn(q.to(FP8), all_keys[:, 0].to(FP8), torch.rand(keys), weights, shown)

    def picks(self, ends: Tensor, k: int) -> Tensor:
        """Return ``k`` distinct columns below each of ``ends``."""
        keys = int(ends.max())
        draws = torch.rand(len(ends), keys).masked_fill_(torch.arange(keys) >= ends[:, None], -1)
        return draws.topk(k, sorted=False).indices.int()

    def gate(self) -> GateLayer:
        sizes = {"heads": INDEX_HEADS, "groups": 1, "head_dim": INDEX_DIM}
        spec = GateSpec(target="indexer", layers=(0,), **sizes, scale=(INDEX_HEADS * INDEX_DIM) ** -0.5)
        gate = MLPGate(spec, block_size=GATE_BLOCK, width=self.code_width).requires_grad_(False).bfloat16()
        return cast(GateLayer, gate.layer(0))


class WideCodes(Random):
    """Its gate has the codes that ``distill`` gives one in front of an indexer."""

    code_width = 64


class Example(Random):
    """A layer of the example model, whose 16 index heads are each repeated four times.

    A context longer than the model's is made of windows of ``text`` that it reads one by one.
    """

    def __init__(self, text: Path) -> None:
        self.text = text

    def draw(self, queries: int, keys: int) -> Drawn:
        seen = _read(self.text, keys, torch.get_default_device())
        assert seen.weights is not None
        copies = INDEX_HEADS // seen.q.shape[1]
        q = seen.q[-queries:].repeat(1, copies, 1)
        weights = seen.weights[-queries:].repeat(1, copies) / copies
        (values, q_scale), (key_values, key_scale) = quantize_heads(q), quantize_heads(seen.keys)
        shown = GateInputs(q, seen.keys, weights)
        return Drawn(values, key_values[:, 0], key_scale[:, 0], (weights * q_scale).float(), shown)

    def picks(self, ends: Tensor, k: int) -> Tensor:
        return ops.select_tokens(*self.draw(len(ends), int(ends.max()))[:4], k, ends=ends.int())

    def gate(self) -> GateLayer:
        from sparse_attn.evals import EXAMPLE_GATE

        with torch.device("cpu"):
            layer = cast(MLPGateLayer, load_gate(EXAMPLE_GATE).layer(LAYER)).requires_grad_(False)
        for weight in layer.query.parameters():
            weight.data = weight.repeat(INDEX_HEADS // len(weight), 1, 1)
        layer.spec = replace(layer.spec, heads=INDEX_HEADS)
        return layer.to(torch.get_default_device(), torch.bfloat16)


RANDOM = Random()


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


@functools.cache
def _read(text: Path, tokens: int, device: torch.device) -> GateInputs:
    """Return the keys of ``tokens`` tokens, and the queries of the last window."""
    from sparse_attn import sparsify
    from sparse_attn.evals import EXAMPLE_MODEL
    from sparse_attn.evals.haystack import make_haystacks
    from sparse_attn.evals.text import read_text
    from sparse_attn.hf import load_model, load_tokenizer
    from sparse_attn.hf.capture import capture

    with torch.device("cpu"):
        model, length = sparsify(load_model(EXAMPLE_MODEL, device=device)), min(tokens, WINDOW)
        sizes = {"length": length, "samples": tokens // length, "facts": 1}
        windows = make_haystacks(load_tokenizer(EXAMPLE_MODEL), read_text(text), **sizes)  # type: ignore[arg-type]
        rows, keys = torch.arange(length), []
        for window in windows:  # each has left room for a question, which its first tokens fill
            keys.append((seen := capture(model, window.ids.repeat(2)[:length], rows, [LAYER])[LAYER]).keys)
    return seen._replace(keys=torch.cat(keys))
