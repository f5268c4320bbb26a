"""Sends CPU models through the GPU's decoders, in Triton's interpreter. A fused step is run again, and not replayed."""

from dataclasses import replace

import torch
import triton.language as tl

from nibblemoe.generation import graph, loop
from nibblemoe.generation.fused import gpu as fused
from nibblemoe.integrations.transformers import paths
from nibblemoe.kernels.gpu.decode import gemv, rows
from nibblemoe.kernels.gpu.elementwise import activation
from nibblemoe.kernels.gpu.runtime import launch
from tests.kernels.gpu import emulation


class _Launcher(emulation.Interpreter):
    gpu = replace(emulation.Interpreter.gpu, num_sms=2)

    def run(self, launches):
        super().run([each for each in launches if each is not None])


def _multiply(gpu, given, residual, finished, layers):
    """The GEMV is Gluon, which the interpreter cannot run."""
    finished = torch.empty_like(given.x) if finished is None else finished
    _Launcher().run([rows.finish(given, residual, finished)])
    for layer, out in layers:
        out.copy_(torch.nn.functional.linear(finished, layer.weights, layer.bias))


def interpret(monkeypatch):
    record = graph.capture
    emulation.mend_masks(monkeypatch)
    monkeypatch.setattr(launch, "launcher", lambda index: _Launcher())
    monkeypatch.setattr(gemv, "multiply", _multiply)
    monkeypatch.setattr(activation, "sigmoid", lambda x, slope: 1 / (1 + tl.exp(-slope * x)))
    monkeypatch.setattr(rows, "cos_and_sin", lambda angle: (tl.cos(angle), tl.sin(angle)))
    monkeypatch.setattr(tl.constexpr, "__getattr__", lambda self, name: getattr(self.value, name), raising=False)
    monkeypatch.setattr(paths, "may_be_fast", lambda model: True)
    monkeypatch.setattr(loop, "_choose_on_cpu", loop._choose_on_gpu)
    monkeypatch.setattr(fused.GpuDecoder, "compile_for", lambda *_: None)
    monkeypatch.setattr(graph, "capture", lambda step, device, fused=None: step if fused else record(step, device))
