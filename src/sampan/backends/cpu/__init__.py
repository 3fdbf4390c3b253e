"""The CPU: generated vector C, built by the system's compiler and run on one thread pool."""
