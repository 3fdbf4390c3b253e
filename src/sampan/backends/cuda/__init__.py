"""The CUDA backend, on NVIDIA's Python bindings."""
