"""Stratified sampling of blocks, against the rule written out in float64."""

import math

import pytest
import torch

from sparse_attn import ops, reference


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def sample(scores, share, block_size, ends, device, **options):
    ends = torch.as_tensor(ends, dtype=torch.int32, device=device)
    lists, log_weights = ops.sample_blocks(scores.to(device), share, block_size, ends=ends, **options)
    return lists.cpu(), log_weights.cpu()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("share", "block_size"), [(0.0, 16), (0.021, 16), (0.21, 16), (0.051, 128)])
def test_each_block_is_in_the_stratum_of_its_share(device, dtype, share, block_size):
    scores, ends = 2 * draw(6, 6, 300).to(dtype), [0, 1, 100, 2000, 4000, 4800]
    starts = torch.tensor([0, 0, 0, 7, 0, 0], dtype=torch.int32)
    lists, log_weights = sample(scores, share, block_size, ends, device, groups=2, starts=starts.to(device))
    for row, length in enumerate((torch.tensor(ends) - starts).tolist()):
        own, span = (length - 1) // block_size, max(1, 64 // block_size)
        stride = math.ceil(math.sqrt(max(1, 2 * share * own)))
        weights = [1, stride, stride**2]
        assert log_weights[:, row].exp().tolist() == pytest.approx(weights, rel=1e-5)
        for group in range(2):
            shares = scores[row, 3 * group : 3 * group + 3, : max(own, 0)].double().softmax(1).mean(0)
            expected = [[], [], []]
            for block in range(own + 1):
                certain = stride == 1 or block // span in (0, own // span, own // span - 1)
                allowed = [] if certain else [at for at in (1, 2) if shares[block] * weights[at] <= share]
                stratum = max(allowed, default=0)
                if (block + own) % weights[stratum] == 0:
                    expected[stratum].append(block)
            padded = [blocks + [-1] * (lists.shape[3] - len(blocks)) for blocks in expected]
            assert lists[:, row, group].tolist() == padded


def test_flat_attention_is_stood_for_by_few_blocks(device):
    lists, log_weights = sample(torch.zeros(1, 4, 60_000), 0.006, 16, [960_000], device, groups=1)
    counts = (lists >= 0).sum(3).flatten()
    assert counts.sum() < 2500
    assert (counts * log_weights.flatten().exp()).sum() == pytest.approx(60_000, rel=0.001)


@pytest.mark.parametrize(("share", "blocks"), [(0.006, 6000), (0.05, 640), (0.05, 9000), (0.9, 300)])
def test_the_longest_list_that_scores_can_cause_has_room(device, share, blocks):
    """As many blocks as possible have just too much of the attention to be sampled."""
    count = int(0.999 * math.ceil(math.sqrt(2 * share * (blocks - 1))) / share)
    scores = torch.full((1, 1, blocks), -50.0)
    scores[..., 4 : 4 + count] = 0
    lists, _ = sample(scores, share, 16, [16 * blocks], device, groups=1)
    assert {*range(4 + count), *range(blocks - 8, blocks)} <= set(lists[0, 0, 0].tolist())
    assert lists.shape[3] < blocks


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "groups"), [(2, 2), (8, 2), (128, 1)])
@pytest.mark.parametrize(("tokens", "blocks"), [(600, 130), (600, 2050), (3, 2050), (3, 40_000)])
def test_long_rows_agree_with_the_reference(heads, groups, tokens, blocks):
    scores = (3 * draw(tokens, heads, blocks)).half().cuda()
    ends = torch.linspace(blocks * 16, 0, tokens, device="cuda").int()
    found, expected = (
        side.sample_blocks(scores, 0.01, 16, groups=groups, ends=ends) for side in (ops, reference)
    )
    torch.testing.assert_close(found[1], expected[1])
    # A rank on the edge of a stratum may round to either side.
    assert (found[0] != expected[0]).any(3).float().mean() < 0.005


def test_a_share_of_one_is_refused():
    with pytest.raises(ValueError, match="share must be from 0 to below 1"):
        sample(draw(1, 1, 9), 1, 16, [100], "cpu", groups=1)


def test_the_hint_of_padding_changes_no_result(device):
    q, kv = draw(4, 8, 576).bfloat16().to(device), draw(300, 576).bfloat16().to(device)
    lists = torch.full((4, 1000), -1, dtype=torch.int32, device=device)
    lists[0, :70], lists[1, 999], lists[3, 5] = torch.arange(70), 7, 299
    for rows in (slice(4), slice(1), slice(2, 3)):
        hinted, plain = (
            ops.sparse_mla(q[rows], kv, lists[rows], 0.04, mostly_padding=hint) for hint in (True, False)
        )
        torch.testing.assert_close(hinted, plain, atol=0.01, rtol=0.01)
