"""Small hostile inputs, and the comparison of an op with its reference."""

import torch

from sparse_attn import ops

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def spaced(pages):
    """Return ``pages`` with a gap after each, as in an engine's cache."""
    bits = pages.view(torch.uint8) if pages.element_size() == 1 else pages
    return torch.stack([bits, torch.full_like(bits, 127)], 1)[:, 0].view(pages.dtype)


def both(name, *arguments, **options):
    """Return an op's results on Triton and on the reference, each as a tuple."""
    results = (getattr(ops, name)(*arguments, **options, backend=side) for side in ("triton", "reference"))
    return [result if isinstance(result, tuple) else (result,) for result in results]


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))


def assert_attention(found, expected):
    # Values are of size 1, and both sides round to bfloat16: the kernel its weights too.
    torch.testing.assert_close(found[0], expected[0], rtol=2**-6, atol=2**-6)
    torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=1e-4)


def gradients(name, backend, leaves, *arguments, **options):
    """Return the gradients of ``leaves``, through both the output and the LSE."""
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    out, lse = getattr(ops, name)(*leaves, *arguments, **options, backend=backend)
    upstream = [torch.arange(part.numel()).sin().view(part.shape).to(part.dtype) for part in (out, lse)]
    return torch.autograd.grad((out, lse), leaves, upstream)


def assert_gradients(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        # Each term is a product of factors that were rounded to 8 bits.
        assert (ours.float() - theirs.float()).abs().max() <= 2**-6 * theirs.float().abs().max()
