"""Other libraries' kernels, driven as vLLM drives them, without installing vLLM.

A peer is built from a shape and its weights. `bind(call, ranks)` does what an engine does outside the layer, such as
choosing a tile or padding the hidden size, and returns the function to time. With `ranks` above 1 the peer is given
global expert ids and an expert map.
"""

import os
import sys
from pathlib import Path

WHEELS = {"vllm": "0.33.0", "humming-kernels": "0.1.19"}
FOLDER = Path(os.environ.get("NIBBLEMOE_PEERS") or Path(__file__).parents[2] / ".peers").absolute()
VLLM_LIBRARY = "_moe_C_stable_libtorch.abi3.so"
FLASHINFER, FLASHINFER_LIBRARY = "0.7.8.post1", "flashinfer_moe.so"


def require(name: str) -> Path:
    """The path of a fetched file or package. Packages can be imported afterwards."""
    path = FOLDER / name
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing; run `make {'flashinfer' if name == FLASHINFER_LIBRARY else 'peers'}`"
        )
    if str(FOLDER) not in sys.path:
        sys.path.insert(0, str(FOLDER))
    return path
