"""GEMMs, with FP4 or 16-bit weights."""
