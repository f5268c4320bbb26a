"""Paged attention without Triton: what describes a call, the choice of GPU tiles, and the CPU path."""
