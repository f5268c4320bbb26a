"""The look-up against a plain LRU cache, on a GPU and in Triton's interpreter."""

import os
import random
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")

from nibblemoe.kernels.gpu.moe import cache  # noqa: E402
from nibblemoe.kernels.gpu.runtime import launch  # noqa: E402
from tests.kernels.gpu import emulation  # noqa: E402

INTERPRETED = triton.knobs.runtime.interpret


@pytest.mark.parametrize("device", ["cpu"] if INTERPRETED else [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("layers", "experts", "slots", "most"), [(5, 6, 13, 4), (1, 3, 3, 9), (8, 200, 1100, 300)])
def test_slots_hold_what_was_used_last(layers, experts, slots, most, device, monkeypatch):
    emulation.mend_masks(monkeypatch)
    runner, draw = emulation.Interpreter() if INTERPRETED else launch.launcher(0), random.Random(0)
    with torch.device(device):
        host = [torch.randint(1 << 30, (layers, experts, words), dtype=torch.int32) for words in (2052, 4)]
        pool = tuple(each.new_zeros((slots, each.shape[2])) for each in host)
        tables = cache.Tables(
            torch.full((layers, experts), -1, dtype=torch.int32), torch.full((slots,), -1, dtype=torch.int32),
            torch.zeros(slots, dtype=torch.int64), torch.zeros(4, dtype=torch.int64),
            torch.zeros(2 * experts + 1, dtype=torch.int32),
        )  # fmt: skip
    used, counts = {}, [0, 0, 0, 0]  # by expert on the card, the last look-up that wanted it
    for now in range(1, 4 if INTERPRETED and most > 100 else 25):
        layer, ids = draw.randrange(layers), [draw.randint(-1, experts) for _ in range(draw.randint(1, most))]
        sources = tuple(each[layer].clone() for each in host)
        runner.run(cache.fetch(runner.gpu, torch.tensor(ids, device=device), layer, tables, sources, pool))
        wanted = [layer * experts + each for each in ids if 0 <= each < experts]
        absent, held = [each for each in wanted if each not in used], tables.owners[tables.owners >= 0].long()
        counts = [now, counts[1] + len(wanted), counts[2] + len(absent), counts[3] + len(set(absent))]
        used |= dict.fromkeys(wanted, now)
        evicted = [used.pop(each) for each in used.keys() - set(held.tolist())]
        assert now not in evicted
        assert slots > 1024 or max(evicted, default=0) <= min(used.values(), default=0)  # exact with a lane for each
        assert tables.counts.tolist() == counts
        places = tables.slot_of.flatten()
        assert (places >= 0).sum() == len(held) == len(used)
        for weights, slotted in zip(host, pool, strict=True):
            assert torch.equal(slotted[places[held]], weights.flatten(0, 1)[held])


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "used_last"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout
