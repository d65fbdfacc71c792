"""The attention function that transformers' GQA modules call in a sparsified model.

The stock module keeps its projections, norms, RoPE, output gate, hooks and adapters. It hands the function
the new tokens' queries, keys and values, since our cache layer passes them through.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sparse_attn.batch import Batch
from sparse_attn.cache import Buffers
from sparse_attn.config import SparseGQAConfig
from sparse_attn.hf import attention_graphs
from sparse_attn.hf.masks import check_mask
from sparse_attn.hf.step import RUNNING, STEP_KEYWORD, Step, no_step
from sparse_attn.modules import GQAAttention
from sparse_attn.parallel.heads import shard_selector
from sparse_attn.parallel.ranks import Ranks
from sparse_attn.selectors import Selector

# What modules hand on beside the caller's own keywords, and which changes no result.
_HARMLESS = frozenset(
    {"position_ids", "position_embeddings", "cache_position", "use_cache", "is_causal", "output_attentions"}
    | {"output_router_logits", "output_hidden_states", "return_dict", "cache", "past_key_values"}
)


class GQALayer(GQAAttention):
    """Our side of one stock attention module."""

    def __init__(
        self,
        layer_idx: int,
        config: SparseGQAConfig,
        selector: Selector,
        *,
        window: int | None,
        ranks: Ranks | None,
        backend: str,
    ) -> None:
        super().__init__(config.num_key_value_heads, config.head_dim, selector, backend)
        self.layer_idx, self.window, self._ranks = layer_idx, window, ranks

    @property
    def identity(self) -> object:
        return self.layer_idx

    def open(self, step: Step, keys: Tensor, values: Tensor) -> tuple[Batch, Buffers]:
        """Check ``keys`` and ``values`` [rows, groups, seq, width], and return where they go.

        Only they show whether a tensor-parallel plan has left this rank all heads, or its share.
        """
        if self._ranks is not None and keys.shape[1] * self._ranks.count == self.groups:
            self.selector, self.groups = shard_selector(self.selector, self._ranks), keys.shape[1]
            self._ranks = None
        if (keys.shape[1], keys.shape[3]) != (self.groups, self.head_dim) or values.shape != keys.shape:
            raise ValueError(
                f"layer {self.layer_idx} must have {self.groups} key and value heads of {self.head_dim}, "
                f"as its config says, got {list(keys.shape)} and {list(values.shape)}; it is not served"
            )
        return step.open(self.layer_idx, self, values.dtype, values.device)


def attention_function(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Attend [rows, heads, seq, width] to the same. Every argument is honoured, or refused by name."""
    step = arguments.pop(STEP_KEYWORD, None) or RUNNING.get()
    if not isinstance(step, Step):
        raise no_step()
    layer = step.layers.get(getattr(module, "layer_idx", None))  # type: ignore[arg-type]
    unknown = [name for name, given in arguments.items() if given is not None and name not in _HARMLESS]
    unknown = [name for name in unknown if name not in step.keywords]
    if not isinstance(layer, GQALayer) or key.shape[2] != query.shape[2]:
        unknown.append("attention to other tokens than its queries'")
    elif sliding_window and sliding_window != layer.window:
        unknown.append(f"a sliding_window of {sliding_window}, which its config does not show")
    if dropout:
        unknown.append(f"an attention_dropout of {dropout} (set it to 0, or call model.eval())")
    if arguments.get("is_causal") is False:
        unknown.append("is_causal=False")
    if unknown or layer is None:
        raise ValueError(
            f"{type(module).__name__} asks for {', '.join(unknown)}, which sparse_attn cannot honour"
        )
    check_mask(attention_mask, layer.window, module)

    batch, buffers = layer.open(step, key, value)
    sinks = s_aux.to_local() if isinstance(s_aux, DTensor) else s_aux
    heads = {"q": by_token(query), "keys": by_token(key), "values": by_token(value)}
    options: dict[str, Any] = {"scale": scaling, "logit_cap": softcap or 0.0, "sinks": sinks}
    if step.may_replay and attention_graphs.can_serve(heads["q"], batch):
        out = attention_graphs.attend(layer, heads, batch, buffers, options)
    else:
        out = layer.attend(**heads, batch=batch, buffers=buffers, **options)
    return out.unflatten(0, (query.shape[0], query.shape[2])), None


def by_token(heads: Tensor) -> Tensor:
    """[rows, heads, seq, width] as [T, heads, width]."""
    return torch.flatten(heads.transpose(1, 2), 0, 1)
