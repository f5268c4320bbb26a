"""Whole models on one GPU, through `model.generate`, beside vLLM and transformers in bfloat16."""
