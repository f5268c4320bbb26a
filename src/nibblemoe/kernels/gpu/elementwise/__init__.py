"""Norms, RoPE and activations."""
