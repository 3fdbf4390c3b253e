"""A program as text."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping

from sampan.compiler.expressions import Buffer
from sampan.compiler.program import (
    CALLS,
    Nest,
    Pack,
    Product,
    Program,
    Repeat,
    Scatter,
    Slide,
    Start,
    Step,
    Wait,
)
from sampan.ir.node import Fusion
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.sizes import Shape


def summarise(step: Step) -> str:
    """What a step does, in a few words."""
    if isinstance(step, Nest):
        return f"{summarise_operations(step)} {_shape(step.shape)}"
    if isinstance(step, Product):
        batch, rows, columns = step.shape
        depth = step.left.layout.shape[2]
        text = f"matmul {_shape((rows, depth))} @ {_shape((depth, columns))}"
        text += "" if batch == 1 else f" x {batch}"
        return text + (f", then {summarise_operations(step.epilogue)}" if step.epilogue else "")
    if isinstance(step, Pack):
        return f"pack {_shape(step.matrix.layout.shape[1:])}"
    if isinstance(step, Scatter):
        return f"scatter{'-add' * step.add} {_shape(step.rows.layout.shape)}"
    if isinstance(step, Slide):
        operands = " ".join(_shape(operand.layout.shape) for operand in step.operands)
        method = f", in tiles of {_shape(step.tile)}" if step.tile else ""
        return f"{step.op} {operands} to {_shape(step.out.layout.shape)}{method}"
    if isinstance(step, Start):
        return f"start {step.call} {_shape(step.out.layout.shape)}"
    if isinstance(step, Wait):
        return f"wait for {step.start.call} {_shape(step.start.out.layout.shape)}"
    if isinstance(step, Repeat):
        split = f", on any of {step.rows.total} rows" if step.rows else ""
        return f"for {step.step.name} in range({step.length}){split}:"
    return f"argsort {_shape(step.values.layout.shape)}"


def list_program(program: Program, labels: Mapping[Step, str]) -> str:
    """One line a step: its label, what it does, and the memory that it reads and writes."""
    temporaries: dict[Buffer, str] = {}

    def names(buffers: list[Buffer]) -> str:
        roots = dict.fromkeys(buffer.root for buffer in buffers if buffer is not CALLS)
        return " ".join(
            x.external or temporaries.setdefault(x, f"t{len(temporaries)}") for x in roots
        )

    def lines(steps: list[Step], indent: str) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Repeat):
                yield indent + summarise(step)
                yield from lines(step.body, indent + "    ")
            else:
                memory = f"{names(step.reads)} -> {names(step.writes)}".strip()
                yield f"{indent}{labels[step]}: {summarise(step)}  [{memory}]"

    return "\n".join(lines(program.steps, ""))


def kernel_name(nest: Nest, text: str) -> str:
    """An identifier that tells what a nest does, and that a kernel of other text does not have."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return "_".join([*summarise_operations(nest).split()[:4], digest])


def _shape(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"


def summarise_operations(nest: Nest) -> str:
    """The reductions and costly operations of a nest, or else its cheap ones."""
    ops = [part.op for part in nest.parts if part.arguments]
    notable = [op for op in ops if op.fusion is Fusion.COSTLY or op is GATHER]
    notable += [store.reduction for store in nest.stores if store.reduction]
    return " ".join(dict.fromkeys(op.name for op in notable or ops)) or "copy"
