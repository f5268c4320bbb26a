"""A decoder's own kernels, around the experts'. Each loads what it can before it waits for its predecessor."""
