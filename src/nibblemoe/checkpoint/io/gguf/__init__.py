"""llama.cpp's files, presented as a checkpoint that transformers might have saved.

header         one file's metadata and list of tensors
architectures  llama.cpp's names for settings and tensors, in transformers' spelling
config         the configs that the metadata amounts to
blocks         a tensor's bytes as FP4 codes and scales, or as floating-point numbers
source         the file, or the parts of a split one
table          its tensors under transformers' names

`header`, `blocks` and `table` need the gguf package, so they are imported only once a file is opened.
"""
