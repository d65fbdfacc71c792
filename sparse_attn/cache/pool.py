"""Continuous batching: which pages of a fixed pool each sequence holds. It is all kept on the host."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparse_attn.batch import MAX_LENGTH, PAGE_SIZE, Plan, pages_for
from sparse_attn.cache.buffers import Buffers
from sparse_attn.cache.drafts import branches, parents_of
from sparse_attn.config import check_count
from sparse_attn.ragged import Pages, Row, plan_rows

MAX_TOKENS = 1 << 30
_WEAK_SETS = ("_caches", "bounded")

NewTokens = int | Sequence[int] | Tensor


class PoolFullError(RuntimeError):
    """A step needs more pages than are free. No sequence has changed."""


class Run(NamedTuple):
    """Tokens from a sequence's start, and the pages that hold them."""

    pages: Pages
    length: int

    def cut(self, length: int) -> "Run":
        return Run(self.pages[: pages_for(length)], length)


class _State(NamedTuple):
    kept: Run
    drafts: tuple[tuple[list[int], Run], ...] = ()  # each branch's drafts, and the sequence with them

    @property
    def runs(self) -> list[Run]:
        return [self.kept, *(run for _, run in self.drafts)]


class _Step(NamedTuple):
    tokens: int
    rows: list[Row]
    copies: list[tuple[int, int]]  # of pages that were shared and partly filled
    plans: dict[torch.device, Plan]
    served: set[Buffers | None]  # those that hold the step's tokens


