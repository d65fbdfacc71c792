"""Native Sparse Attention between its projections, on one long prompt: caching, pooling and all branches.

Inputs are random, so neighbouring queries share only their forced blocks. That is the kernels' worst case.
"""

import importlib.util
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.accuracy import check_error, gap, sample_rows
from bench.blocks import heads_first
from bench.case import OURS, Options, Results
from bench.contest import Contest
from bench.peers import NotInstalled
from bench.sources import normal
from bench.timing import Run
from sparse_attn import Buffers, GrowingPlanner, NativeSparseAttention, NSAConfig

ROOT = Path(__file__).parents[1]
WIDTH = 128
LEFT_OUT = {"site-packages", "dist-packages", "test", "encodings", "pydoc_data"}  # of the standard library
LIMITS = {"gap": 2e-4}


def against_fla(backend: str, *, keys: int, heads: int = 64, groups: int = 4, backward: int = 0) -> Contest:
    """The compressed and selected branches of ``fla-core``, whose window branch is flash-attn's."""
    config = NSAConfig.from_fla(num_heads=heads, num_kv_heads=groups, head_dim=WIDTH, window_size=0)
    job = _Job(config, backend, keys, backward)

    def fla() -> Run:
        if importlib.util.find_spec("fla") is None:
            raise NotInstalled
        from fla.ops.nsa import parallel_nsa

        def attend(q: Tensor, gates: Tensor, k: Tensor, v: Tensor) -> Tensor:
            compressed, selected, _ = gates.to(q.dtype)[None].unbind(-1)
            return parallel_nsa(q[None], k[None], v[None], compressed, selected)[0]

        return job.run_of(attend)

    return Contest(job.run_of(job.ours), {"fla-core": fla}, job.judge, LIMITS, LIMITS)


def against_dense(backend: str, *, keys: int, heads: int = 64, groups: int = 4, backward: int = 1) -> Contest:
    """The paper's three branches, each with keys and values of its own, and its MLP."""
    config = NSAConfig(num_attention_heads=heads, num_key_value_heads=groups, head_dim=WIDTH)
    job = _Job(config, backend, keys, backward)

    def cudnn() -> Run:
        heads = job.inputs[0], job.inputs[2], job.inputs[-1]
        q, k, v = (heads_first(part[None]).requires_grad_() for part in heads)
        d_out = heads_first(job.d_out[None])

        def run() -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(job.backward), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return out.detach(), *(torch.autograd.grad(out, (q, k, v), d_out) if job.backward else ())

        expected = _weighted(_softmax(heads[0][-1].float(), heads[1].float()), heads[2].float())
        check_error("gap", gap(run()[0][0, :, -1], expected), LIMITS["gap"])
        return run

    return Contest(job.run_of(job.ours), {}, job.judge, LIMITS, LIMITS, references={"cuDNN, dense": cudnn})


def twin(options: Options, *, dense: int, seed: int) -> Results:
    """One side of ``training/compare_nsa.py`` with its defaults, on Python's standard library."""
    sys.path.append(str(ROOT / "training"))
    recipe = importlib.import_module("compare_nsa")
    with tempfile.TemporaryDirectory() as out, torch.enable_grad():
        text = Path(out, "text.txt")
        text.write_text(_standard_library(), encoding="utf-8")
        paths = "--tokenizer", ROOT / "examples/tiny-dsa", "--data", text, "--output_dir", out
        flags = map(str, [*paths, "--bf16", "--dense", bool(dense), "--seed", seed, "--disable_tqdm", True])
        return {OURS: recipe.compare(*recipe.make_parser().parse_args_into_dataclasses(list(flags)))}


def _standard_library() -> str:
    root = Path(sysconfig.get_path("stdlib"))
    sources = (
        path for path in sorted(root.rglob("*.py")) if LEFT_OUT.isdisjoint(path.relative_to(root).parts)
    )
    return "".join(path.read_text(encoding="utf-8", errors="ignore") for path in sources)


