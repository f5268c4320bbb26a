"""Which kernels run a call, and with which tiles. Nothing here needs Triton or a GPU."""
