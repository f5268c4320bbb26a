"""A decoder block's kernels besides the FP4 GEMMs. `launches` makes their `jobs`, and Numba compiles the rest.

Activations are float32. In a bfloat16 model, those that a GEMM reads are rounded to bfloat16, as its own code does.
"""
