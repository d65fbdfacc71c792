"""Trees of draft tokens, as a list of each draft's parent: -1 for one that follows the sequence itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_DRAFTS = 1024


def parents_of(tree: object) -> list[int]:
    """Read a list of parents, or a boolean mask [n, n] whose row marks a draft and its ancestors."""
    if isinstance(tree, Tensor) and tree.dtype == torch.bool:
        return _parents_in_mask(tree)
    parents = tree.tolist() if isinstance(tree, Tensor) else tree
    if not isinstance(parents, Sequence) or not all(type(parent) is int for parent in parents):
        raise ValueError(
            f"new tokens must be a count, a list of the drafts' parents or a boolean tree mask, got {tree!r}"
        )
    _check_size(len(parents))
    for draft, parent in enumerate(parents):
        if not -1 <= parent < draft:
            raise ValueError(
                f"a draft's parent must be an earlier draft or -1, got {parent} for draft {draft}"
            )
    return list(parents)


def path_to(parents: list[int], draft: int) -> list[int]:
    """Return the ancestors of ``draft``, oldest first, and then itself."""
    path = []
    while draft >= 0:
        path.append(draft)
        draft = parents[draft]
    return path[::-1]


def branches(parents: list[int]) -> list[list[int]]:
    """Return the path to each draft that has no children."""
    return [path_to(parents, leaf) for leaf in sorted(set(range(len(parents))) - set(parents))]


def _parents_in_mask(mask: Tensor) -> list[int]:
    if mask.ndim != 2 or mask.shape[0] != mask.shape[1]:
        raise ValueError(f"a tree mask must be square, over the drafts alone, got {list(mask.shape)}")
    _check_size(len(mask))
    parents: list[int] = []
    for draft, row in enumerate(mask.tolist()):
        seen = [other for other, marked in enumerate(row) if marked]
        parents.append(max((other for other in seen if other < draft), default=-1))
        if seen != (path := path_to(parents, draft)):
            raise ValueError(
                f"row {draft} of a tree mask must mark that draft and its ancestors, {path}, got {seen}"
            )
    return parents


def _check_size(drafts: int) -> None:
    if not 1 <= drafts <= MAX_DRAFTS:
        raise ValueError(f"a tree must have from 1 to {MAX_DRAFTS} drafts, got {drafts}")
