"""Deferred execution: Python always runs, and the arithmetic waits until a value is needed.

`calls` turns a public call into one entry, and `tape` holds a thread's pending work. `listing`
finds the entries behind some values and traces them, and `programs` runs the result.
"""
