"""Training and decoding with LoRA adapters."""
