"""Deferred execution: Python always runs, and the arithmetic waits until a value is needed.

`calls` turns a public call into one of the `entries`, `backward` and `loops` do that for gradients
and scans, and `tape` holds a thread's pending work. In a `flush`, `listing` finds the entries
behind the values that are still referenced and traces them, and `programs` runs the result.
"""
