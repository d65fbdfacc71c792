import math

import pytest
import torch

from sparse_attn import ops, reference

FP8 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def wide_range(*shape, dtype):
    """Rows from far below the scale's floor to near float16's limit."""
    return (torch.randn(shape) * 10.0 ** torch.randint(-8, 4, (*shape[:-1], 1))).to(dtype)


def same_bits(a, b):
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.cpu().view(bits), b.cpu().view(bits))


def test_scales_follow_the_published_rule(device):
    x = torch.zeros(4, 128)
    x[1, 5], x[2, 7], x[3, 9] = -896, 449, 3
    values, plain = ops.act_quant(x.bfloat16().to(device))
    assert plain.flatten().tolist() == pytest.approx(
        [1e-4 / 448, 2, 1, 3 / 448], rel=1e-6
    )  # 449 rounds to 448
    assert values.float()[[1, 2, 3], [5, 7, 9]].tolist() == [-448, 448, 448]
    assert not values.float()[0].any()
    _, rounded = ops.act_quant(x.to(device), scale_fmt="ue8m0")
    assert rounded.flatten().tolist() == [2**-22, 2, 2, 2**-7]


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_values_are_within_half_an_fp8_step(device, scale_fmt):
    x = wide_range(33, 384, dtype=torch.bfloat16)
    values, scales = ops.act_quant(x.to(device), scale_fmt=scale_fmt)
    scales = scales.cpu().double().repeat_interleave(128, dim=1)
    error = (values.cpu().double() * scales - x.double()).abs()
    assert (error <= torch.maximum(x.double().abs() / 16, scales * 2**-10) * (1 + 1e-6)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "block_size", "scale_fmt"),
    [(dtype, 128, fmt) for dtype in DTYPES for fmt in (None, "ue8m0")]
    + [(torch.bfloat16, block, None) for block in (16, 32, 512)],
)
def test_act_quant_is_bit_equal_to_the_reference(dtype, block_size, scale_fmt):
    for shape in [(0, 512), (1, 512), (3, 7, 1024), (4099, 1536)]:
        x = wide_range(*shape, dtype=dtype)
        found = ops.act_quant(x.cuda(), block_size=block_size, scale_fmt=scale_fmt)
        expected = reference.act_quant(x, block_size=block_size, scale_fmt=scale_fmt)
        assert same_bits(found[0], expected[0]) and same_bits(found[1], expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [48, 80, 96, 160], ids="width{}".format)
def test_a_whole_head_is_quantised_as_the_reference_does(width):
    for tokens in (1, 4099):
        x = wide_range(tokens, 3, width, dtype=torch.bfloat16)
        found = ops.act_quant(x.cuda(), block_size=width)
        assert all(map(same_bits, found, reference.act_quant(x, block_size=width)))


def test_views_quantise_like_their_copies(device):
    x = torch.randn(5 * 256 + 1, dtype=torch.bfloat16, device=device)
    for view in (x[1:].view(5, 256), x[:-1].view(5, 256)[:, 128:], x[:-1].view(256, 5).T):
        assert same_bits(ops.act_quant(view)[0], reference.act_quant(view.cpu().contiguous())[0])


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_nan_spoils_its_own_block_only(device, scale_fmt):
    x = torch.ones(2, 128, dtype=torch.bfloat16, device=device)
    x[0, 77] = math.nan
    values, scales = ops.act_quant(x, scale_fmt=scale_fmt)
    assert (values.float() * scales).isnan().sum(1).tolist() == [128, 0]


def test_packed_rows_have_the_shared_layout(device):
    kv = torch.zeros(576)
    kv[128], kv[512:] = 672, torch.arange(64)
    packed = ops.pack_kv(kv.bfloat16().to(device)).cpu()
    assert packed[:512].view(FP8).float().tolist() == [0] * 128 + [448] + [0] * 383
    scales = packed[512:528].view(torch.float32)
    assert scales[1].item() == pytest.approx(1.5) and (scales > 0).all() and scales.isfinite().all()
    assert packed[528:].view(torch.bfloat16).tolist() == list(range(64))
    assert torch.equal(ops.unpack_kv(packed.to(device)).cpu().float(), kv)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, FP8])
def test_any_writers_scale_is_read(device, dtype):
    parts = torch.full((512,), 448.0).to(FP8), torch.full((4,), 1.5), torch.zeros(64, dtype=torch.bfloat16)
    packed = torch.cat([part.view(torch.uint8) for part in parts]).view(dtype)
    assert ops.unpack_kv(packed.to(device)).tolist() == [672] * 512 + [0] * 64


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "scale_fmt"), [(dtype, None) for dtype in DTYPES] + [(torch.bfloat16, "ue8m0")]
)
def test_packing_is_bit_equal_to_the_reference(dtype, scale_fmt):
    for shape in [(0,), (1,), (9, 7), (4099,)]:
        kv = wide_range(*shape, 576, dtype=dtype)
        packed = ops.pack_kv(kv.cuda(), scale_fmt=scale_fmt)
        assert same_bits(packed, reference.pack_kv(kv, scale_fmt=scale_fmt))
        assert same_bits(ops.unpack_kv(packed), reference.unpack_kv(packed.cpu()))


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        ((), torch.float32),
        ((3,), torch.float32),
        ((656,), torch.uint8),
        ((3, 16), torch.uint8),
        ((8, 96), torch.bfloat16),
    ],
)
@pytest.mark.parametrize("page_rows", [1, 64])
def test_rows_go_to_their_slots_of_strided_pages_and_padding_nowhere(device, row, dtype, page_rows):
    from sparse_attn.ops.cache import store_rows

    generator = torch.Generator().manual_seed(0)
    whole = torch.randint(100, (40, 2, page_rows, *row), generator=generator).to(dtype)
    rows = torch.randint(100, 200, (30, *row), generator=generator).to(dtype)
    slots = torch.randperm(40 * page_rows, generator=generator)[:30].index_fill(
        0, torch.tensor([0, 7, 29]), -1
    )
    expected, found = whole.clone(), whole.to(device)
    for slot, one in zip(slots.tolist(), rows, strict=True):
        if slot >= 0:
            expected[slot // page_rows, 1, slot % page_rows] = one
    store_rows(rows.to(device), slots.to(device), found[:, 1])
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("slots", [[70], [3, -1, 191, 64]])
def test_keys_and_values_with_strides_of_their_own_go_to_their_slots(device, slots):
    from sparse_attn.ops.cache import store_heads

    generator = torch.Generator().manual_seed(0)
    keys = torch.randn(5, len(slots), 128, generator=generator).to(device, torch.bfloat16).transpose(0, 1)
    values = torch.randn(len(slots), 5, 128, generator=generator).to(device, torch.bfloat16)
    pages = keys.new_zeros(3, 64, 5, 128), keys.new_zeros(3, 5, 64, 128).transpose(1, 2)
    store_heads(keys, values, torch.tensor(slots, device=device), *pages, "auto")
    for rows, found in zip((keys, values), pages, strict=True):
        expected = rows.new_zeros(3 * 64 + 1, 5, 128)
        expected[slots] = rows
        assert torch.equal(found.flatten(0, 1), expected[:-1])
