"""The NVFP4 mixture-of-experts runner of the CuTeDSL stack for DeepSeek-V4. Its weights have K first."""
