"""One job done by us and by each installed peer: every side is checked, then all are timed in turn."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from bench.accuracy import check_error
from bench.case import OURS, Options, Results
from bench.peers import NotInstalled
from bench.sources import Example, Random, WideCodes
from bench.timing import Captured, Run, median_microseconds


@dataclass(frozen=True)
class Contest:
    ours: Run
    peers: Mapping[str, Callable[[], Run]]  # each does its set-up, untimed, and returns what to time
    judge: Callable[..., dict[str, float]]  # a side's outputs -> its errors against the reference
    limits: dict[str, float]  # the errors that we may have
    peer_limits: dict[str, float]  # the errors that a peer may have; others are only recorded
    work: dict[str, int] = field(default_factory=dict)  # "flops", "fp8_flops" or "bytes" that the job takes
    peer_work: dict[str, int] = field(default_factory=dict)  # where a peer's job is another than ours
    # Timed too, but they do another job, so each checks its own output during its set-up.
    references: Mapping[str, Callable[[], Run]] = field(default_factory=dict)

    def check(self, side: str, outputs: tuple[Tensor, ...]) -> dict[str, float]:
        """Return the errors of ``outputs``, or raise if one is past its limit."""
        errors = self.judge(*outputs)
        for name, limit in (self.limits if side == OURS else self.peer_limits).items():
            check_error(name, errors[name], limit)
        return errors


def race(build: Callable[..., Contest], options: Options, **params: int) -> Results:
    """Hold the contest that ``build`` makes. A side that fails is not timed, and the others still are.

    With ``real=1`` among the ``params``, the inputs come from the example model. With ``wide=1``, the
    gate has wide codes.
    """
    source: dict[str, Random] = {"source": Example(options.require_text())} if params.pop("real", 0) else {}
    source |= {"source": WideCodes()} if params.pop("wide", 0) else {}
    with options.device:
        contest = build(options.backend, **params, **source)
    results: Results = {}
    calls = {}
    for side, prepare in {OURS: lambda: contest.ours, **contest.peers, **contest.references}.items():
        try:
            call = Captured(prepare())
            checked = side not in contest.references
            work = contest.work | ({} if side == OURS else contest.peer_work)
            results[side] = contest.check(side, call.outputs) | work if checked else {}
            calls[side] = call
        except NotInstalled:
            continue
        except Exception as error:
            results[side] = failure(error)
    apart = {side: calls.pop(side) for side in contest.references if side in calls}  # lest they heat the card
    for side, microseconds in (median_microseconds(calls) | median_microseconds(apart)).items():
        results[side]["us"] = round(microseconds, 2)
    return results


def failure(error: BaseException) -> dict[str, str]:
    """Print the traceback of ``error``, and return the figures that record it."""
    traceback.print_exception(error)
    first_line = str(error).strip().partition("\n")[0]
    return {"error": f"{type(error).__name__}: {first_line}"}
