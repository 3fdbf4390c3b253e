"""Programs in which an example's result does not depend on the others in its batch."""

from __future__ import annotations

from contextlib import AbstractContextManager

from sampan.ir.node import mode


def batch_invariant() -> AbstractContextManager[None]:
    """Within this, compiled products on the CPU round a row the same way in a batch of any size.

    Otherwise products of up to eight rows take a quicker method, which sums in another order.
    It holds for this thread. A compiled function keeps a program for each choice.
    """
    return mode.using(batch_invariant=True)
