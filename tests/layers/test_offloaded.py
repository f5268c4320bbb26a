"""Experts in pinned host memory give the bits of experts on the card, whatever their cache holds."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nibblemoe import Fp4Experts
from nibblemoe.generation import graph
from nibblemoe.layers.offloaded import OffloadedExperts, caches_in, share_cache
from nibblemoe.measure.shapes import Shape
from nibblemoe.ops.cache import STREAMED_PAIRS
from tests.builders import arguments, batch, gradients, on, run, same_bits

pytestmark = pytest.mark.gpu
SHAPE = Shape(192, 320, 8, 3)
STREAMED = STREAMED_PAIRS * SHAPE.experts  # tokens, at any top-k


def twins(slots, count=5, shape=SHAPE, **options):
    """Layers on the card, and the same ones offloaded behind one pool."""
    given = [on("cuda", arguments(shape, seed)) for seed in range(count)]
    offloaded = [OffloadedExperts(Fp4Experts(**each, **options)) for each in given]
    share_cache(offloaded, lambda gpu: slots * sum(each.host[0].nbytes for each in offloaded[0]._pinned))
    return [Fp4Experts(**each, **options) for each in given], offloaded


def assert_same(resident, offloaded, tokens, seed=0, shape=SHAPE):
    x, ids, weights = batch(shape, tokens, "cuda", seed=seed)
    ids[tokens // 2 :, 0] -= 2  # some belong to no expert
    assert same_bits(run(offloaded, x, ids, weights), resident(x, ids, weights))


@pytest.mark.parametrize("slots", [0, 19, 39, 40, 1000])
def test_any_order_of_layers_and_batches(slots):
    (resident, offloaded), draw = twins(slots), random.Random(slots)
    assert offloaded[0].cache.slots == min(max(slots, 16), 40)
    for seed in range(40):
        tokens, first = draw.choice([0, 1, 1, 2, 9, 60, STREAMED, STREAMED]), draw.randrange(5)
        for layer in range(first, draw.randint(first, 4) + 1):
            call = batch(SHAPE, tokens, "cuda", seed=seed)
            assert same_bits(offloaded[layer](*call), resident[layer](*call))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Shape(96, 160, 8, 2, "mxfp4", "swiglu_oai", biases=True), {}),
        (SHAPE, {"precision": "w4a4"}),
        (SHAPE, {"portable": True, "weight_on_input": True}),
        (SHAPE, {"batch_invariant": True}),
        (Shape(64, 64, 300, 10), {}),
    ],
)
def test_each_kind_of_layer(shape, options):
    resident, offloaded = twins(0, 3, shape, **options)
    for tokens in 1, 20, 70, STREAMED_PAIRS * shape.experts:
        for pair in zip(resident, offloaded, strict=True):
            assert_same(*pair, tokens, shape=shape)


def test_a_pool_smaller_than_a_step_in_a_graph_between_prompts():
    resident, offloaded = twins(0, 8)
    x, ids, _ = call = batch(SHAPE, 1, "cuda")
    ids[0] = torch.arange(3)
    replay = graph.capture(lambda: [layer(*call) for layer in offloaded], x.device)
    before = offloaded[0].cache.counts()
    for _ in range(6):
        assert all(map(same_bits, replay(), (layer(*call) for layer in resident)))
    assert offloaded[0].cache.counts().absent - before.absent == 6 * 8 * 3  # a cycle is the worst case of LRU
    for step, pair in enumerate(zip(resident, offloaded, strict=True)):
        assert_same(*pair, STREAMED)
        ids.add_(step).remainder_(SHAPE.experts)
        assert all(map(same_bits, replay(), (layer(*call) for layer in resident)))


def test_the_callers_own_graph_in_the_middle_of_a_prompt():
    (resident, offloaded), own = twins(0), torch.cuda.CUDAGraph()
    call = batch(SHAPE, 20, "cuda")
    expected = offloaded[4](*call)
    with torch.cuda.graph(own):
        out = offloaded[4](*call)
    for pair in zip(resident, offloaded, strict=True):
        assert_same(*pair, STREAMED)
        own.replay()
        assert same_bits(out, expected)


def test_threads_on_streams_of_their_own():
    resident, offloaded = twins(0)
    calls = [batch(SHAPE, tokens, "cuda") for tokens in (1, 9, 60, STREAMED)]
    expected = [[layer(*call) for layer in resident] for call in calls]
    torch.cuda.synchronize()

    def agrees(call, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(map(same_bits, [layer(*call) for layer in offloaded * 20], wanted * 20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, calls, expected))


def test_new_weights_reach_the_slots():
    resident, offloaded = twins(40)
    assert all(each.is_cpu for each in offloaded[1].state_dict().values())
    offloaded[0].load_state_dict(offloaded[1].state_dict(), assign=True)
    assert_same(resident[1], offloaded[0], 20)


def test_copies_and_moved_layers_are_plain_and_whole():
    resident, offloaded = twins(0)
    x, ids, weights = call = [each.cpu() for each in batch(SHAPE, 5, "cuda")]
    assert same_bits(offloaded[0](*call), resident[0](x.cuda(), ids.cuda(), weights.cuda()).cpu())
    for other in copy.deepcopy(offloaded[0]), pickle.loads(pickle.dumps(offloaded[0])), offloaded[0].cpu():
        assert same_bits(other(*call), resident[0].cpu()(*call))
    assert b"Offloaded" not in pickle.dumps(offloaded[1])
    for pair in zip(resident[1:], offloaded[1:], strict=True):
        assert_same(*pair, STREAMED)


def test_gradients_and_the_compiler():
    (resident, *_), (offloaded, *_) = twins(0)
    call = batch(SHAPE, 20, "cuda")
    assert all(map(same_bits, gradients(offloaded, *call), gradients(resident, *call)))
    assert same_bits(torch.compile(offloaded, backend="aot_eager", fullgraph=True)(*call), resident(*call))


def test_the_card_holds_only_the_pool_and_all_is_freed():
    twins(0, 1, Shape(512, 512, 8, 2))  # for the tables that packing keeps
    gc.collect()
    before, (resident, offloaded) = torch.cuda.memory_allocated(), twins(0, 8, Shape(512, 512, 8, 2))
    del resident
    (cache,) = caches_in(offloaded)
    assert cache.nbytes <= torch.cuda.memory_allocated() - before < 1.1 * cache.nbytes
    alive = weakref.ref(cache)
    del cache, offloaded
    assert alive() is None
    assert torch.cuda.memory_allocated() == before
