"""Low-rank updates, and the backward pass through frozen weights."""
