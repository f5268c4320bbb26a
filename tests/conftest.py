import os
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from nibblemoe.kernels.cpu import choice
from nibblemoe.kernels.cpu.instructions import INSTRUCTION_SETS
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import override, tuned

pytest.register_assert_rewrite("tests.builders")
os.environ[tuned.FOLDER_VARIABLE] = os.devnull  # the developer's own tuned plans stay out


def direct(layer, tokens, top_k, gpu, fp16):
    if top_k > rules.DIRECT_WARPS:
        pytest.skip("the direct plan takes no such k")
    return rules.direct(layer, tokens, top_k, gpu)


FORCED = {
    "direct": direct,
    "gemv": lambda layer, tokens, top_k, gpu, fp16: rules.gemv(layer, tokens, top_k, gpu),
    "wgmma": rules.gemm,
    "mma": lambda layer, tokens, top_k, gpu, fp16: rules.gemm(replace(layer, portable=True), tokens, top_k, gpu, fp16),
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_compile_check.py")  # the longest, or one worker would end alone
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def force():
    """`override`, until the test ends."""
    with ExitStack() as stack:
        yield lambda **chosen: stack.enter_context(override(**chosen))


def can_run(name):
    """Whether this processor has what the switch's value `name` needs."""
    from nibblemoe.kernels.cpu.jit import processor_features

    return name == choice.PLAIN or INSTRUCTION_SETS[name].features <= processor_features()


def force_cpu_kernel(name, monkeypatch):
    if not can_run(name):
        pytest.skip(f"needs a processor with {name}")
    monkeypatch.setenv(choice.SWITCH, name)
    return "cpu"


@pytest.fixture(params=[*choice.NAMES, pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    """A device. On the CPU, each instruction set in turn; on the GPU, the kernels that the rules choose."""
    return "cuda" if request.param == "cuda" else force_cpu_kernel(request.param, monkeypatch)


@pytest.fixture(params=[*choice.NAMES, *(pytest.param(name, marks=pytest.mark.gpu) for name in FORCED)])
def backend(request, monkeypatch, force):
    """As `target`, but on the GPU every call takes one family of kernels whatever its size."""
    if request.param in choice.NAMES:
        return force_cpu_kernel(request.param, monkeypatch)
    if request.param == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    force(experts=FORCED[request.param])
    return "cuda"


@pytest.fixture(params=list(INSTRUCTION_SETS))
def instructions(request, monkeypatch):
    """Each of the CPU's instruction sets in turn."""
    force_cpu_kernel(request.param, monkeypatch)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
