"""A step of dense MLA behind a gate that samples blocks, beside the other ways to run that layer."""

from functools import partial

from torch import Tensor

from bench.accuracy import gap
from bench.choices import Choices
from bench.contest import Contest
from bench.sources import normal
from bench.timing import Run
from sparse_attn import Buffers, SequencePool, SparseMLA, SparseMLAConfig
from sparse_attn.batch import PAGE_SIZE, pages_for
from sparse_attn.cache import formats
from sparse_attn.gates import GateSpec, KeysGate, MLPGate, Threshold
from sparse_attn.gates.selection import Selection
from sparse_attn.selectors import Inputs

PIECE = 1 << 15  # tokens of a context that are drawn at once
THRESHOLD = Threshold(0.15)  # about what "auto" is for GQA
SAMPLING_GAP = 0.003  # from dense attention


def layer_step(
    backend: str, *, batch: int, queries: int, keys: int, heads: int, untrained: int = 0
) -> Contest:
    """A layer of DeepSeek-V3's size but for its ``heads``, with random weights, whose attention is thin."""
    config = SparseMLAConfig(num_attention_heads=heads, index_topk=None)
    gate = (KeysGate if untrained else MLPGate)(GateSpec.of(config), block_size=16)
    weights = SparseMLA(config).bfloat16().state_dict()
    x, width = normal(batch * queries, config.hidden_size), gate.spec.head_dim
    # Each sequence's latents have a mean of their own, as real values do. Else their mix would be only noise.
    latents = normal(batch, keys - queries, width) + normal(batch, 1, width)

    def layer_under(selection: Selection | str | None) -> SparseMLA:
        layer = SparseMLA(config, gate=gate if selection else None, selection=selection, backend=backend)
        layer.requires_grad_(False).load_state_dict(weights, assign=True)
        return layer

    def step_under(selection: Selection | None) -> Run:
        return _after(layer_under(selection), latents, queries, x)

    layer = layer_under("auto")
    ours, dense = _after(layer, latents, queries, x), step_under(None)
    kept, (expected,) = round(Choices(layer.selector, ours).tokens_kept), dense()
    others: dict[str, Selection] = {"A fixed budget": kept, "The threshold rule": THRESHOLD}
    return Contest(
        ours,
        {"Dense": lambda: dense},
        lambda y: {"gap": gap(y, expected)},
        {"gap": SAMPLING_GAP},
        {"gap": 0.0},
        work={"tokens_kept": kept},
        references={name: partial(step_under, selection) for name, selection in others.items()},
    )


def _after(layer: SparseMLA, latents: Tensor, queries: int, x: Tensor) -> Run:
    """Cache ``latents`` [sequences, n, width], and return the step that brings ``x``."""
    pool, buffers = SequencePool(len(latents) * pages_for(latents.shape[1] + queries) * PAGE_SIZE), Buffers()
    buffers.reserve(layer, pool, x.dtype, x.device)
    sequences = [pool.add() for _ in latents]
    for sequence, context in zip(sequences, latents, strict=True):
        for keys in context.split(PIECE):
            with pool.step({sequence: len(keys)}):
                piece = pool.plan((1, len(keys)), x.device).batch
                formats.write_latents(buffers, piece.slots, keys, layer.backend)
                read_keys = partial(formats.read_latents, buffers, layer.backend)
                layer.selector.update(Inputs(keys[:, None], read_keys), piece, buffers)
    with pool.step(dict.fromkeys(sequences, queries)):
        step = pool.plan((1, len(x)), x.device).batch
    return lambda: (layer.run(x, step, buffers),)
