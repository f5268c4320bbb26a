import os
import subprocess
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, check

pytest.importorskip("triton")

_KEYS = """
import sys
from nibblemoe.kernels.gpu.attention import wgmma as attention
from nibblemoe.kernels.gpu.gemm import gemv, mma, wgmma
from nibblemoe.kernels.gpu.runtime import launch

kernels = [gemv.direct_up, gemv.direct_down, gemv.sorted_gemv, mma.mma_gemm, wgmma.wgmma_gemm]
kernels.append(attention.wgmma_attention)
print(sorted(launch.cache_key(kernel) for kernel in kernels[:: int(sys.argv[1])]))
"""


def test_disk_cache_keys_do_not_depend_on_which_kernel_is_compiled_first():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", _KEYS, step], env=environment) for step in ("1", "-1")
    )
    assert forwards == backwards


def test_collected_launches_hold_none_of_their_memory():
    from nibblemoe.kernels.gpu.runtime import launch

    found, scratch = {}, [torch.zeros(4, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    launches = [launch.Launch(None, (1, 1, 1), 4, (each, 3, None), ()) for each in scratch]
    variants, alive = [each.variant() for each in launches[1:]], list(map(weakref.ref, scratch))
    with launch.collecting(found):
        launch.Launcher.run(SimpleNamespace(_run=(ran := []).extend), launches)
    del scratch, launches
    assert not ran
    assert [each.variant() for each in found.values()] == variants
    assert [each() for each in alive] == [None] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20, 300])
def test_the_driver_assembles_kernels_that_were_compiled_for_an_earlier_gpu(tokens, monkeypatch):
    """The way in which sm_110 runs under Triton 3.6."""
    from nibblemoe.kernels.gpu.runtime import launch

    def for_driver(each, gpu):
        return launch.compile_for_driver(
            each, replace(gpu, arch=min(gpu.arch, 89), pdl=False), f"sm_{min(gpu.arch, 89)}"
        )

    monkeypatch.setattr(launch, "compile_launch", for_driver)
    monkeypatch.setattr(launch.launcher(torch.cuda.current_device()), "binaries", {})
    monkeypatch.setattr(launch.launcher(torch.cuda.current_device()), "recordings", {})
    shape = Shape(192, 320, 8, 2)
    check(arguments(shape), batch(shape, tokens, "cuda"), portable=True)


@pytest.mark.gpu
def test_a_call_that_passes_one_tensor_twice_leaves_later_calls_right(monkeypatch):
    from nibblemoe.kernels.gpu.runtime import launch

    monkeypatch.setattr(launch.launcher(torch.cuda.current_device()), "recordings", {})
    shape = Shape(32, 64, 32, 32)
    given, (x, ids, weights) = arguments(shape), batch(shape, 3, "cuda")
    check(given, (x, ids, x))
    check(given, (x, ids, weights.to(x.dtype)))


def test_a_recording_puts_in_new_addresses_and_keeps_scratch_apart():
    from nibblemoe.kernels.gpu.runtime.recording import Recording

    ran, old, new = [], [torch.zeros(2), None, torch.zeros(3)], [torch.zeros(2), None, torch.zeros(3)]
    binary = SimpleNamespace(function="f", packed_metadata="m", run=lambda *given: ran.append(given))
    large, small = torch.zeros(1000), torch.zeros(1)
    calls = [(binary, (1, 2, 3), (old[2], large, 7, None)), (binary, (4, 5, 6), (large, small, old[0]))]
    Recording(old, calls).run(new, 99)
    scratch = ran[0][10]
    assert ran == [
        (1, 2, 3, 99, "f", "m", None, None, None, new[2].data_ptr(), scratch, 7, None),
        (4, 5, 6, 99, "f", "m", None, None, None, scratch, scratch + 4096, new[0].data_ptr()),
    ]
