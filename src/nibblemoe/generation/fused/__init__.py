"""The fused `decoder` runs a description's `blocks` over a `cache`, with the kernels of the `gpu` or the `cpu`."""
