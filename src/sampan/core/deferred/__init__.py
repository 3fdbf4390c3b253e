"""Deferred execution: Python always runs, and the arithmetic waits until a value is needed.

This package lies beneath tensors, and knows only nodes. A recorded call is one of the `entries` on
a thread's `tape`, and `backward` adds those for gradients. In a flush, `listing` finds the entries
behind the values that are still referenced and traces them, and `programs` runs the result.
"""