class _Job:
    """``inputs`` are the queries, the gates, each branch's keys, and each branch's values."""

    def __init__(self, config: NSAConfig, backend: str, tokens: int, backward: int) -> None:
        self.layer = NativeSparseAttention(config, backend=backend).bfloat16()
        self.backward, self.sources = bool(backward), 1 if config.shared_kv else 3
        q, self.d_out = (normal(tokens, config.num_attention_heads, WIDTH) for _ in range(2))
        heads = (normal(tokens, config.num_key_value_heads, WIDTH) for _ in range(2 * self.sources))
        self.inputs = [q, torch.rand(*q.shape[:2], 3), *heads]
        self.planner = GrowingPlanner()
        self.batch = self.planner.plan((1, tokens), q.device).batch

    def ours(self, q: Tensor, gates: Tensor, *heads: Tensor) -> Tensor:
        buffers = Buffers()
        buffers.reserve(self.layer, self.planner, q.dtype, q.device)
        return self.layer.attend(q, heads[: self.sources], heads[self.sources :], gates, self.batch, buffers)

    def run_of(self, attend: Callable[..., Tensor]) -> Run:
        """The run gives the output, and then the gradients of the queries and of the last branch's values."""
        pooling = [*self.layer.k_pool.parameters(), *self.layer.v_pool.parameters()]

        def run() -> tuple[Tensor, ...]:
            if not self.backward:
                return (attend(*self.inputs),)
            with torch.enable_grad():
                leaves = [tensor.detach().requires_grad_() for tensor in self.inputs]
                out = attend(*leaves)
            gradients = torch.autograd.grad(out, leaves + pooling, self.d_out)
            return out.detach(), gradients[0], gradients[len(leaves) - 1]

        return run

    def judge(self, out: Tensor, *gradients: Tensor) -> dict[str, float]:
        """Take the median over queries and groups: rounding may swap two blocks of nearly equal rank."""
        groups, gaps = self.layer.config.num_key_value_heads, []
        values = self.inputs[-1].float().requires_grad_()
        for token in sample_rows(out)[1:].tolist():  # the first query has no gradient
            q = self.inputs[0][token].float().requires_grad_()
            with torch.enable_grad():
                expected = self._expected(token, q, [*self.inputs[2:-1], values])
            d_q, d_values = torch.autograd.grad(expected, [q, values], self.d_out[token].float())
            pairs = list(zip([out, *gradients[:1]], [expected.detach(), d_q], strict=False))
            for group in range(groups):
                gaps.append([gap(a[token].chunk(groups)[group], e.chunk(groups)[group]) for a, e in pairs])
        worst = torch.tensor(gaps).median(0).values
        if gradients:  # only the last query sees the last value
            worst = worst.maximum(torch.tensor(gap(gradients[1][-1:], d_values[-1:])))
        return {"gap": worst.max().item()}

    def _expected(self, token: int, q: Tensor, heads: Sequence[Tensor]) -> Tensor:
        """One query's output, from dense masks."""
        config, column = self.layer.config, torch.arange(token + 1, device=q.device)
        seen = [part[: token + 1].float() for part in heads]
        keys, values = (part * (3 // self.sources) for part in (seen[: self.sources], seen[self.sources :]))
        lasts = column[config.compress_size - 1 :: config.compress_stride]
        rows = lasts[:, None] - column.new_tensor(range(config.compress_size)).flip(0)
        shares = _softmax(q, self.layer.k_pool(keys[0][rows].bfloat16(), lasts).bfloat16().float())
        compressed = _weighted(shares, self.layer.v_pool(values[0][rows], lasts).float())

        own = token // config.block_size
        by_token = shares.detach().sum(1).repeat_interleave(config.compress_size, 1)
        ranks = q.new_zeros(len(shares), own + 1).index_add(1, rows.flatten() // config.block_size, by_token)
        ranks[:, [0, max(own - 1, 0), own]] = torch.inf
        best = ranks.topk(min(config.block_count, own + 1)).indices
        chosen = (best[..., None] == column // config.block_size).any(1, keepdim=True)
        branches = [compressed, _weighted(_softmax(q, keys[1], chosen), values[1])]
        if size := config.window_size:
            branches.append(_weighted(_softmax(q, keys[2][-size:]), values[2][-size:]))
        gates = self.inputs[1][token, :, : len(branches)]
        return torch.einsum("bhd,hb->hd", torch.stack(branches), gates)


def _softmax(q: Tensor, keys: Tensor, seen: Tensor | None = None) -> Tensor:
    """Return [groups, heads in a group, keys] for one query."""
    logits = torch.einsum("ghd,sgd->ghs", q.unflatten(0, (keys.shape[1], -1)), keys) * WIDTH**-0.5
    return (logits if seen is None else logits.where(seen, -torch.inf)).softmax(-1)


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("ghs,sgd->ghd", weights, values).flatten(0, 1)
