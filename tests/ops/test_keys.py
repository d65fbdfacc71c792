"""Keys in 4 bits, scores from them, and the threshold rule, against plain float64."""

import pytest
import torch

from sparse_attn import ops, reference
from sparse_attn.ops.keys import store_key_codes
from sparse_attn.reference.keys import expand_codes


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def hadamard(x):
    run = x.shape[-1] & -x.shape[-1]
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(run)] for i in range(run)]
    return (x.double().unflatten(-1, (-1, run)) @ torch.tensor(signs).double() * run**-0.5).flatten(-2)


@pytest.mark.parametrize("width", [*range(16, 257, 16), 576])
def test_a_code_is_within_a_step_of_the_rotated_key(device, width):
    keys = draw(70, 2, width) * torch.logspace(-3, 2, 70)[:, None, None].bfloat16()
    codes = ops.key_codes(keys.to(device)).cpu()
    assert codes.shape == (70, 2, -(-width // 32) * 16)
    exact, expanded = hadamard(keys), expand_codes(codes).double()
    assert not expanded[..., width:].any()
    steps = (expanded[..., :width] - exact).abs() / (exact.abs().amax(2, keepdim=True) / 7.5)
    # The largest channel is cut to 7 steps, of a scale with 4 bits. The first 8 channels have a bit less.
    assert steps[..., 8:].max() <= 1 and steps[..., 8:].mean() < 0.28
    assert steps[..., :8].max() <= 2 and steps[..., :8].mean() < 0.56
    assert (codes != reference.key_codes(keys)).float().mean() < 0.01  # a tie may round the other way


def test_codes_are_stored_at_their_slots(target):
    keys, slots = draw(2, 70, 64).to(target.device).transpose(0, 1), torch.randperm(192)[:70]
    slots[::9] = -1
    pages = torch.full((3, 2, 64, 32), 7, dtype=torch.uint8, device=target.device).transpose(1, 2)
    expected = pages.flatten(0, 1).clone()
    expected[slots[slots >= 0]] = ops.key_codes(keys, backend=target.backend)[slots >= 0]
    store_key_codes(keys, slots.to(target.device), pages, target.backend)
    assert torch.equal(pages.flatten(0, 1), expected)


@pytest.mark.parametrize(
    ("width", "heads", "groups", "block_size"),
    [
        (16, 4, 4, 16),
        (64, 9, 3, 16),
        (80, 2, 2, 32),
        (128, 8, 2, 64),
        (128, 14, 2, 128),
        (160, 8, 2, 16),
        (192, 8, 2, 64),
        (224, 8, 2, 64),
        (256, 8, 1, 64),
        (576, 8, 1, 64),
    ],
)
def test_scores_estimate_each_earlier_blocks_best_logit(target, width, heads, groups, block_size):
    keys, scale = draw(2, 2560, groups, width, seed=1), width**-0.5
    table = torch.randperm(80).view(2, 40).int()
    codes = ops.key_codes(keys.flatten(0, 1).to(target.device), backend=target.backend).cpu()
    pages = codes.new_empty(80, groups, 64, codes.shape[2]).transpose(1, 2)
    pages[table.flatten()] = codes.view(pages.shape)
    for queries in (1, 16 * groups // heads, 70):  # each kernel
        q = draw(2 * queries, heads, width)
        ends = torch.cat([torch.arange(last - queries, last) + 1 for last in (2560, 333)]).int()
        windows = {"ends": ends.to(target.device), "page_table": table.to(target.device)}
        inputs = q.to(target.device), pages.to(target.device), block_size, scale
        scores = ops.key_scores(*inputs, **windows, backend=target.backend).cpu()

        grouped = q.double().view(2, queries, groups, -1, width)
        logits = torch.einsum("btghd,bsgd->btghs", grouped, keys.double())
        best = (logits * scale).reshape(2 * queries, heads, -1, block_size).amax(3)
        earlier = (torch.arange(best.shape[2]) < ((ends - 1) // block_size)[:, None, None]).expand_as(best)
        assert scores[~earlier].isneginf().all()
        assert (scores - best)[earlier].square().mean().sqrt() < (
            0.15 if width > 16 else 0.18
        )  # of unit logits
        expected = reference.key_scores(q, pages, block_size, scale, ends=ends, page_table=table)
        torch.testing.assert_close(scores, expected, atol=0.06, rtol=0.02)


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


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "groups"), [(2, 2), (8, 2), (128, 1)])
@pytest.mark.parametrize(
    ("tokens", "blocks"), [(200, 130), (200, 512), (3, 2050), (200, 2048), (200, 5000), (9, 40_000)]
)
def test_long_rows_keep_what_their_ranks_say(heads, groups, tokens, blocks):
    scores = (3 * torch.randn(tokens, heads, blocks, device="cuda")).half()
    ends = torch.randint(blocks * 16, (tokens,), dtype=torch.int32, device="cuda")
    ends[0] = blocks * 16
    options = {"groups": groups, "ends": ends}
    ranks = reference.rank_blocks(scores, 16, **options)
    best = ranks.topk(100).values[..., -1:].clamp(min=0)
    threshold = (0.9 / ((ends - 1) // 16).clamp(min=1))[:, None, None]
    for lists, bar in [
        (ops.best_blocks(scores, 100, 16, **options), best),
        (ops.threshold_blocks(scores, 0.9, 16, **options), threshold),
        (ops.threshold_blocks(scores, 0.9, 16, **options, at_least=100), threshold.minimum(best)),
    ]:
        assert (lists.where(lists >= 0, blocks).diff() > 0).logical_or(lists[..., 1:] < 0).all()
        kept = torch.zeros(tokens, groups, blocks + 1, dtype=torch.bool, device="cuda")
        kept = kept.scatter_(2, lists.long() + 1, True)[..., 1:]
        assert kept[ranks > bar * 1.001].all() and not kept[ranks < bar * 0.999].any()
