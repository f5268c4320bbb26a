import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

_KEYS = """
import sys
from nibblemoe.kernels.gpu.gemm import gemv, mma, wgmma
from nibblemoe.kernels.gpu.runtime import launch

kernels = [gemv.direct_up, gemv.direct_down, gemv.sorted_gemv, mma.mma_gemm, wgmma.wgmma_gemm]
print(sorted(launch.cache_key(kernel) for kernel in kernels[:: int(sys.argv[1])]))
"""


def test_disk_cache_keys_do_not_depend_on_which_kernel_is_compiled_first():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", _KEYS, step], env=environment) for step in ("1", "-1")
    )
    assert forwards == backwards
