"""How a job's failure is told: its message, and an exit status that says whether to try again."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Mapping
from typing import NamedTuple

MISTAKE = 1  # it would happen again
MISHAP = 75  # it might not. This is EX_TEMPFAIL of sysexits.h

_MISTAKES = (ValueError, FloatingPointError, ImportError, OSError)
_MISHAPS = (ConnectionError, TimeoutError)
_FINAL_STATUSES = (0, MISTAKE, 2, 128 + signal.SIGINT, 128 + signal.SIGTERM)  # 2 is a bad flag
_MOST_NAMED = 8


class Failure(NamedTuple):
    summary: str
    details: str = ""  # a traceback
    status: int = MISHAP

    @staticmethod
    def of(error: BaseException) -> Failure:
        summary = "".join(traceback.format_exception_only(error)).strip()
        return Failure(summary, "".join(traceback.format_exception(error)), status_for(error))


def status_for(error: BaseException) -> int:
    return MISTAKE if isinstance(error, _MISTAKES) and not isinstance(error, _MISHAPS) else MISHAP


def is_worth_a_restart(status: int) -> bool:
    return status not in _FINAL_STATUSES


def describe(failures: Mapping[int, Failure], hosts: list[str]) -> str:
    """Each distinct failure once, with the ranks that had it unless all did. `hosts` is by rank."""
    sharers: dict[str, list[int]] = {}
    summaries = sorted({failure.summary for failure in failures.values()}, key=len, reverse=True)
    for rank, failure in failures.items():  # rank 0 may have more to say of the same thing
        fullest = next(x for x in summaries if x.startswith(failure.summary))
        sharers.setdefault(fullest, []).append(rank)
    text = next(iter(failures.values())).details
    for summary, ranks in list(sharers.items())[:_MOST_NAMED]:
        who = "" if len(ranks) == len(hosts) else f"{_name(sorted(ranks), hosts)}: "
        text += f"sampan: {who}{summary}\n"
    return text


def _name(ranks: list[int], hosts: list[str]) -> str:
    names = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:_MOST_NAMED])
    return names + (f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else "")
