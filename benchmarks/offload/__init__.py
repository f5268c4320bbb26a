"""Experts in host memory, through `model.generate`."""
