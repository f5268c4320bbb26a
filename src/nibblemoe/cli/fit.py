"""What to tell someone whose model is too large for their card."""

import torch
from rich.filesize import decimal

from nibblemoe.checkpoint.io import open_tensors
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.report import Memory
from nibblemoe.formats import NVFP4
from nibblemoe.integrations.transformers.offload import free_bytes

_SHRINKS = {"fp8": 2, "nvfp4": 3.5}  # 16-bit dense layers, at best


def what_would_fit(config: ModelConfig, device: torch.device, offloaded: bool, dense: str | None) -> str:
    from nibblemoe.integrations.transformers.survey import survey_model

    quantize = None if config.quantization.method else NVFP4
    memory = survey_model(config, open_tensors(config.source), quantize)[1]
    return f"{config.source.name} does not fit {device}: {advice(memory, free_bytes(device), offloaded, dense)}"


def advice(memory: Memory, free: int, offloaded: bool, dense: str | None) -> str:
    rest, host, ways = memory.offloaded_on_gpu, decimal(memory.offloaded_on_host), []
    if rest < free:
        moved = f"--experts-device cpu needs {decimal(rest)} there and {host} of host memory"
        ways.append("a smaller --expert-cache may fit" if offloaded else moved)
    elif smaller := [name for name, by in _SHRINKS.items() if rest / by < free and by > _SHRINKS.get(dense or "", 1)]:
        ways.append(f"{'--experts-device cpu with ' * (not offloaded)}--dense {smaller[0]} may fit")
    state = f"its weights need {decimal(rest if offloaded else memory.on_gpu)} there, and {decimal(free)} are free"
    return "; ".join([state, *ways, f"--device cpu needs {decimal(memory.on_cpu)} of host memory"])
