"""Both formats of FP8, bit for bit, and the writes to a cache."""

import math

import pytest
import torch

from sparse_attn import ops, reference
from sparse_attn.ops import cache
from tests.triton.cases import FNUZ, FP8, assert_same_bits, both, integers, ints, normal, spaced

FORMATS = pytest.mark.parametrize(("dtype", "limit"), [(FP8, 448), (FNUZ, 224)])


def plainly_quantized(x, size, dtype, limit):
    blocks = x.float().unflatten(-1, (-1, size))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) * (1 / limit)
    return (blocks / scales).clamp(-limit, limit).to(dtype).flatten(-2), scales[..., 0]


@FORMATS
def test_quantized_blocks_have_the_bits_of_a_plain_calculation(dtype, limit):
    x = normal(7, 3, 96) * torch.logspace(-7, 4, 7)[:, None, None].bfloat16()
    x[0, 0], x[1, 0] = 0, -0.0
    for side in both("act_quant", x, block_size=48, dtype=dtype):
        assert_same_bits(side, plainly_quantized(x, 48, dtype, limit))
    assert_same_bits(*both("act_quant", x, block_size=48, dtype=dtype, scale_fmt="ue8m0"))


@FORMATS
def test_every_value_and_every_tie_rounds_to_the_nearest_even(dtype, limit):
    values = torch.arange(127, dtype=torch.uint8).view(dtype).float()
    ties = (values[1:] + values[:-1]) / 2
    rows = torch.stack([values[1:], ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    x = torch.nn.functional.pad(torch.cat([rows, -rows]), (0, 2), value=limit)
    codes, scales = ops.act_quant(x, dtype=dtype, scale_fmt="ue8m0", backend="triton")
    assert_same_bits([codes, scales], [x.to(dtype), torch.ones(8, 1)])
    assert not codes.float().isnan().any()  # FNUZ's NaN has the bits of -0


@pytest.mark.parametrize("dtype", [FP8, FNUZ])
def test_nan_spoils_its_own_block(dtype):
    x = normal(3, 96)
    x[1, 5] = math.nan
    codes, scales = ops.act_quant(x, block_size=48, dtype=dtype, backend="triton")
    assert scales.isnan().nonzero().tolist() == [[1, 0]]
    assert torch.equal(codes.float().isnan(), scales.isnan().repeat_interleave(48, 1))


@FORMATS
def test_packed_tokens_have_the_bytes_of_a_plain_calculation(dtype, limit):
    kv = normal(5, 576)
    parts = *plainly_quantized(kv[:, :512], 128, dtype, limit), kv[:, 512:]
    expected = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)
    for side in both("pack_kv", kv, dtype=dtype):
        assert_same_bits(side, [expected.view(FNUZ) if dtype == FNUZ else expected])


@pytest.mark.parametrize("dtype", [FP8, FNUZ])
def test_every_byte_unpacks_to_its_value(any_gpu, dtype):
    values, scales, rope = torch.arange(2560).view(5, 512).to(torch.uint8), torch.rand(5, 4), normal(5, 64)
    packed = torch.cat([part.view(torch.uint8) for part in (values, scales, rope)], 1).view(dtype)
    latents = (values.view(dtype).float() * scales.repeat_interleave(128, 1)).bfloat16()
    for (found,) in both("unpack_kv", packed):
        torch.testing.assert_close(found, torch.cat([latents, rope], 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("row", "dtype"),
    [((), torch.float32), ((656,), torch.uint8), ((3, 48), FNUZ), ((2, 1100), torch.bfloat16)],
)
def test_rows_go_to_their_slots(row, dtype):
    rows, slots = (9 * torch.rand(5, *row)).to(dtype), torch.tensor([11, -1, 0, 4, 3])
    pages, expected = (spaced(torch.ones(3, 4, *row).to(dtype)) for _ in range(2))
    cache.store_rows(rows, slots, pages, "triton")
    reference.store_rows(rows, slots, expected)
    assert_same_bits([pages], [expected])


def test_keys_and_values_go_to_their_slots():
    heads, slots = normal(2, 5, 3, 48), torch.tensor([11, -1, 0, 4, 3])
    sides = {backend: torch.ones(3, 2, 4, 3, 48).bfloat16() for backend in ("triton", "reference")}
    for backend, pages in sides.items():
        cache.store_heads(*heads, slots, *pages.unbind(1), backend)
    assert torch.equal(*sides.values())


def test_the_steps_of_bookkeeping_match_the_reference():
    marks, real = integers(0, 9, 2, 3, 12), torch.tensor([[True], [False], [True]])
    lists = integers(-1, 4, 4, 3), 16, ints(0, 3, 0, 5), ints(9, 60, 0, 64), integers(0, 9, 2, 2), 32, 40
    sides = []
    for backend in ("triton", "reference"):
        own = marks.clone()
        results = cache.advance(own, torch.tensor([4]), 8, real, ~real, backend)
        sides.append([*results, own, cache.block_slots(*lists, backend)])
    assert_same_bits(*sides)
