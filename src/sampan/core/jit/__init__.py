"""`compile`, and its `static` functions: one run is a `trace`, which `guards` keep valid."""
