"""An indexer's initialisation: a narrow copy of its layer's attention heads.

The attention's key is also one for all heads, with as many rotating channels. So those are copied, which
gets every distance right from the start, and the latent is reduced to the channels that remain.
"""

import torch
from einops import rearrange
from torch import Tensor

from sparse_attn.config import SparseMLAConfig
from sparse_attn.distill.gate_init import factor_product
from sparse_attn.hf.capture import IndexerInputs
from sparse_attn.modules import Indexer
from sparse_attn.ops.rope import Rotation

RIDGE = 1e-3  # of an input's mean square
NOISE = 0.1  # of the random weights is kept, so that copies of one head grow apart


@torch.no_grad()
def fit(indexer: Indexer, inputs: IndexerInputs, positions: Tensor, rotation: Rotation) -> None:
    """Fit an untrained float32 ``indexer`` to ``inputs``, whose queries stand at ``positions``."""
    config, (tokens, q_latent, q, kv) = indexer.config, (part.float() for part in inputs)
    rank, heads, width = config.kv_lora_rank, config.index_n_heads, config.index_head_dim
    q, plain = q * config.softmax_scale, width - config.qk_rope_head_dim
    latents = kv[:, :rank] - kv[:, :rank].mean(0)  # which puts the ReLU's bend at the mean logit
    q_map, key_map = (
        torch.nn.functional.pad(factor[0].to(q), (0, plain))[:, :plain]
        for factor in factor_product(q[..., :rank].flatten(0, 1)[None], latents[None])
    )
    q_rope = _unrotated(q[..., rank:], rotation.part(lambda table: table[positions]), config)
    key_rope = _unrotated(kv[:, None, rank:], rotation, config)[:, 0]
    balance = (_size(q_rope) / _size(key_rope)).sqrt()
    keys = torch.cat([key_rope * balance, latents @ key_map], 1)
    queries = torch.cat([q_rope / balance, q[..., :rank] @ q_map], 2)
    queries = queries[:, torch.arange(heads, device=q.device) * q.shape[1] // heads]

    wk = _regress(tokens, keys)
    indexer.wk.weight.copy_(wk / _size(wk) * tokens.shape[1] ** -0.5)  # the norm undoes any factor
    wanted = keys / _size(keys)
    indexer.k_norm.bias.copy_(wanted.mean(0) - indexer.k_norm(indexer.wk(tokens)).mean(0))

    wq, usual = _regress(q_latent, queries.flatten(1) * _size(keys)), q_latent.shape[1] ** -0.5
    # With the model's factor (heads * width) ** -0.5, a score starts as the mean over the heads.
    weights_proj = _regress(tokens, torch.full_like(tokens[:, :1], (width / heads) ** 0.5))
    # A factor can move freely between the two. Each gets the same multiple of a usual weight's size.
    shift = (_size(weights_proj) * tokens.shape[1] ** 0.5 / (_size(wq) / usual)).sqrt()
    indexer.wq_b.weight.mul_(NOISE).add_(wq * shift)
    indexer.weights_proj.weight.mul_(NOISE).add_(weights_proj / shift)


def _unrotated(heads: Tensor, rotation: Rotation, config: SparseMLAConfig) -> Tensor:
    """Undo the attention's RoPE on ``heads`` [T, H, rope], and pair the channels as the indexer does."""
    squared_gain = rotation.cos.square() + rotation.sin[:, :, :1].square()
    inverse = Rotation(rotation.cos / squared_gain, -rotation.sin / squared_gain)
    heads = inverse.apply(heads, interleaved=config.rope_interleave)
    return rearrange(heads, "t h (pair two) -> t h (two pair)", two=2) if config.rope_interleave else heads


def _regress(x: Tensor, y: Tensor) -> Tensor:
    """Return the weight [out, in] of the linear map that best takes ``x`` [n, in] to ``y`` [n, out]."""
    moment = (x.T @ x).double()
    moment.diagonal().add_(RIDGE * moment.diagonal().median().clamp(min=1e-12))
    return torch.linalg.solve(moment, (x.T @ y).double()).T.float()


def _size(x: Tensor) -> Tensor:
    return x.square().mean().sqrt().clamp(min=1e-12)
