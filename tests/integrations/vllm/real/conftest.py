import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.integrations.vllm.real.engine")

# All of this must precede vLLM's import. The processes of other ranks inherit it.
_home = tempfile.TemporaryDirectory(prefix="nibblemoe-vllm-")
sys.path.append(str(Path(__file__).with_name("plugins")))
os.environ.update(
    NIBBLEMOE_VLLM="1",
    NIBBLEMOE_VLLM_PRECISION="",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",  # or vLLM finds its address by aiming a socket at a public one
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    VLLM_CACHE_ROOT=_home.name,
    VLLM_CONFIG_ROOT=_home.name,
    OMP_NUM_THREADS="1",
)

from tests.integrations.vllm.real import engine  # noqa: E402


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    """This process is a world of one."""
    engine.join(0, 1, tmp_path_factory.mktemp("world") / "store")


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """Calls a function of `engine` in two processes that form a world, and returns each one's result."""
    store, spawn = tmp_path_factory.mktemp("world") / "store", multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn, engine.join, (rank, 2, store)) for rank in range(2)]

    def run(function, *arguments, **keywords):
        calls = [pool.submit(function, *arguments, **keywords) for pool in pools]
        return [call.result() for call in calls]

    yield run
    for pool in pools:
        pool.shutdown()
