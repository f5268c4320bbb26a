"""Each token's experts and their weights, as `reference.route` gives them. NaN counts as inf."""

import numpy as np

from nibblemoe.kernels.cpu.decode.jobs import Choice
from nibblemoe.kernels.cpu.decode.values import exp, read, sigmoid
from nibblemoe.kernels.cpu.jit import at, inner, present, take_task
from nibblemoe.kernels.cpu.jobs import THREAD_FLOATS, Floats

_INF, _OUT = np.float32(np.inf), np.float32(np.nan)  # a key that is out compares above none


def choose(thread: int, end: int, address: list[Choice]) -> None:
    job = address[0]
    scores = at(job.scratch, thread * THREAD_FLOATS)
    while True:
        task = take_task(address)
        if task >= job.tasks:
            return
        for row in range(task * job.rows // job.tasks, (task + 1) * job.rows // job.tasks):
            logits, keys = at(job.logits, row * job.experts), at(scores, job.experts)
            ids, weights = at(job.ids, row * job.top_k), at(job.weights, row * job.top_k)
            _score(job, logits, scores)
            for i in range(job.experts):
                key = scores[i] if job.top_groups < job.groups else logits[i]
                key = scores[i] + read(job.bias, i) if present(job.bias.address) else key
                keys[i] = key if key == key else _INF
            if job.top_groups < job.groups:
                _drop_groups(job, keys, at(keys, job.experts))
            total = np.float32(1e-20)
            for slot in range(job.top_k):
                if not job.given:
                    ids[slot] = _take_best(keys, job.experts)
                weights[slot] = scores[ids[slot]] if ids[slot] >= 0 and ids[slot] < job.experts else np.float32(0)
                total += weights[slot]
            for slot in range(job.top_k):
                weights[slot] = (weights[slot] / total if job.renormalize else weights[slot]) * np.float32(job.scale)


@inner
def _score(job: Choice, logits: Floats, scores: Floats) -> None:
    if job.sigmoid:
        for i in range(job.experts):
            scores[i] = sigmoid(logits[i])
        return
    largest, total = -_INF, np.float32(0)
    for i in range(job.experts):
        largest = max(largest, logits[i])
    for i in range(job.experts):
        scores[i] = exp(logits[i] - largest)
    for i in range(job.experts):
        total += scores[i]
    for i in range(job.experts):
        scores[i] /= total


@inner
def _drop_groups(job: Choice, keys: Floats, merits: Floats) -> None:
    """All but those whose two best keys have the largest sums."""
    size = job.experts // job.groups
    for group in range(job.groups):
        best = second = -_INF
        for i in range(group * size, (group + 1) * size):
            best, second = max(best, keys[i]), max(second, min(best, keys[i]))
        merits[group] = best + second if best < _INF else _INF
    for _ in range(job.top_groups):
        _take_best(merits, job.groups)
    for i in range(job.experts):
        if merits[i // size] == merits[i // size]:
            keys[i] = _OUT


@inner
def _take_best(keys: Floats, size: int) -> int:
    """The first of the largest, which is then out. There must be one that is not out yet."""
    place, best = 0, -_INF
    for i in range(size - 1, -1, -1):
        if keys[i] >= best:
            place, best = i, keys[i]
    keys[place] = _OUT
    return place
