"""A LoRA adapter as PEFT saves it. It is read without PEFT or a model.

settings   adapter_config.json
files      the folder, and its tensors sorted by the module that each is for
experts    those of a layer's routed experts, from any layout to one `LowRank` for each GEMM
"""

from nibblemoe.checkpoint.adapter.files import Adapter

__all__ = ["Adapter"]
