"""Triton and Gluon kernels: runtime, elementwise, quant, gemm, moe, attention. Each imports only those before it."""
