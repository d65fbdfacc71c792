"""Room for the few pages or states of a pool that are still needed."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

FREE = -1
GROWTH = 4  # room grows by at least a quarter


class Places:
    """Gives each of a changing set of keys, which are numbers, a place of its own from 0 on.

    Args:
        size: The places to begin with.
        most: How many keys there can ever be.
    """

    def __init__(self, size: int, most: int) -> None:
        self._keys, self._most = np.full(min(size, most), FREE), most

    def __len__(self) -> int:
        return len(self._keys)

    def has(self, keys: ArrayLike) -> bool:
        return bool(np.isin(keys, self._keys).all())

    def of(self, keys: ArrayLike) -> NDArray[np.int64]:
        order = self._keys.argsort()
        return order[np.searchsorted(self._keys, keys, sorter=order)]  # type: ignore[call-overload]

    def assign(self, keys: ArrayLike, kept: ArrayLike, grow: Callable[[int], None]) -> None:
        """Place ``keys``, and free all others that are not ``kept``. ``grow`` gets a larger size first."""
        self._keys[~np.isin(self._keys, kept) & ~np.isin(self._keys, keys)] = FREE
        new, size = np.setdiff1d(keys, self._keys), len(self)
        if (needed := int(np.count_nonzero(self._keys != FREE)) + len(new)) > size:
            larger = min(max(needed, size + size // GROWTH), self._most)
            grow(larger)
            self._keys = np.pad(self._keys, (0, larger - size), constant_values=FREE)
        self._keys[np.flatnonzero(self._keys == FREE)[: len(new)]] = new
