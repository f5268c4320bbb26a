"""Compiling and launching kernels, and the device functions that all kinds of them share."""
