"""Whole training steps in Sampan, PyTorch and JAX, side by side: `python -m benchmarks --help`.

`workloads` says what is run, `contenders` how each framework runs it, and `method` how it is timed.
"""
