"""Chains of operators that lose digits or overflow, as one operator that does not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sampan.formats.onnx.graph import Operation


def stabilised(operations: Sequence[Operation]) -> list[Operation]:
    """Log(ReduceSum(Exp(x))) is ReduceLogSumExp(x). The inner two stay, for their other readers."""
    makers = {name: operation for operation in operations for name in operation.outputs}

    def maker(operation: Operation, kind: str) -> Operation | None:
        found = makers.get(operation.inputs[0]) if operation.inputs else None
        return found if found and found.type == kind else None

    def rewritten(log: Operation) -> Operation:
        total = maker(log, "ReduceSum") if log.type == "Log" else None
        if total is None or (powers := maker(total, "Exp")) is None:
            return log
        inputs = (*powers.inputs, *total.inputs[1:])
        return replace(log, type="ReduceLogSumExp", inputs=inputs, attributes=total.attributes)

    return list(map(rewritten, operations))
