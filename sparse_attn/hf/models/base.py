"""What the families with wiring of their own have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from sparse_attn.batch import Batch, Group
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.config import SparseMLAConfig
from sparse_attn.families.pooling import FinishedGroups, Pooling
from sparse_attn.hf.mla import MLASelfAttention
from sparse_attn.hf.norms import is_llamas_norm
from sparse_attn.hf.step import Step
from sparse_attn.introspection.plain import plain_norms
from sparse_attn.modules import Indexer
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.modules.indexer_loss import IndexerLoss, has_loss
from sparse_attn.modules.layer import make_selector
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Selector

INDEXER_SIZES = ("index_n_heads", "index_head_dim", "index_topk")
_WIDTHS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


@dataclass(frozen=True, kw_only=True)
class FamilyConfig(SparseMLAConfig):
    """The dimensions of one layer. Its RoPE is the stock model's, so ``rope_parameters`` mean nothing.

    Args:
        scale: The factor on attention logits.
        index_ratio: The tokens that one index key pools.
    """

    scale: float
    index_ratio: int = 1

    @property
    def softmax_scale(self) -> float:
        return self.scale


@dataclass(frozen=True)
class StockRotation(Rotation):
    """A rotation by the stock model's tables, whose frequencies may be learned or differ by layer."""

    positions: Any = None  # [T], if the tables are those of a call's tokens

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> "StockRotation":
        """``cos`` and ``sin`` are [..., pairs]."""
        exact = torch.promote_types(cos.dtype, torch.float32)
        cos, sin = (table.flatten(0, -2)[:, None, None].to(exact).contiguous() for table in (cos, sin))
        return cls(cos, torch.cat([-sin, sin], 2), positions)

    def part(self, pick: Callable[[Tensor], Tensor]) -> "StockRotation":
        positions = None if self.positions is None else pick(self.positions)
        return StockRotation(pick(self.cos), pick(self.sin), positions)


class SharedLatents(NamedTuple):
    """What a layer leaves for those that read its latents."""

    keys: Tensor  # of the new tokens
    buffers: Buffers
    differentiable: bool


class FamilyIndexer(Indexer):
    """The indexer of a ``FamilyLayer``, which brings its rotation."""

    def run(self, x: Tensor, q_latent: Tensor, batch: Batch, buffers: Buffers) -> NoReturn:
        raise _only_in_model(self)


