from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nibblemoe.generation.graph import NotCapturable, NoWaiting, capture, one_gpu

WAITS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: 1 if x[0] > 0 else 2,
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: torch.where(x > 1),
    "unique": lambda x: x.unique(),
    "read by a mask": lambda x: x[x > 1],
    "write by a mask": lambda x: x.index_put_((x > 1,), x[0].clone()),
    "list of indices": lambda x: x[[0, 2]],
    "constant": lambda x: torch.tensor(0.0, device=x.device),
    "to another device": lambda x: x.to("cpu" if x.is_cuda else "meta"),
    "from the host": lambda x: torch.empty(4, device="cuda" if x.is_cuda else "meta").copy_(torch.zeros(4)),
}


@pytest.mark.parametrize("name", WAITS)
def test_what_would_wait_is_refused(name, device):
    x = torch.arange(4.0, device=device)
    with pytest.raises(NotCapturable, match="waits for the GPU"), NoWaiting():
        WAITS[name](x)


def test_other_work_passes_and_so_does_another_threads_waiting(device):
    x = torch.arange(4.0, device=device)
    with ThreadPoolExecutor(1) as pool, NoWaiting():
        y = x[x.argsort(descending=True)].half().where(x > 0, 7).repeat_interleave(2)
        assert pool.submit(lambda: x.sum().item()).result() == 6
    assert y.tolist() == [7, 7, 2, 2, 1, 1, 0, 0]


def test_a_model_that_is_not_on_one_gpu_is_refused():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1, device="meta"))
    for part, where in (model[0], "on cpu,"), (model, "on cpu and meta,"):
        with pytest.raises(NotCapturable, match=where):
            one_gpu(part)


@pytest.mark.gpu
def test_a_copy_that_only_the_capture_sees_is_refused_and_the_next_capture_works():
    """As inside `torch._grouped_mm`, where it has no kernel of its own."""
    x = torch.ones(4, device="cuda")
    with pytest.raises(NotCapturable, match="copies to or from the host"):
        capture(lambda: (x + 1).cpu(), x.device)
    replay = capture(lambda: x + 1, x.device)
    x.fill_(2)
    assert replay().tolist() == [3] * 4
