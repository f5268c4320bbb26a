import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def compile_whole(device):
    """Inductor needs a C++ compiler and many seconds for a CPU graph."""
    return lambda function: torch.compile(
        function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
