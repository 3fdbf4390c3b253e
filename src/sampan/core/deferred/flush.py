"""Running a tape: which values it computes, what it may overwrite, and what it must keep."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from sampan import interrupts
from sampan.core.deferred import backward, programs
from sampan.core.deferred.entries import (
    Family,
    Site,
)
from sampan.core.deferred.listing import Found, Listing
from sampan.core.deferred.programs import Program
from sampan.core.deferred.survivors import Survivors, release_dependents
from sampan.ir.external import WAIT
from sampan.ir.node import Contents, Node, is_dense, mode

if TYPE_CHECKING:
    from sampan.backends.interface import Executable
    from sampan.core.deferred.tape import Tape
    from sampan.core.storage import Storage

Prepared: TypeAlias = "tuple[Found[Program], Executable]"


class Cause(enum.StrEnum):
    """Why a tape is cut. Other layers give reasons of their own."""

    READ = "a read"
    STEP = "an optimizer's step"
    CALL = "a compiled call"
    FORWARD = "a new forward pass"
    BOUND = "its length"
    ROUNDING = "a change of precision"
    SHARED = "a write to shared memory"
    PART = "a small part of a large tensor"


class Cut(NamedTuple):
    cause: str
    site: Site
    first: Family | None  # of the tape's calls


class Flush:
    """One flush. Within a compiled call it is not final, and overwrites nothing."""

    def __init__(
        self, tape: Tape, cause: str, wanted: Sequence[Node], is_final: bool = False
    ) -> None:
        self._tape = tape
        self._cause = cause
        self._wanted = wanted
        self._is_final = is_final or not tape.steps_open
        self._storages = tape.pending()
        self._fresh: dict[Node, Any] = {}  # the nodes that get new memory
        self._updated: list[Storage] = []  # those that the program writes in place
        for storage in self._storages:
            node = storage.node
            if node.entry is None:
                continue
            if storage.committed is None or storage.is_borrowed or not self._is_final:
                self._fresh[node] = None
            else:
                self._updated.append(storage)
        updates = [storage.node for storage in self._updated]
        self._fresh |= dict.fromkeys(x for x in wanted if x.entry is not None)
        self._awaiting = self._find_awaiting([*self._fresh, *updates, *tape.histories()])
        self._cut = Cut(cause, Site.here(), tape.first)
        self._foreseen = None
        if self._awaiting and cause is Cause.READ and tape.may_foresee():
            self._foreseen = backward.foresee(tape, self._cut, self._awaiting)
            self._fresh |= dict.fromkeys(backward.nodes_in(self._foreseen and self._foreseen[1]))
        if self._awaiting or not self._is_final:  # an external call cannot be made again
            self._fresh |= dict.fromkeys(x for x in tape.effects if x.op is WAIT)
        self._updates = updates
        self.listing = Listing([*self._fresh, *updates, *tape.effects])

    def prepare(self) -> Prepared:
        listing = self.listing
        written = [listing.position_of(x.committed, x.node) for x in self._updated]
        return self._tape.programs.prepare(
            listing, len(self._fresh), written, len(self._tape.steps)
        )

    def run(self) -> list[Contents]:
        listing = self.listing
        prepared = self.prepare() if listing.entries else None
        if self._awaiting:
            computed = {*self._fresh, *self._updates}.difference(self._awaiting)
            survivors = Survivors(self._awaiting, self._cut, computed)
            if self._foreseen:
                survivors.foreseen = weakref.ref(self._foreseen[0]), self._foreseen[1]
        listing.arrays = [x if is_dense(x) else x.copy() for x in listing.arrays]
        if self._is_final:
            self._spare_old_values()
        with interrupts.held():
            if prepared:
                values = self._run_program(prepared)
                self._fresh = dict(zip(self._fresh, values, strict=True))
                self._note_usage(*prepared)
            return self._commit()

    def _run_program(self, prepared: Prepared) -> Sequence[Contents]:
        """A signal's handler may use tensors meanwhile. It records nothing and commits nothing."""
        tape, before = self._tape, (mode.eager, mode.compiles_anyway)
        mode.eager, mode.compiles_anyway = True, False
        tape.steps_open += 1
        try:
            return tape.programs.run(self.listing, *prepared)
        finally:
            mode.eager, mode.compiles_anyway = before
            tape.steps_open -= 1

    def _find_awaiting(self, nodes: list[Node]) -> list[Node]:
        nodes = [x for x in nodes if x.requires_grad and x.entry and not x.entry.released]
        if nodes:
            self._tape.released += release_dependents(nodes)
        return [x for x in dict.fromkeys(nodes) if not x.entry.released]

    def _spare_old_values(self) -> None:
        olds = {
            x.kept.memory: x.committed for x in self._storages if x.kept and x.kept.memory.is_read
        }
        arrays = self.listing.arrays
        for node in self.listing.inputs if olds else ():
            if node.memory in olds and node.value is not olds[node.memory]:  # a view of it
                position = self.listing.position_of(node.value, node)
                arrays[position] = arrays[position].copy()
        self._tape.spare(olds, is_running=True)

    def _note_usage(self, found: Found[Program], executable: Executable) -> None:
        usage = programs.usage_of(found, self.listing)
        usage.cuts[self._cause, self._cut.site] += 1
        if executable is found.specialization.made.compiled:
            usage.compiled += 1
        else:
            usage.on_numpy += 1
        oldest = self.listing.entries[0]
        usage.repeated += bool(oldest.survivors) and oldest.serial < self._tape.first_serial

    def _commit(self) -> list[Contents]:
        tape, values, awaiting = self._tape, self._fresh, set(self._awaiting)
        for storage, node in zip(self._updated, self._updates, strict=True):
            values[node] = storage.committed
        wanted = [values.get(x, x.value) for x in self._wanted]
        for node, value in values.items():
            if tape.origins is not None and node.op is not WAIT:
                tape.origins[id(value)] = node, value
            elif node not in awaiting:
                node.released = node.requires_grad
                node.value, node.entry, node.inputs = value, None, ()
        for storage in self._storages:
            if storage.tape is tape:
                storage.settle(values.get(storage.node, storage.node.value), self._is_final)
        tape.flushes += 1
        if not self._is_final:
            tape.restart()
            return wanted
        for entry in tape.released:  # a tensor may go on using its view's node
            if not (entry.call.has_views or any(x.is_needed() for x in entry.survivors)):
                entry.inputs = ()
        tape.clear()
        return wanted
