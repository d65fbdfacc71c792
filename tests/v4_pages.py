"""DeepSeek-V4's FP8 cache, built field by field."""

import torch


def v4_pages(pages, page_size, device=None):
    """Return random pages [pages, page_size, 584] with gaps between them, and the rows that they hold."""
    values = torch.randn(pages, page_size, 7, 64).to(torch.float8_e4m3fn)
    exponents = torch.randint(-3, 2, (pages, page_size, 8))
    rope = torch.randn(pages, page_size, 64).bfloat16()
    rows = torch.cat([values.flatten(2).view(torch.uint8), rope.view(torch.uint8)], dim=2)
    gap = torch.full((pages, 16 + page_size % 2 * 8), 0xFF, dtype=torch.uint8)
    stored = torch.cat([rows.flatten(1), (exponents + 127).byte().flatten(1), gap], dim=1).to(device)
    scaled = (values.float() * 2.0 ** exponents[..., :7, None]).flatten(2).bfloat16()
    held = torch.cat([scaled, rope], dim=2).to(device)
    return stored[:, : page_size * 584].unflatten(1, (page_size, 584)), held
