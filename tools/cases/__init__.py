"""The kernels beside the fused layer, a module for each family: `launches(gpu, everything)` lists what to compile."""
