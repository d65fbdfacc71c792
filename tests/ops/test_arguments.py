import numpy as np
import pytest
import torch

from sparse_attn import ops

FP8 = torch.float8_e4m3fn


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def fp8(*shape):
    return torch.zeros(shape, dtype=FP8)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


INDEXER = {"q": fp8(4, 2, 128), "keys": fp8(9, 128), "key_scale": torch.ones(9), "weights": torch.ones(4, 2)}
PAGES = {"keys": fp8(3, 64, 128), "key_scale": torch.ones(3, 64)}
GOOD = {
    "act_quant": {"x": halves(2, 128)},
    "pack_kv": {"kv": halves(2, 576)},
    "unpack_kv": {"packed": torch.zeros(2, 656, dtype=torch.uint8)},
    "index_scores": INDEXER,
    "select_tokens": INDEXER | {"k": 3},
    "topk": {"scores": torch.ones(4, 9), "k": 3},
    "sparse_mla": {"q": halves(4, 2, 576), "kv": halves(9, 576), "indices": ints(4, 3), "scale": 0.1},
    "dense_mla": {"q": halves(4, 2, 576), "kv": halves(3, 8, 576), "scale": 0.1, "page_table": ints(2, 2)},
    "merge_attention": {"outs": halves(2, 4, 2, 512), "lses": torch.ones(2, 4, 2)},
    "indexer_loss": {
        "index_q": halves(4, 2, 128),
        "index_keys": halves(9, 128),
        "weights": torch.ones(4, 2),
        "q": halves(4, 2, 576),
        "kv": halves(9, 576),
        "scale": 0.1,
    },
    "mlp_codes": {
        "x": halves(4, 2, 128),
        "linear": halves(2, 128, 32),
        "up": halves(2, 128, 32),
        "down": halves(2, 32, 32),
    },
    "block_scores": {"q": fp8(4, 4, 32), "codes": fp8(40, 2, 32), "block_size": 16},
    "rank_blocks": {"scores": torch.ones(4, 4, 3), "block_size": 16, "groups": 2, "ends": ints(4)},
    "block_sparse_attention": {
        "q": halves(4, 4, 128),
        "keys": halves(40, 2, 128),
        "values": halves(40, 2, 128),
        "blocks": ints(4, 2, 1),
        "block_size": 16,
    },
}
BAD = [
    ("act_quant", {"x": halves(2, 100)}, "multiple of 128"),
    ("act_quant", {"x": ints(2, 128)}, "x must be torch.bfloat16 or"),
    ("act_quant", {"x": [1.0]}, "x must be a tensor, got list"),
    ("act_quant", {"x": torch.tensor(1.0)}, "x must have shape"),
    ("act_quant", {"scale_fmt": "e8m0"}, "scale_fmt must be"),
    ("act_quant", {"backend": "cutlass"}, "backend must be one of"),
    ("act_quant", {"backend": "hopper"}, 'needs CUDA tensors.*backend="reference"'),
    ("pack_kv", {"kv": halves(2, 512)}, r"shape \[..., 576\], got \[2, 512\]"),
    ("unpack_kv", {"packed": halves(2, 656)}, "packed must be torch.uint8"),
    ("index_scores", {"q": halves(4, 2, 128)}, "q must be torch.float8_e4m3fn"),
    ("index_scores", {"keys": fp8(9, 64)}, r"keys must have shape \[keys, 128\]"),
    ("index_scores", {"key_scale": torch.ones(9, 1)}, r"key_scale must have shape \[9\]"),
    ("index_scores", {"weights": torch.ones(4, 2, device="meta")}, "weights must be on cpu"),
    ("index_scores", {"ends": ints(4).long()}, "ends must be torch.int32"),
    ("index_scores", {"page_table": ints(1, 2)}, r"\[pages, page_size, 128\]"),
    ("index_scores", PAGES | {"page_table": ints(3, 1)}, "3 rows for 4"),
    ("index_scores", PAGES | {"page_table": ints(1, 2**18 + 1)}, "columns must be .* to 16777216"),
    ("select_tokens", {"k": -1}, "k must be an integer"),
    ("select_tokens", {"blocks": ints(4, 1), "block_size": 48}, "block_size must be one of"),
    ("topk", {"k": 2.0}, "k must be an integer"),
    ("topk", {"k": True}, "k must be an integer"),
    ("topk", {"k": np.True_}, "k must be an integer"),
    ("topk", {"starts": ints(3)}, r"starts must have shape \[4\]"),
    (
        "sparse_mla",
        {"kv": torch.zeros(9, 576, dtype=torch.uint8)},
        "656 bytes a token, got 576; make it with pack_kv",
    ),
    ("sparse_mla", {"kv": halves(9, 512)}, "q must be as wide as the keys"),
    ("sparse_mla", {"kv": torch.zeros(9, 576)}, "kv must be torch.bfloat16"),
    ("sparse_mla", {"indices": ints(4, 1, 3)}, r"indices must have shape \[4, k\]"),
    ("sparse_mla", {"scale": float("nan")}, "scale must be finite"),
    ("sparse_mla", {"logit_cap": -1}, "logit_cap must be"),
    ("sparse_mla", {"splits": 0}, "splits must be an integer from 1"),
    ("dense_mla", {"kv": halves(9, 576)}, r"kv must have shape \[pages, page_size, width\]"),
    ("dense_mla", {"page_table": ints(3, 2)}, "3 rows for 4"),
    ("dense_mla", {"rope": torch.ones(4, 64)}, r"rope must be a pair \(cos, sin\)"),
    ("dense_mla", {"rope": (torch.ones(4, 64),) * 2}, r"cosines of rope must have shape \[4, 32\]"),
    ("merge_attention", {"lses": torch.ones(2, 4)}, r"lses must have shape \[2, 4, 2\]"),
    ("indexer_loss", {"index_keys": halves(8, 128)}, r"index_keys must have shape \[9, 128\]"),
    ("indexer_loss", {"index_q": fp8(4, 2, 128)}, "index_q must be torch.bfloat16 or"),
    ("indexer_loss", {"indices": ints(4, 3), "ends": ints(4)}, "pass them or a window, got both"),
    ("indexer_loss", {"lse": torch.ones(4)}, r"lse must have shape \[4, 2\]"),
    ("mlp_codes", {"down": halves(2, 16, 32)}, r"down must have shape \[2, 32, 32\]"),
    ("block_scores", {"codes": fp8(40, 3, 32)}, "4 heads must divide evenly into groups, got 3"),
    ("rank_blocks", {"groups": 3}, "divide evenly"),
    ("block_sparse_attention", {"blocks": ints(4, 3, 1)}, "2 groups or 4 heads"),
    ("block_sparse_attention", {"values": halves(39, 2, 128)}, "values must have shape"),
    ("block_sparse_attention", {"logit_cap": float("inf")}, "logit_cap must be"),
]
UNSERVED = [
    ("act_quant", {"x": halves(2, 72), "block_size": 72}),
    ("index_scores", {"q": fp8(4, 2, 48), "keys": fp8(9, 48)}),
    ("indexer_loss", {"q": halves(4, 2, 64), "kv": halves(9, 64)}),
    ("sparse_mla", {"value_dim": 256}),
    ("sparse_mla", {"q": torch.zeros(4, 2, 576), "kv": torch.zeros(9, 576)}),
    ("block_scores", {"q": fp8(4, 4, 8), "codes": fp8(40, 2, 8)}),
]


