"""Experts that stay in FP8 or wider, against a float64 sum over their stored values."""

import pickle
import random

import pytest
import torch

import nibblemoe as nm
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.layers.protocol import Whole
from nibblemoe.layers.unpacked import Matrix, UnpackedExperts
from nibblemoe.measure.shapes import Shape
from tests.builders import batch, run, same_bits

FORMS = {
    "silu": lambda gate, up: gate * gate.sigmoid() * up,
    "relu2": lambda gate, up: up.relu() ** 2,
    "swiglu_step": lambda gate, up: (gate * gate.sigmoid()).clamp(max=7) * up.clamp(-7, 7),
}
STORED = [torch.bfloat16, torch.float16, torch.float32, (128, 128), (1, 32), (1, 10**6), (10**6, 10**6), (48, 24)]


def random_matrix(rows, columns, stored, biased):
    """With its values. An FP8 matrix has every finite code, and scales that differ between neighbours."""
    bias = torch.randn(rows) if biased else None
    if isinstance(stored, torch.dtype):
        weight = (torch.randn(rows, columns) / columns**0.5).to(stored)
        return Matrix(weight, bias), weight.double()
    block = min(stored[0], rows), min(stored[1], columns)
    codes = (torch.randint(127, (rows, columns)) + 128 * torch.randint(2, (rows, columns))).byte()
    scales = (0.3 + torch.rand(-(-rows // block[0]), -(-columns // block[1]))) / (80 * columns**0.5)
    spread = scales[torch.arange(rows)[:, None] // block[0], torch.arange(columns) // block[1]]
    weight = Fp8Matrix(codes.view(torch.float8_e4m3fn), scales, block)
    return Matrix(weight, bias, torch.rand(())), weight.codes.double() * spread


def build(shape, stored, device="cpu", **options):
    """The layer, what it was read from, and its oracle."""
    torch.manual_seed(0)
    sizes = {
        "gate": (shape.inner, shape.hidden),
        "up": (shape.inner, shape.hidden),
        "down": (shape.hidden, shape.inner),
    }
    roles = list(sizes)[not shape.gated :]
    experts = [
        {role: random_matrix(*sizes[role], stored, shape.biases) for role in roles} for _ in range(shape.experts)
    ]
    given = [{role: pair[0] for role, pair in expert.items()} for expert in experts]
    options = {"weight_on_input": False, "batch_invariant": False, "precision": "w4a16"} | options
    options |= {"activation": shape.activation, "limit": None, "alpha": None}
    whole = Whole("fp8", shape.experts, shape.hidden, shape.inner, shape.gated, options)

    def oracle(x, ids, weights):
        x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
        out = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            tokens, slots = (ids == index).nonzero(as_tuple=True)
            weight = weights[tokens, slots, None]
            before, after = (weight, 1) if options["weight_on_input"] else (1, weight)

            def linear(role, rows, expert=expert):
                return rows @ expert[role][1].T + (expert[role][0].bias if shape.biases else 0)

            first = {role: linear(role, x[tokens] * before) for role in roles[:-1]}
            out.index_add_(0, tokens, linear("down", FORMS[shape.activation](first.get("gate"), first["up"])) * after)
        return out

    return UnpackedExperts(given, whole, torch.device(device)), given, oracle


def assert_close(out, expected):
    """A bfloat16 layer rounds its weights, its activations and its result, each by up to 0.4%."""
    error = (out.cpu().double() - expected).norm(dim=1)
    assert (error <= (1e-5 if out.dtype == torch.float32 else 1e-2) * expected.norm(dim=1)).all()


@pytest.mark.parametrize("seed", range(2 * len(STORED)))
def test_random_layers(device, seed):
    pick = random.Random(seed)
    activation = pick.choice(list(FORMS))
    sizes = pick.choice([(256, 384), (208, 176)])
    shape = Shape(*sizes, 5, 3, activation=activation, biases=pick.random() < 0.5, gated=activation != "relu2")
    layer, _, oracle = build(shape, STORED[seed % len(STORED)], device, weight_on_input=pick.random() < 0.3)
    dtype = pick.choice([torch.bfloat16, torch.float16, *[torch.float32] * 2 * (device == "cpu")])
    for tokens in 0, 2, pick.choice([40, 100, 400]):
        x, ids, weights = batch(shape, tokens, device, dtype)
        ids = ids - seed % 2
        assert_close(run(layer, x, ids, weights), oracle(x, ids, weights))


@pytest.mark.parametrize("stored", [torch.bfloat16, (128, 128), (48, 24), (10**6, 10**6)], ids=str)
def test_shards_sum_to_the_layer(stored):
    shape = Shape(208, 352, 5, 2, biases=True)
    layer, _, oracle = build(shape, stored)
    call = batch(shape, 9, dtype=torch.float32)
    cuts = ([("expert", expert, 2), ("tensor", part, 3)] for expert in range(2) for part in range(3))
    assert_close(sum(nm.parallel.shard_experts(layer, cut)(*call) for cut in cuts), oracle(*call))


def test_a_token_has_the_same_bits_in_any_batch(device):
    shape = Shape(256, 128, 4, 2)
    layer, call = build(shape, (128, 128), device, batch_invariant=True)[0], batch(shape, 300, device)
    assert same_bits(layer(*(each[5:6] for each in call)), layer(*call)[5:6])


@pytest.mark.parametrize("stored", [(128, 128), (1, 10**6), (10**6, 10**6)], ids=str)
def test_it_gives_back_what_it_read_after_a_cast_and_a_pickle(device, stored):
    layer, given, _ = build(Shape(208, 176, 3, 2, biases=True), stored)
    layer = pickle.loads(pickle.dumps(layer)).to(device, torch.float16)
    layer.warmup(2, 2)
    for role, matrix in layer.expert(2).items():
        before = given[2][role]
        assert matrix.weight.block == before.weight.block
        assert torch.equal(matrix.weight.codes.view(torch.uint8).cpu(), before.weight.codes.view(torch.uint8))
        assert torch.equal(matrix.weight.scales.cpu(), before.weight.scales)
        assert torch.equal(matrix.bias.cpu(), before.bias)
        assert matrix.input_scale.item() == before.input_scale
