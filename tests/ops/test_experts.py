"""The custom op under torch.compile and CUDA graphs, and how often it compiles."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nibblemoe import Fp4Experts
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, on, same_bits

SHAPE = Shape(96, 160, 16, 4)


@pytest.fixture
def layer(device):
    return Fp4Experts(**on(device, arguments(SHAPE)))


@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_opcheck(layer, tokens):
    x, ids, weights = batch(SHAPE, tokens, layer.device)
    given = x.T.contiguous().T, ids, weights, *layer._up.packed, *layer._down.packed, layer._spec_text
    assert set(torch.library.opcheck(torch.ops.nibblemoe.fp4_experts.default, given).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_batch(layer):
    def doubled(x, ids, weights):
        return layer(x, ids, weights) * 2

    torch.compiler.reset()
    compiled = torch.compile(doubled, fullgraph=True, dynamic=True)
    for tokens in 2, 7, 33:
        call = batch(SHAPE, tokens, layer.device)
        with torch.compiler.set_stance("default" if tokens == 2 else "fail_on_recompile"):
            assert same_bits(compiled(*call), doubled(*call))


def test_compiles_inside_a_model_whose_parameters_want_gradients():
    layer, before = Fp4Experts(**arguments(SHAPE)), torch.nn.Linear(96, 96)
    x, ids, weights = batch(SHAPE, 5, dtype=torch.float32)
    compiled = torch.compile(lambda x: layer(before(x), ids, weights), fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(x).detach(), layer(before(x), ids, weights).detach())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 300])
def test_graph_replay_follows_new_tokens_and_routing(tokens):
    layer = Fp4Experts(**on("cuda", arguments(SHAPE)))
    static = batch(SHAPE, tokens, "cuda")
    layer(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which waiting for the device would be an error
        out = layer(layer(*static), *static[1:])
    layer(*batch(SHAPE, 4096, "cuda"))
    for seed in 1, 2, 3:
        x, ids, weights = batch(SHAPE, tokens, "cuda", seed=seed)
        ids = [ids, ids - 8, ids % 2][seed - 1]
        for target, source in zip(static, (x, ids, weights), strict=True):
            target.copy_(source)
        graph.replay()
        assert same_bits(out, layer(layer(x, ids, weights), ids, weights))


_EVERY_BATCH = """
import sys, torch, triton, nibblemoe
from nibblemoe.measure.inputs import Shape, random_calls, random_weights

hits = []
triton.knobs.compilation.listener = lambda **event: hits.append(event["cache_hit"])
shape = Shape(96, 160, 64, 4)
layer = nibblemoe.Fp4Experts(**random_weights(shape, "cuda").arguments())
if "warmup" in sys.argv:
    layer.warmup(512, 4)
warmed = len(hits)
x, ids, weights = random_calls(shape, 512, device="cuda")[0]
for tokens in range(1, 513):
    layer(x[:tokens], ids[:tokens], weights[:tokens])
torch.cuda.synchronize()
print(hits.count(False), len(hits) - warmed)
"""


@pytest.mark.gpu
def test_warmup_compiles_all_that_is_needed_and_a_second_process_compiles_nothing(tmp_path):
    """From an empty cache, and with no CUDA toolkit on the path."""
    path = [folder for folder in os.environ["PATH"].split(os.pathsep) if not Path(folder, "nvcc").exists()]
    environment = os.environ | {
        "TRITON_CACHE_DIR": str(tmp_path),
        "PATH": os.pathsep.join(path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def compiled_and_loaded_later(*flags):
        done = subprocess.run(
            [sys.executable, "-c", _EVERY_BATCH, *flags], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return tuple(map(int, done.stdout.split()))

    compiled, loaded_later = compiled_and_loaded_later("warmup")
    assert compiled > 0
    assert loaded_later == 0
    compiled, loaded_later = compiled_and_loaded_later()
    assert compiled == 0
    assert 0 < loaded_later <= 20
