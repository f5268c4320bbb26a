import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from nibblemoe.integrations.transformers import graph


class _NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        gives_number = torch.Tag.data_dependent_output in op.tags
        masked = op is torch.ops.aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        if gives_number or masked or op is torch.ops.aten.nonzero.default:
            raise graph.NotCapturable(f"{op} waits")
        return op(*args, **(kwargs or {}))


@pytest.fixture
def traced_graphs(monkeypatch):
    """Stands a trace on the CPU in for a CUDA graph: it too replays the recorded operations, and no Python."""
    monkeypatch.setattr(graph, "_one_gpu", lambda model: model.device)
    monkeypatch.setattr(graph, "_refusing_to_wait", _NoWaiting)
    monkeypatch.setattr(graph, "_capture", lambda step, device: make_fx(lambda: step())())
