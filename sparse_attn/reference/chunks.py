"""Splitting rows so that a step's intermediates stay small."""

from collections.abc import Iterator

CHUNK_ELEMENTS = 1 << 22


def row_chunks(first: int, last: int, elements_per_row: int) -> Iterator[slice]:
    """Cover rows ``[first, last)`` with slices of about ``CHUNK_ELEMENTS`` elements, one row at least."""
    step = max(1, CHUNK_ELEMENTS // max(1, elements_per_row))
    return (slice(row, min(row + step, last)) for row in range(first, last, step))
