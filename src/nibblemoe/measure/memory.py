"""The most memory that this process has held."""

import re
import sys
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")


def peak_host_bytes() -> int | None:
    """Resident memory, where the system counts it. Linux's `getrusage` may give the parent's peak instead."""
    if _STATUS.exists() and (match := re.search(r"VmHWM:\s+(\d+) kB", _STATUS.read_text())):
        return 1024 * int(match[1])
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_gpu_bytes(device: torch.device) -> int | None:
    """What PyTorch's tensors took of `device`, if it is a GPU."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
