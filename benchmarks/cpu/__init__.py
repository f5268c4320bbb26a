"""The CPU kernel beside transformers and llama.cpp. See `__main__`."""
