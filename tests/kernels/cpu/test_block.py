"""The kernels of a fused step, each against its definition."""

import random
from dataclasses import replace

import pytest
import torch

from nibblemoe import Fp4Linear, reference
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.block import Dense, Heads
from nibblemoe.kernels.cpu import choice, queue
from nibblemoe.kernels.cpu import instructions as sets
from nibblemoe.kernels.cpu.batch import Batch
from nibblemoe.kernels.cpu.decode import launches
from nibblemoe.kernels.cpu.decode.jobs import Place
from nibblemoe.kernels.cpu.stages import linear_stage
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, fp4, same_bits
from tests.conftest import force_cpu_kernel
from tests.kernels.cpu.margins import Poisoned


@pytest.fixture(params=["native", "portable", "wide"])
def tiles(request, monkeypatch):
    """LLVM runs AVX-512's 16 lanes on any processor, since the tiles name no instruction."""
    if request.param == "wide":
        wide = replace(sets.INSTRUCTION_SETS["avx512"], name="wide", features=frozenset())
        monkeypatch.setitem(sets.INSTRUCTION_SETS, "wide", wide)
        monkeypatch.setattr(choice, "NAMES", (*choice.NAMES, "wide"))
    if request.param != "native":
        monkeypatch.setenv(choice.SWITCH, request.param)


