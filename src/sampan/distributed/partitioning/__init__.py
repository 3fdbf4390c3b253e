"""Model and hybrid parallelism."""