def on_gpu(arguments):
    return {name: value.cuda() if torch.is_tensor(value) else value for name, value in arguments.items()}


@pytest.mark.parametrize(("op", "change", "message"), BAD)
def test_a_bad_argument_is_named(op, change, message):
    getattr(ops, op)(**GOOD[op])
    with pytest.raises(ValueError, match=message):
        getattr(ops, op)(**GOOD[op] | change)


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "change"), UNSERVED)
def test_what_no_kernel_serves_names_the_way_out(op, change):
    arguments = on_gpu(GOOD[op] | change)
    getattr(ops, op)(**arguments, backend="reference")
    with pytest.raises(ValueError, match='backend="reference"'):
        getattr(ops, op)(**arguments)


@pytest.mark.gpu
def test_a_cache_is_never_copied_to_suit_a_kernel():
    arguments, storage = on_gpu(GOOD["sparse_mla"]), halves(9 * 1152).cuda()
    with pytest.raises(ValueError, match="contiguous channels"):
        ops.sparse_mla(**arguments | {"kv": storage.view(9, -1)[:, ::2]})
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        ops.sparse_mla(**arguments | {"kv": storage[1 : 1 + 9 * 576].view(9, 576)})


@pytest.mark.gpu
def test_backward_through_fp8_scores_is_refused():
    arguments = on_gpu(INDEXER)
    arguments["weights"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward"):
        ops.index_scores(**arguments).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("op", GOOD)
def test_an_op_traces_whole_and_replays_from_a_cuda_graph(op):
    def call():
        results = getattr(ops, op)(**arguments)
        return results if isinstance(results, tuple) else (results,)

    def randomize():
        for value in arguments.values():
            if torch.is_tensor(value) and value.is_floating_point():
                value.copy_(torch.randn(value.shape))

    arguments = on_gpu(GOOD[op])
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = call()
    randomize()
    graph.replay()
    torch.compiler.reset()
    traced = torch.compile(call, fullgraph=True, backend="aot_eager")()
    for expected, *found in zip(call(), replayed, traced, strict=True):
        assert all(torch.equal(result.float(), expected.float()) for result in found)
