"""What OpenCL and CUDA share: kernels, launch schedules, memory and eager operations."""
