"""`torch.utils._pytree`: nested lists, tuples and dicts, whose leaves are anything else."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

IsLeaf = Callable[[Any], bool] | None


@dataclass(frozen=True)
class TreeSpec:
    kind: Any = None  # None for a leaf
    children: tuple[TreeSpec, ...] = ()
    keys: tuple[Any, ...] | None = None  # of a dict
    option: Any = None  # a defaultdict's factory, or a deque's greatest length

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        items: list[Any] = [child.build(leaves) for child in self.children]
        if self.keys is not None:
            items = list(zip(self.keys, items, strict=True))
        if self.kind is defaultdict:
            return defaultdict(self.option, items)
        if self.kind is deque:
            return deque(items, self.option)
        return getattr(self.kind, "_make", self.kind)(items)

    @property
    def num_leaves(self) -> int:
        return 1 if self.kind is None else sum(child.num_leaves for child in self.children)


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    leaves = []

    def visit(node: Any) -> TreeSpec:
        kind = type(node)
        is_dict = kind in (dict, OrderedDict, defaultdict)
        is_named = isinstance(node, tuple) and hasattr(kind, "_make")
        if (is_leaf and is_leaf(node)) or not (is_dict or is_named or kind in (list, tuple, deque)):
            leaves.append(node)
            return TreeSpec()
        children = tuple(map(visit, node.values() if is_dict else node))
        option = node.maxlen if kind is deque else getattr(node, "default_factory", None)
        return TreeSpec(kind, children, tuple(node) if is_dict else None, option)

    return leaves, visit(tree)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    leaves = list(leaves)
    if len(leaves) != treespec.num_leaves:
        raise ValueError(f"tree_unflatten: {len(leaves)} leaves for {treespec.num_leaves} places")
    return treespec.build(iter(leaves))


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    columns, specs = zip(*(tree_flatten(x, is_leaf) for x in (tree, *rests)), strict=True)
    if any(spec != specs[0] for spec in specs):
        raise ValueError("tree_map: the trees must have the same containers, and keys in one order")
    return tree_unflatten(map(func, *columns), specs[0])


def tree_map_only(kind: Any, func: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    """Only the leaves of `kind`, a type or a tuple of them, are mapped."""
    return tree_map(lambda x: func(x) if isinstance(x, kind) else x, tree, is_leaf=is_leaf)
