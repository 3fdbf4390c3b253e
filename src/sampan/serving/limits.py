"""What one request, and all of them together, may ask for. docs/limits.md lists these."""

from __future__ import annotations

MAX_BODY_BYTES = 20 << 20
MAX_TEXT_BODY_BYTES = 512 << 10  # for a model of text, which costs far more for each byte
MAX_BODY_SECONDS = 60
MAX_VALUES = 1_000_000  # in a JSON body, and in the arrays that padding makes of it
MAX_INPUTS = 256
MAX_TEXT_LENGTH = 20_000  # characters
MAX_SEQUENCE_LENGTH = 4096  # along an axis whose size the client chooses
MAX_PIXELS = 64_000_000  # of all a request's images
MAX_ANSWERED = 10_000_000  # numbers in the outputs of an imported network
MAX_GENERATED = 2000  # tokens
MAX_TRANSLATED = 32_000  # tokens, in all of a request's texts
MAX_TOP_K = 1000
MAX_BEAM = 20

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


def require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise RefusalError(413, f"there are too many {what}: the limit is {limit:,}")
