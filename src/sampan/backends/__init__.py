"""Devices behind one small interface. All of it is private."""

__all__: list[str] = []
