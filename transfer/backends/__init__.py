"""What runs a plan: the host kernel, CUDA, and NIXL."""
