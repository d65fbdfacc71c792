"""Keys in 4 bits, scores from them, and the threshold rule, against plain float64."""

import pytest
import torch

from sparse_attn import ops, reference
from sparse_attn.reference.keys import expand_codes


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def hadamard(x):
    run = x.shape[-1] & -x.shape[-1]
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(run)] for i in range(run)]
    return (x.double().unflatten(-1, (-1, run)) @ torch.tensor(signs).double() * run**-0.5).flatten(-2)


@pytest.mark.parametrize("width", [64, 96, 128, 576])
def test_a_code_is_within_a_step_of_the_rotated_key(device, width):
    keys = draw(70, 2, width) * torch.logspace(-1, 1.5, 70)[:, None, None].bfloat16()
    codes = ops.key_codes(keys.to(device)).cpu()
    assert codes.shape == (70, 2, width // 2 + 16)
    exact = hadamard(keys)
    # Half a step of an eighth, FP8's rounding of the scale, and that of a magnitude.
    assert ((expand_codes(codes).double() - exact).abs() <= 3 / 16 * exact.abs().amax(2, keepdim=True)).all()
    assert (expand_codes(codes).double() - exact).norm() < 0.14 * exact.norm()


@pytest.mark.parametrize(("width", "heads", "groups"), [(64, 9, 3), (96, 2, 2), (128, 8, 2), (576, 8, 1)])
@pytest.mark.parametrize(("queries", "block_size"), [(1, 64), (150, 16)])
def test_scores_estimate_each_earlier_blocks_best_logit(device, width, heads, groups, queries, block_size):
    q, keys, scale = draw(2 * queries, heads, width), draw(2, 640, groups, width, seed=1), width**-0.5
    table = torch.randperm(20, generator=torch.Generator().manual_seed(0)).view(2, 10).int()
    pages = torch.empty(20, 64, groups, width // 2 + 16, dtype=torch.uint8, device=device)
    pages[table.flatten()] = ops.key_codes(keys.flatten(0, 1).to(device)).view_as(pages)
    ends = torch.cat([torch.arange(last - queries, last) + 1 for last in (640, 333)]).int()
    scores = ops.key_scores(
        q.to(device), pages, block_size, scale, ends=ends.to(device), page_table=table.to(device)
    )

    logits = torch.einsum("btghd,bsgd->btghs", q.double().view(2, queries, groups, -1, width), keys.double())
    best = (logits * scale).reshape(2 * queries, heads, -1, block_size).amax(3)
    earlier = (torch.arange(best.shape[2]) < ((ends - 1) // block_size)[:, None, None]).expand_as(best)
    assert scores.cpu()[~earlier].isneginf().all()
    assert (scores.cpu() - best)[
        earlier
    ].square().mean().sqrt() < 0.15  # 4 bits leave a tenth of a unit logit
    expected = reference.key_scores(q, pages.cpu(), block_size, scale, ends=ends, page_table=table)
    torch.testing.assert_close(scores.cpu(), expected, atol=0.06, rtol=0.02)


def test_keys_with_a_large_offset_flatten_the_scores(device):
    q, keys = 30 * draw(1, 4, 64), draw(512, 1, 64, seed=1)
    keys[..., :4] += 100
    scores = ops.key_scores(q.to(device), ops.key_codes(keys.to(device)), 16, 0.125)[..., :31].float()
    assert (scores.amax(2) - scores.amin(2)).max() < 3


@pytest.mark.parametrize(("block_size", "at_least"), [(16, 0), (64, 0), (16, 40), (128, 5)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_blocks_are_kept_by_their_share(device, block_size, at_least, dtype):
    blocks, ends = 300, torch.tensor([0, 1, 100, 2000, 4000, 4800], dtype=torch.int32)
    scores, starts = 2 * draw(6, 6, blocks).to(dtype), torch.tensor([0, 0, 0, 7, 0, 0], dtype=torch.int32)
    windows = {"starts": starts.to(device), "ends": ends.to(device)}
    found = ops.threshold_blocks(scores.to(device), 0.3, block_size, groups=2, at_least=at_least, **windows)
    for row, length in enumerate((ends - starts).tolist()):
        own, span = (length - 1) // block_size, max(1, 64 // block_size)
        forced = {b for b in range(own + 1) if b // span in (0, own // span, own // span - 1)}
        for group in range(2):
            shares = scores[row, 3 * group : 3 * group + 3, : max(own, 0)].double().softmax(1).mean(0)
            others = [b for b in shares.argsort(descending=True).tolist() if b not in forced]
            kept = (
                forced
                | {b for b in others if shares[b] >= 0.3 / own}
                | {*others[: max(0, at_least - len(forced))]}
            )
            assert found[row, group].tolist() == sorted(kept) + [-1] * (blocks - len(kept))


def test_flat_scores_keep_every_block(device):
    ends = torch.tensor([64_000], dtype=torch.int32, device=device)
    scores = torch.zeros(1, 4, 1000, dtype=torch.float16, device=device)
    assert ops.threshold_blocks(scores, 0.9, 64, groups=1, ends=ends)[0, 0].tolist() == list(range(1000))
