"""Dtypes, sizes, the graph node, the primitives and their gradients. All of it is private."""

__all__: list[str] = []
