"""Custom ops: argument checks, fake kernels, and the choice between the CPU and the GPU."""
