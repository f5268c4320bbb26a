import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nibblemoe.generation import graph
from nibblemoe.integrations.transformers import paths


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, (args, kwargs or {}), result))
        return result


def _record(step, device):
    step()
    with _Recording() as recording:
        logits = step()

    def replay():
        fresh = {}
        for op, arguments, result in recording.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(op(*args, **kwargs)), strict=True))
        return fresh[id(logits)]

    return replay


@pytest.fixture
def traced_graphs(monkeypatch):
    """Stands a recording on the CPU in for a CUDA graph: it too replays the operations, and no Python."""
    monkeypatch.setattr(graph, "one_gpu", lambda model: model.device)
    monkeypatch.setattr(paths, "on_cpu", lambda model: False)
    monkeypatch.setattr(graph, "capture", _record)


@pytest.fixture
def interpreted(traced_graphs, monkeypatch):
    from tests.integrations.transformers.interpreter import interpret

    interpret(monkeypatch)