class FamilyLayer(MLASelfAttention):
    """Takes over from a family's attention module, and calls its submodules as that does.

    A family overrides ``wire`` for what happens around attention, and whatever else differs.
    """

    config: FamilyConfig
    indexer_type: type[Indexer] = FamilyIndexer
    shares_indices = True  # whether a layer without an indexer attends to what an earlier one selected
    has_deepseek_latents = False  # whether every layer caches just 512 + 64 channels, which can be packed
    has_deepseek_scores = True  # whether a gate and `reuse` apply
    counts_positions = False  # whether the default positions skip padding

    def __init__(self, attention: Any, family: Any, config: FamilyConfig, backend: str = "auto") -> None:
        super().__init__(attention, family, config, backend)
        _keep_only(self, attention)
        if (indexer := self._modules.get("indexer")) is not None:
            _keep_only(indexer, attention.indexer)
        else:
            self.indexer = None
        if (norm := self._modules.get("kv_a_layernorm")) is not None and is_llamas_norm(norm):
            plain_norms[type(norm)] = "variance_epsilon"

    @classmethod
    def configure(cls, stock: Any, budget: int | None = None) -> FamilyConfig:
        """Return the dimensions of a stock module, with ``budget`` in the place of its ``index_topk``."""
        sizes: dict[str, Any] = cls.dimensions(stock) | ({} if budget is None else {"index_topk": budget})
        return FamilyConfig(hidden_size=stock.config.hidden_size, scale=stock.scaling, **sizes)

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        """Return the other fields of its config."""
        sizes = {name: getattr(stock, name) for name in _WIDTHS if hasattr(stock, name)}
        index = {name: getattr(stock.config, name) for name in INDEXER_SIZES}
        return {"num_attention_heads": stock.num_heads, "q_lora_rank": None} | sizes | index

    @classmethod
    def serves(cls, stock: Any) -> bool:
        """Whether a module of the family's class needs it."""
        return True

    @classmethod
    def window(cls, stock: Any) -> int | None:
        """Return the sliding window, if that is all that a module attends to."""
        return None

    @classmethod
    def make_selector(cls, stock: Any, config: FamilyConfig, *arguments: Any) -> Selector:
        """Return the selector of a layer with an indexer. After ``stock`` come ``make_selector``'s."""
        return make_selector(config, *arguments)

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        """Return the layer's output. ``inputs`` still lack their ``q_latent``."""
        return self.o_proj(self.heads(inputs, step).flatten(-2))

    def heads(self, inputs: LayerInputs, step: Step) -> Tensor:
        """Return each head's output [rows, seq, H, v_head_dim], with DeepSeek's projections."""
        inputs = inputs._replace(q_latent=self.query_latent(inputs.x))
        q_nope, q_rope = self.query_heads(inputs.q_latent)
        return self.store_and_attend(inputs, q_nope, q_rope, step)

    def store_and_attend(self, inputs: LayerInputs, q_nope: Tensor, q_rope: Tensor, step: Step) -> Tensor:
        projected = self.kv_a_proj_with_mqa(inputs.x)
        keys, q_rope = self._store(projected, q_rope, inputs.rotation, inputs.batch, inputs.buffers)
        return self._select_and_attend(inputs, q_nope, q_rope, keys, step)

    def serve(self, x: Tensor, step: Step, arguments: Mapping[str, Any]) -> Tensor:
        if torch.is_grad_enabled() and torch.compiler.is_compiling():  # a trace fixes its loss's factor
            return torch.compiler.disable(FamilyLayer.serve)(self, x, step, arguments)
        batch, buffers = step.open(self.layer_idx, self, compute_dtype(x), x.device)
        kind = "rotation", self.stock.config.layer_types[self.layer_idx], self.config.rope_dim, x.device
        if torch.is_grad_enabled():  # frequencies may learn, and checkpointing may run this layer alone
            rotation = self.rotation_in(arguments, x)
        else:
            rotation = step.once(kind, lambda: self.rotation_in(arguments, x))
        return buffers.guard(self.wire(LayerInputs(x, x, rotation, batch, buffers), step))

    def rotation_in(self, arguments: Mapping[str, Any], x: Tensor) -> StockRotation:
        tables = self._by_pair(arguments["position_embeddings"]) if self.config.rope_dim else [x[..., :0]] * 2
        rows, seq = x.shape[:2]
        # Some releases of Qwen4 give the tables of the cached tokens too, and none gives the positions.
        cos, sin = (table[:, -seq:].expand(rows, seq, -1) for table in tables)
        positions = arguments.get("position_ids")
        positions = torch.arange(seq, device=x.device) if positions is None else positions.to(x.device)
        return StockRotation.of(cos, sin, positions.expand(rows, seq).flatten())

    def pooling(self, inputs: LayerInputs, step: Step, ratio: int, span: int) -> Pooling:
        """Open the layer's tail, and find the groups that the call finishes."""
        x, tail = inputs.x, self.tail
        batch, buffers = step.open(tail.identity, tail, compute_dtype(x), x.device)
        kind = "groups", ratio, span, tail.size, x.device
        groups = step.once(kind, lambda: FinishedGroups.of(inputs.batch, batch, ratio, span))
        return Pooling(groups, batch, buffers, self.backend)

    def open_loss(self, inputs: LayerInputs, chunks: list[Group], step: Step) -> IndexerLoss | None:
        """Return the indexer's loss over ``chunks``, if it is to learn. Call this before it selects."""
        aux_loss = step.aux_losses.get(self.identity) if torch.is_grad_enabled() else None
        if aux_loss is None or self.indexer is None or not has_loss(inputs.batch, inputs.buffers):
            return None
        return self.loss_type(self.indexer, aux_loss, inputs, chunks)

    def share_latents(self, step: Step, keys: Tensor, buffers: Buffers) -> None:
        step.latents[self.layer_idx] = SharedLatents(keys, buffers, torch.is_grad_enabled())

    def shared_latents(self, step: Step, source: int) -> SharedLatents:
        if torch.is_grad_enabled() and not step.latents[source].differentiable:
            raise ValueError("layers that share keys and values need checkpointing with use_reentrant=False")
        return step.latents[source]

    def run(self, x: Tensor, batch: Batch, buffers: Buffers, shared: Any = None) -> NoReturn:
        raise _only_in_model(self)

    def _by_pair(self, tables: Any) -> list[Tensor]:
        """Return this layer's cosines and sines in the model's ``position_embeddings``, one for each pair."""
        return [table[..., : self.config.rope_dim // 2] for table in tables]


def no_latents(dtype: torch.dtype) -> dict[str, BufferSpec]:
    """Return the spec of a layer that caches none. Buffers count their pages by a tensor, so there is one."""
    return {"latents": BufferSpec((0,), dtype)}


def _only_in_model(module: object) -> ValueError:
    return ValueError(f"{type(module).__name__} takes its RoPE from its model, and runs only inside that")


def _keep_only(module: Any, source: Any) -> None:
    """Drop those of DeepSeek's submodules that ``source`` lacks, and put the others in its order."""
    module._modules = {name: module._modules[name] for name, _ in source.named_children()}
