"""From a graph to a program, in plain passes. All of it is private."""

__all__: list[str] = []
