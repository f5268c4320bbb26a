"""Imported only by the process that the ranks are forked from, to do once what each would spend seconds on."""

import os

import torch

import nibblemoe as nm
from tests.checkpoint.builders import MODELS

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork, and nor do threads
torch.set_num_threads(1)
nm.load_model(MODELS / "ct_nvfp4_qwen3_moe").generate(torch.tensor([[1]]), max_new_tokens=1)
