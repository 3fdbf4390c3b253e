"""What one request, and all of them together, may ask for of any task.

docs/limits.md lists these, and those of `tasks/interface.py`.
"""

from __future__ import annotations

MAX_BODY_SECONDS = 60
MAX_INPUTS = 256
MAX_GENERATED = 2000  # tokens

MAX_WAITING = 256  # requests in the queue
MAX_HELD_BYTES = 256 << 20  # of the bodies of all unanswered requests
MAX_UNREAD_BYTES = 256 << 20  # of the answers that clients have yet to read, besides the newest
MAX_CONNECTIONS = 1000
MAX_IDLE_SECONDS = 75  # a proxy should be the one to close an idle connection, and most wait 60
MAX_LOG_LINES = 100  # a minute
BATCH_INPUTS = 64  # requests join a batch while it has no more inputs than this
RETRY_SECONDS = 1


class RefusalError(Exception):
    """The request gets this status, and the message as its "detail"."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
