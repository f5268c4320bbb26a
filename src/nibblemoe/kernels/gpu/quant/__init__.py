"""Quantising, dequantising, and the layouts of scales."""
