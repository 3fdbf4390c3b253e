"""The passes from a graph to a graph."""
