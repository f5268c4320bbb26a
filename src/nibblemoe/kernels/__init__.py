"""The code that computes, and the weight layouts that it reads. Only `kernels.gpu` imports Triton."""
