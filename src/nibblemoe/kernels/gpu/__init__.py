"""Triton and Gluon kernels. `experts` strings them together into a layer."""