class SequencePool:
    """The planner for continuous batching: sequences come and go, and share a fixed number of pages.

    Sequences are named by the numbers that ``add`` and ``fork`` return. A call that raises changes none.

    Args:
        tokens: The room in each cache that is made with this pool, rounded up to pages of 64.
    """

    capacity = None  # a sequence has none of its own

    def __init__(self, tokens: int) -> None:
        tokens = check_count("tokens", tokens, 1, MAX_TOKENS)
        self._holders = np.zeros(pages_for(tokens), np.int32)  # the runs that hold each page
        self._states: dict[int, _State] = {}
        self._named = 0
        self._caches: weakref.WeakSet[Buffers] = weakref.WeakSet()
        self.bounded: weakref.WeakSet[Any] = weakref.WeakSet()  # caches that forget old tokens
        self._step: _Step | None = None

    def __repr__(self) -> str:
        return f"SequencePool(tokens={self.tokens}, free={self.free_tokens}, sequences={len(self._states)})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a weak set would still refer to the caches of this pool."""
        return vars(self) | {name: list(vars(self)[name]) for name in _WEAK_SETS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: weakref.WeakSet(state[name]) for name in _WEAK_SETS})

    @property
    def pages(self) -> int:
        """The pages that each buffer needs."""
        return len(self._holders)

    @property
    def tokens(self) -> int:
        """The room in all pages."""
        return self.pages * PAGE_SIZE

    @property
    def is_empty(self) -> bool:
        """Whether no sequence has a token."""
        return not self._holders.any()

    @property
    def free_tokens(self) -> int:
        """The room in the pages that no sequence holds."""
        return self.tokens - int(np.count_nonzero(self._holders)) * PAGE_SIZE

    def length(self, sequence: int) -> int:
        """Measure a sequence.

        Args:
            sequence: Its number.

        Returns:
            Its tokens, without those of an open step and without drafts.
        """
        return self._state(sequence).kept.length

    def add(self) -> int:
        """Begin an empty sequence.

        Returns:
            Its number.
        """
        return self._name(Run(np.zeros(0, np.int32), 0))

    def fork(self, sequence: int) -> int:
        """Copy a sequence. The two share their pages.

        Args:
            sequence: Its number.

        Returns:
            That of the copy.
        """
        return self._name(self._settled(sequence))

    def truncate(self, sequence: int, length: int) -> None:
        """Drop the last tokens of a sequence.

        Args:
            sequence: Its number.
            length: How many to keep. A ``ModelRunner`` refuses it if its model has forgotten that point.
        """
        run = self._settled(sequence)
        length = check_count("length", length, 0, run.length)
        for cache in self.bounded if 0 < length < run.length else ():
            cache.check_resumes(run.cut(length))
        self._replace(sequence, _State(run.cut(length)))

    def free(self, sequence: int) -> None:
        """Forget a sequence.

        Args:
            sequence: Its number.
        """
        self._state(sequence)
        self._replace(sequence, None)

    def accept(self, sequence: int, draft: int) -> None:
        """Settle a sequence's drafts.

        Args:
            sequence: Its number.
            draft: The one to keep with its ancestors, or -1 for none. The others are dropped.
        """
        kept, drafts = self._state(sequence)
        if not drafts:
            raise ValueError(f"sequence {sequence} has no drafts to accept; give it a tree in a step first")
        draft = check_count("draft", draft, -1, max(path[-1] for path, _ in drafts))
        cuts = (run.cut(kept.length + path.index(draft) + 1) for path, run in drafts if draft in path)
        self._replace(sequence, _State(next(cuts, kept)))

    @contextmanager
    def step(self, new: Mapping[int, NewTokens]) -> Iterator[None]:
        """Open a step. Its tokens join their sequences at the end, unless the block raises.

        Args:
            new: For each sequence a count of tokens, or drafts as a list of their parents or as a tree mask.
                Drafts then wait for ``accept``.

        Returns:
            A context in which to call each layer on those tokens, [1, all of them, hidden], in that order.
        """
        self._check_idle()
        if not isinstance(new, Mapping) or not new:
            raise ValueError(f"a step must map one or more sequences to their new tokens, got {new!r}")
        states, self._step = self._reserve(new)
        try:
            yield
            missed = len(set(self._caches) - self._step.served)
        finally:
            self._step = None
        if missed:
            raise ValueError(
                f"a step must reach each of the pool's {len(self._caches)} caches, got one that missed "
                f"{missed}, so no token was added; call every layer inside the step"
            )
        for sequence, state in states.items():
            self._replace(sequence, state)

    def attach(self, buffers: Buffers) -> None:
        """Make every step wait for ``buffers``, which must be committed to."""
        if not self.is_empty:
            raise ValueError(
                "a new cache would lack the pool's tokens; make all caches before the first step"
            )
        buffers.no_gradient = buffers.no_gradient or "a pool's cache"
        self._caches.add(buffers)

    def plan(self, shape: Sequence[int], device: torch.device, **options: object) -> Plan:
        """Plan the open step, whose tokens are one row. It groups those sequences that bring equally many."""
        step = self.open_step()
        if options.get("real") is not None or options.get("opens") is not None:
            raise ValueError(
                "a pool's step has no padding and counts positions itself; leave out mask and position_ids"
            )
        if tuple(shape) != (1, step.tokens):
            raise ValueError(
                f"x must hold the step's tokens as [1, {step.tokens}, hidden], got {list(shape)}"
            )
        if device not in step.plans:
            step.plans[device] = plan_rows(step.rows, step.copies, device)
        return step.plans[device]

    def commit(self, buffers: Buffers | None = None) -> None:
        """Note that ``buffers`` hold the open step's tokens."""
        self.open_step().served.add(buffers)

    def checkpoints(self) -> Iterator[Run]:
        """Yield each point from which a sequence can go on: its end, and each of its drafts."""
        for kept, drafts in self._states.values():
            yield kept
            yield from (run.cut(run.length - back) for path, run in drafts for back in range(len(path)))

    def open_step(self) -> _Step:
        if self._step is None:
            raise ValueError("a layer with a pool's cache must be called inside `with pool.step(...):`")
        return self._step

    def _reserve(self, new: Mapping[int, NewTokens]) -> tuple[dict[int, _State], _Step]:
        """Work out the states after a step, and its rows. Nothing that a sequence holds is written to."""
        free = np.flatnonzero(self._holders == 0).astype(np.int32)
        states, rows, copies, tokens, taken = {}, [], [], 0, 0

        def extend(run: Run, added: int, in_place: bool) -> Run:
            nonlocal taken
            check_count("the length of a sequence", run.length + added, 1, MAX_LENGTH)
            partial = run.length % PAGE_SIZE > 0
            copied = partial and not (in_place and self._holders[run.pages[-1]] == 1)
            own = run.pages[: len(run.pages) - copied]
            first, taken = taken, taken + pages_for(run.length + added) - len(own)
            if copied and first < len(free):
                copies.append((int(run.pages[-1]), int(free[first])))
            return Run(np.concatenate([own, free[first:taken]]), run.length + added)

        for sequence, wanted in new.items():
            run = self._settled(sequence)
            if isinstance(wanted, int | np.integer):
                wanted = check_count("a count of new tokens", wanted)
                states[sequence] = _State(extend(run, wanted, True))
                rows.append(Row(states[sequence].kept.pages, run.length, range(tokens, tokens + wanted)))
                tokens += wanted
                continue
            # Each branch is a fork, and each draft on it a row of its own: a decode step like any other.
            parents = parents_of(wanted)
            drafts = tuple((path, extend(run, len(path), n == 0)) for n, path in enumerate(branches(parents)))
            states[sequence] = _State(run, drafts)
            for path, fork in drafts:
                for past, draft in zip(count(run.length), path):
                    token = tokens + draft
                    rows.append(Row(fork.cut(past + 1).pages, past, range(token, token + 1)))
            tokens += len(parents)
        if taken > len(free):
            raise PoolFullError(
                f"the step needs {taken} more pages of {PAGE_SIZE} tokens, and {len(free)} of the pool's "
                f"{len(self._holders)} are free; free or truncate a sequence, or take fewer tokens"
            )
        return states, _Step(tokens, rows, copies, plans={}, served=set())

    def _name(self, run: Run) -> int:
        self._replace(self._named, _State(run))
        self._named += 1
        return self._named - 1

    def _replace(self, sequence: int, state: _State | None) -> None:
        self._check_idle()
        if sequence in self._states:
            for run in self._states.pop(sequence).runs:
                self._holders[run.pages] -= 1
        if state is not None:
            self._states[sequence] = state
            for run in state.runs:
                self._holders[run.pages] += 1

    def _state(self, sequence: int) -> _State:
        if not isinstance(sequence, int | np.integer) or sequence not in self._states:
            raise ValueError(f"sequence must be one from add or fork that is not freed, got {sequence!r}")
        return self._states[sequence]

    def _settled(self, sequence: int) -> Run:
        kept, drafts = self._state(sequence)
        if drafts:
            raise ValueError(f"sequence {sequence} still has drafts; call accept first, with -1 to keep none")
        return kept

    def _check_idle(self) -> None:
        if self._step is not None:
            raise ValueError("the pool cannot change while a step is open; do this after the `with` block")
