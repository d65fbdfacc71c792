"""``SparseMLA`` in the place of a family's attention module.

It is made of the stock module's submodules and hooks, so weights, adapters and quantised layers carry over.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sparse_attn.config import SparseMLAConfig
from sparse_attn.hf.step import STEP_KEYWORD, Step, is_selected, no_step
from sparse_attn.modules import Indexer, SparseMLA
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.rope import Rotation

if TYPE_CHECKING:
    from sparse_attn.hf.families import Family

_HOOKS = [name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict)]


class MLASelfAttention(SparseMLA):
    """Takes over from ``attention``, a stock module or one of ours, which is left as it is."""

    stock: Any
    tail: Any = None  # a second cache, of a layer's latest tokens

    def __init__(
        self, attention: Any, family: "Family", config: SparseMLAConfig, backend: str = "auto"
    ) -> None:
        with torch.device("meta"):
            super().__init__(config, backend=backend)
        ours = isinstance(attention, MLASelfAttention)
        self.family, self.layer_idx = family, attention.layer_idx
        self.indexer_origin: str = attention.indexer_origin if ours else ""  # tells added indexers apart
        vars(self)["stock"] = attention.stock if ours else attention  # not as a submodule
        indexer, source = self.indexer, attention._modules.get("indexer")
        _take_over(self, attention)
        self.indexer = indexer if source else None  # a layer that shares another's indices has none
        if self.indexer is not None:
            _take_over(self.indexer, source)

    @property
    def identity(self) -> object:
        return self.layer_idx

    @property
    def stamp(self) -> str:
        return self.selector.stamp + self.indexer_origin

    def forward(self, hidden_states: Tensor, *args: Any, **arguments: Any) -> tuple[Any, ...]:  # type: ignore[override]
        step = arguments.get(STEP_KEYWORD)
        if not isinstance(step, Step):
            if is_selected(self.stock.config):
                raise no_step()
            stock = self.restored()
            return type(stock).forward(stock, hidden_states, *args, **arguments)
        return self.serve(hidden_states, step, by_name(args, arguments)), *[None] * (self.family.outputs - 1)

    def serve(self, x: Tensor, step: Step, arguments: Mapping[str, Any]) -> Tensor:
        return self.run(x, *step.open(self.layer_idx, self, compute_dtype(x), x.device), step)

    def rotation_in(self, arguments: Mapping[str, Any], x: Tensor) -> Rotation:
        """Return the rotation of the tokens ``x``, from the keywords of a call."""
        return Rotation.at(arguments["position_ids"].to(x.device).expand(x.shape[:2]), self.config)

    def add_indexer(self, indexer: Indexer, origin: str) -> None:
        self.indexer, self.indexer_origin = indexer.train(self.training), origin

    def restored(self) -> nn.Module:
        """Return the stock module, with whatever has replaced its submodules since, such as adapters."""
        own_indexer = getattr(self.stock, "indexer", None)
        _take_over(self.stock, self)
        if own_indexer is not None:
            _take_over(own_indexer, self.indexer)
        self.stock._modules.pop("indexer", None)
        if self.family.indexed:
            self.stock.indexer = own_indexer
        return self.stock


def by_name(args: tuple[Any, ...], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a call's keywords. Of the ``args`` after the hidden states, the first is RoPE's tables."""
    return {"position_embeddings": args[0], **arguments} if args else arguments


def _take_over(module: Any, source: Any) -> None:
    """The tables of hooks and parameters are shared, not copied, so that a handle still removes its hook."""
    module.training = source.training
    vars(module).update({name: vars(source)[name] for name in (*_HOOKS, "_parameters")})
    for name, child in source.named_children():
        setattr(module, name, child)
