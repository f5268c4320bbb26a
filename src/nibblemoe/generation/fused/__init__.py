"""The fused decoder on a GPU: `blocks` runs a description's kernels, over a `cache`, for the `decoder`."""
