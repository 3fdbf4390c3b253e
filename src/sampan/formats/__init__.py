"""Model files."""

from sampan.formats.snapshot import Snapshot

__all__ = ["Snapshot"]
