"""The kernels of ``backend="triton"``, for NVIDIA and AMD GPUs. They need no CUDA toolkit."""