@pytest.mark.parametrize("seed", range(9))
def test_dense_products(tiles, seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows, columns = pick.choice([1, 2, 5, 70, 131]), 16 * pick.randint(1, 9)
    weight, x, bias = (torch.randn(*shape, generator=generator) for shape in [(rows, columns), (14, columns), (rows,)])
    if seed % 3 == 2:
        block = pick.choice([(1, columns), (3, 32), (128, 64)])
        scales = torch.rand(-(-rows // block[0]), -(-columns // block[1]), generator=generator)
        matrix = Fp8Matrix(weight.to(torch.float8_e4m3fn), scales, block)
        layer, weight = Dense(matrix.codes.view(torch.uint8), scales, bias, block), matrix.dequantize()
    else:
        layer = Dense(weight := weight.bfloat16() if seed % 3 else weight, None, bias := bias.to(weight.dtype))
    out = launches.multiply(queue.Queue(), x, layer)
    torch.testing.assert_close(out.double(), x.double() @ weight.double().T + bias, rtol=0, atol=1e-5)
    assert all(same_bits(launches.multiply(queue.Queue(), x[:n], layer), out[:n]) for n in range(1, 14))


def check_paired_product(seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tokens, rows, columns = pick.choice([33, 64, 150]), pick.choice([16, 31, 97, 400]), 32 * pick.randint(1, 19)
    shapes = (rows, columns), (tokens, columns), (rows,)
    weight, x, bias = (torch.randn(*shape, generator=generator) for shape in shapes)
    layer = Dense(weight := weight.bfloat16(), None, bias := bias.bfloat16() if seed % 2 else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue, "allocate", (memory := Poisoned()).allocate)
        out = launches.multiply(queue.Queue(), x, layer, may_round=True)
        memory.check()
    expected = x.bfloat16().double() @ weight.double().T + (0 if bias is None else bias)
    assert (out - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("seed", range(9))
def test_dense_products_of_pairs_in_bfloat16(seed, monkeypatch):
    force_cpu_kernel("avx512_bf16", monkeypatch)
    check_paired_product(seed)


@pytest.mark.parametrize("dtype", launches.KINDS)
@pytest.mark.parametrize(("size", "window"), [(16, 0), (80, 130), (128, 3)])
def test_attention_with_large_scores(tiles, dtype, size, window):
    heads, tokens, start = Heads(6, 2, size, size, 2.0, window), 300, 5
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(tokens, n * size, generator=generator).bfloat16().float() for n in (6, 2, 2))
    cache, unturned = torch.full((2, 1, 2, tokens, size), torch.nan, dtype=dtype), torch.ones(tokens, size)
    unturned[:, size // 2 :] = 0
    table, progress = torch.tensor([cache.data_ptr(), tokens, 0, 0]), torch.tensor([0, 0, start, 0]).int()
    place = Place(table, launches.KINDS[dtype], progress, 1, tokens, 0)
    out = launches.attend(queue.Queue(), heads, [q, k, v], [None] * 3, unturned, place)
    seen = torch.ones(tokens, tokens).tril().triu(1 - (window or tokens)).bool()[start:, start:]
    split = (each[start:].double().unflatten(1, (-1, size)).transpose(0, 1) for each in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*split, seen, scale=2.0, enable_gqa=True)
    rounding = 2**-8 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(out[start:].double(), expected.transpose(0, 1).flatten(1), rtol=rounding, atol=5e-5)
    assert not out[:start].any()


@pytest.mark.parametrize("seed", range(24))
def test_routing_with_ties_and_infinities(seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    groups, size = pick.choice([1, 1, 4]), pick.randint(2, 40)
    top_groups, logits = pick.randint(1, groups), torch.randint(-9, 9, (7, groups * size), generator=generator) / 2
    logits[0, 1:] = -torch.inf
    rule = {"scoring": pick.choice(["softmax", "sigmoid"]), "renormalize": seed % 2 == 0, "scale": 2.5}
    bias = torch.randn(groups * size, generator=generator) if groups > 1 or seed % 3 == 0 else None
    rule, top_k = rule | {"bias": bias, "groups": groups, "top_groups": top_groups}, pick.randint(1, top_groups * size)
    ids, weights = launches.route(queue.Queue(), logits, top_k, None, **rule)
    expected = reference.route(logits, top_k, **rule)
    assert torch.equal(ids.int(), expected.topk_ids)
    torch.testing.assert_close(weights, expected.topk_weights, rtol=2e-6, atol=1e-12)


def split_product(weight, x):
    layer, kernel = Fp4Linear(weight), choice.kernel_for(weight.format, sets.SPLIT)
    batch = Batch(queue.Queue(), kernel, 1, torch.zeros(len(x), 1))
    return batch.first_gemms([(linear_stage(layer._spec), layer._store.packed)], x, False)[0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 7])
def test_three_int8_parts_are_as_accurate_as_float32(instructions, format, tokens):
    """The yardstick is the float32 tile, which adds one product at a time. The tokens have heavy tails."""
    weight, generator = arguments(Shape(512, 224, 1, 1, format))["up"][0], torch.Generator().manual_seed(0)
    for size in 1e-25, 1.0, 1e25:
        x = size * torch.randn(14, 512, generator=generator) ** 3
        exact = x.double() @ weight.dequantize().double().T
        ours = torch.cat([split_product(weight, part) for part in x.split(tokens)])
        assert (ours - exact).norm() < (Fp4Linear(weight)(x) - exact).norm()


@pytest.mark.parametrize("value", [1.0, 127 / 64, 127 / 64 + 2**-22, 2 - 2**-22, 0.0])
def test_the_largest_digits_do_not_overflow(instructions, value):
    x = torch.tensor([[value], [-value]]).repeat(1, 16)
    for code, weight in (7, 6), (15, -6), (8, 0):
        out = split_product(fp4(torch.full((16, 16), code)), x)
        torch.testing.assert_close(out, 16 * weight * x, rtol=2**-22, atol=0)


def test_a_program_keeps_its_order_on_more_threads_than_cores(set_threads, monkeypatch):
    """Each product rotates the one before, so a thread that ran ahead would read the last run's values."""
    monkeypatch.setattr(queue, "_WORK_A_THREAD", 1)
    set_threads(9)
    program, layer = queue.Program(), Dense(torch.eye(128).roll(1, 0))
    out = x = torch.empty(1, 128)
    for _ in range(50):
        out = launches.multiply(program, out, layer)
    for _ in range(100):
        x.normal_()
        program.run()
        assert torch.equal(out, x.roll(50, 1))
