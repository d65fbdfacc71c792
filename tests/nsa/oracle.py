"""NSA from the paper's equations, with dense masks, a document at a time. It imports none of our code."""

import torch
from torch.nn.functional import linear, silu


def rope(x, positions, theta, backwards=False):
    """``x`` is [tokens, ..., width]. The angles are float32, as in transformers."""
    half = x.shape[-1] // 2
    frequencies = 1 / theta ** (2 * torch.arange(half).float() / (2 * half))
    angles = (positions[:, None] * frequencies).view(len(x), *[1] * (x.ndim - 2), half)
    turns = torch.complex(angles.cos(), angles.sin()).to(x.dtype.to_complex())
    pairs = torch.complex(x[..., :half], x[..., half:])
    pairs = pairs / turns if backwards else pairs * turns
    return torch.cat([pairs.real, pairs.imag], -1)


def softmax(q, keys, seen):
    """Return [heads, queries, keys]. ``seen`` is [queries, keys], or that for each head."""
    keys = keys.repeat_interleave(q.shape[1] // keys.shape[1], 1)
    logits = torch.einsum("thd,shd->hts", q, keys) / q.shape[2] ** 0.5
    return logits.masked_fill(~seen, -1e30).softmax(-1) * seen


def weighted(weights, values):
    return torch.einsum("hts,shd->thd", weights, values.repeat_interleave(len(weights) // values.shape[1], 1))


def compress(tokens, weights, name, config):
    """Return the compressed rows, and the last token of each."""
    size, theta = config.compress_size, config.rope_parameters["rope_theta"]
    lasts = torch.arange(len(tokens))[size - 1 :: config.compress_stride]
    rows = tokens[lasts[:, None] + torch.arange(1 - size, 1)]
    if config.pooling == "mean":
        return rows.mean(1), lasts
    relative = rope(rows, lasts, theta, backwards=True) if name == "k_pool" else rows
    hidden = linear(
        relative.transpose(1, 2).flatten(2),
        weights[f"{name}.up_proj.weight"],
        weights[f"{name}.up_proj.bias"],
    )
    learned = linear(silu(hidden), weights[f"{name}.down_proj.weight"])
    return rows.mean(1) + (rope(learned, lasts, theta) if name == "k_pool" else learned), lasts


def select(shares, config):
    """From the compressed branch's softmax [heads, queries, rows] to the tokens that each head sees."""
    tokens, groups = shares.shape[1], config.num_key_value_heads
    ratio, span = config.block_size // config.compress_stride, config.compress_size // config.compress_stride
    block_of = torch.arange(tokens) // config.block_size
    scores = shares.new_zeros(groups, tokens, int(block_of[-1]) + 1)
    by_group = shares.unflatten(0, (groups, -1)).sum(1)  # equation 10
    for block in range(scores.shape[2]):  # equation 9, which numbers blocks and rows by where they end
        for row in (ratio * (block + 1) - 1 - m - n for m in range(ratio) for n in range(span)):
            if 0 <= row < shares.shape[2]:
                scores[..., block] += by_group[..., row]
    block, own = torch.arange(scores.shape[2]), block_of[:, None]
    scores = scores.masked_fill((block == 0) | (block == own) | (block == own - 1), torch.inf)
    best = scores.masked_fill(block > own, -1).topk(min(config.block_count, len(block))).indices
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(2, best, True)
    return chosen[..., block_of].repeat_interleave(len(shares) // groups, 0)


def document(x, weights, config):
    """Map one document [tokens, hidden] through the layer whose parameters are ``weights``."""
    token, theta = torch.arange(len(x)), config.rope_parameters["rope_theta"]
    causal = token <= token[:, None]

    def heads(name):
        return linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias")).view(
            len(x), -1, config.head_dim
        )

    def keys_and_values(prefix):
        prefix = "" if config.shared_kv else prefix
        return rope(heads(f"{prefix}k_proj"), token, theta), heads(f"{prefix}v_proj")

    q = rope(heads("q_proj"), token, theta)
    keys, values = keys_and_values("compress_")
    keys, lasts = compress(keys, weights, "k_pool", config)
    shares = softmax(q, keys, lasts <= token[:, None])
    branches = [weighted(shares, compress(values, weights, "v_pool", config)[0])]

    keys, values = keys_and_values("")
    branches.append(weighted(softmax(q, keys, causal & select(shares.detach(), config)), values))
    if config.window_size:
        keys, values = keys_and_values("window_")
        branches.append(
            weighted(softmax(q, keys, causal & (token > token[:, None] - config.window_size)), values)
        )

    gates = linear(x, weights["g_proj.weight"]).view(len(x), -1, 3).sigmoid()
    mixed = sum(gates[..., number, None] * branch for number, branch in enumerate(branches))
    return linear(mixed.flatten(1), weights["o_proj.weight"])
