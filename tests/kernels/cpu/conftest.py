import pytest
import torch

from nibblemoe.kernels.cpu.instructions import INSTRUCTION_SETS
from tests.conftest import force_cpu_kernel


@pytest.fixture(params=list(INSTRUCTION_SETS))
def instructions(request, monkeypatch):
    force_cpu_kernel(request.param, monkeypatch)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
