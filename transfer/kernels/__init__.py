"""The C and CUDA kernels that run a plan."""
