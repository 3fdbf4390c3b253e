"""Deciding from the ranks' reports whether a job has failed, and which ranks are to blame."""

from __future__ import annotations

from collections.abc import Iterable

from sampan.distributed.condition import Report, State
from sampan.distributed.failures import Failure

_GRACE = 2.0  # seconds for other ranks to meet the same error
_ABANDONED = 10.0  # seconds in which nothing moves, after some rank has finished


class Judge:
    """Times are in seconds, on any one clock that starts at 0."""

    def __init__(self, ranks: Iterable[int], timeout: float) -> None:
        self._reports = dict.fromkeys(ranks, Report(State.WORKING))
        self._since = dict.fromkeys(self._reports, 0.0)  # when each came to its present state
        self._heard = dict.fromkeys(self._reports, (0.0, timeout))  # when, and with what timeout

    def hear(self, rank: int, report: Report, now: float, timeout: float) -> None:
        """`timeout` is the rank's own, within which it promises to report again."""
        if report.state != self._reports[rank].state:
            self._since[rank] = now
        self._reports[rank], self._heard[rank] = report, (now, timeout)

    def are_all(self, *states: State) -> bool:
        return all(report.state in states for report in self._reports.values())

    def verdict(self, now: float, timeout: float) -> dict[int, Failure]:
        """The ranks to blame, the earliest first. It is empty while the job should go on."""
        if failed := self._in(State.FAILED):
            is_late = now - self._since[failed[0]] > _GRACE and not self._in(State.SAVING)
            if is_late or self.are_all(State.FAILED, State.FINISHED):
                return self._failures_of(failed)
        if silent := self.silent(now):
            return self._failures_of(failed) | silent
        waiting = self._in(State.WAITING)
        if not waiting:
            return {}
        if now - self._since[waiting[0]] > timeout and (stalled := self._in(State.STALLED)):
            return self._failures_of(stalled)
        if not self.are_all(State.WAITING, State.IDLE, State.FINISHED):
            return {}
        still, finished = now - max(self._since.values()), self._in(State.FINISHED)
        if finished and still > min(timeout, _ABANDONED):
            return dict.fromkeys(finished, Failure("exited while other ranks were waiting for it"))
        if still > timeout:
            summary = (
                f"all ranks have waited for each other for {timeout:g} s; they must make the same "
                "calls in the same order, and the network must connect them"
            )
            return dict.fromkeys(waiting, Failure(summary))
        return {}

    def silent(self, now: float) -> dict[int, Failure]:
        return {
            rank: Failure(
                f"hung, with no answer in {timeout:g} s; its process is stopped or frozen, "
                "or its machine cannot be reached"
            )
            for rank, (heard, timeout) in self._heard.items()
            if now - heard > timeout and self._reports[rank].state != State.LEAVING
        }

    def _in(self, state: State) -> list[int]:
        ranks = (rank for rank, report in self._reports.items() if report.state == state)
        return sorted(ranks, key=self._since.__getitem__)

    def _failures_of(self, ranks: list[int]) -> dict[int, Failure]:
        return {rank: failure for rank in ranks if (failure := self._reports[rank].failure)}
