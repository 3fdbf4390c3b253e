"""A value whose gradient follows a rule that is given with it."""

from __future__ import annotations

from sampan.ir.node import Fusion, Primitive

# The value of the first input, with the gradient rule `rule`. Every node that the rule needs must
# be among the other inputs and never in its closure, because a scan's body is rebuilt on new nodes.
CUSTOM = Primitive(
    "custom",
    Fusion.VIEW,
    lambda value, *operands, **attrs: (value.shape, value.dtype),
    lambda value, *operands, **attrs: value,
    lambda node, grad, wanted: node.attrs["rule"](node, grad, wanted),
)
