"""LoRA on a loaded model, through PEFT. Only `guards` can be imported without it.

guards    errors where PEFT alone would pass over packed experts, or over tensors
wrapper   the layer that PEFT puts around packed experts
prepare   `prepare_lora`, and in `loss` the leaner loss that it gives a model
load      `load_model(adapter=...)`
"""
