"""What the kernel's bits must not depend on, and the steps in it that must be exact."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nibblemoe import Fp4Experts, Fp4GroupedLinear, Fp4Linear
from nibblemoe.formats.activation import ACTIVATIONS
from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.cpu import choice, fused, queue
from nibblemoe.kernels.cpu.instructions import INSTRUCTION_SETS
from nibblemoe.measure.error import layer_error, tolerance
from nibblemoe.measure.shapes import Shape
from nibblemoe.reference.quantize import fp4_rows
from tests.builders import arguments, batch, fp4, identity, run, same_bits, to_first_expert
from tests.conftest import can_run

SHAPE = Shape(1120, 352, 6, 3, biases=True)
PRECISIONS = ["w4a16", "w4a8", "w4a4", "w4i8"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_number_of_threads_changes_no_bit(instructions, set_threads, precision):
    given = arguments(SHAPE)
    experts, linear = Fp4Experts(**given, precision=precision), Fp4Linear(given["up"][0])
    calls, outputs = [batch(SHAPE, tokens) for tokens in (1, 9, 210)], []
    for threads in 1, 2, 3, 7:
        set_threads(threads)
        layers = [
            out for call in calls for out in (experts(*call), experts(call[0].float(), *call[1:]), linear(call[0]))
        ]
        outputs.append(layers)
    assert all(same_bits(a, b) for other in outputs[1:] for a, b in zip(outputs[0], other, strict=True))


def test_work_is_shared_among_as_many_threads_as_torch_has(monkeypatch, set_threads):
    layer, asked, on_threads = Fp4Experts(**arguments(SHAPE)), [], queue.on_threads
    monkeypatch.setenv(choice.SWITCH, "portable")
    monkeypatch.setattr(queue, "on_threads", lambda *given: (asked.append(given[2]), on_threads(*given)))
    for threads in 3, 1, 2:
        set_threads(threads)
        layer(*batch(SHAPE, 1))
    assert asked == [1, 3, 3, 1, 1, 1, 1, 2, 2]  # one thread sorts the pairs


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_batch_invariance_neither_the_batch_nor_its_parts_change_a_bit(instructions, monkeypatch, format, dtype):
    """Every number of tokens a run, which reaches each loop in each of its sizes."""
    shape = Shape(352, 96, 1, 1, format, biases=True)
    layer, call = Fp4Experts(**arguments(shape), batch_invariant=True), batch(shape, 200, dtype=dtype)
    whole = run(layer, *call)
    for tokens in *range(1, 20), 96, 97:
        assert same_bits(layer(*(tensor[:tokens] for tensor in call)), whole[:tokens]), tokens
    monkeypatch.setattr(fused, "_SCRATCH_BYTES", 100_000)
    assert same_bits(run(layer, *call), whole)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [1.0, 2.0**-54, 2.0**-100, 2.0**-130])
@pytest.mark.parametrize("tokens", [1, 2, 3, 20])
def test_instruction_sets_agree_even_where_bfloat16_products_would_flush(monkeypatch, format, size, tokens):
    """Of tokens or of weights that are all of one size. Only the portable version may lack a fused multiply-add."""
    names = [name for name in INSTRUCTION_SETS if name not in ("portable", "amx") and can_run(name)]
    if len(names) < 2:
        pytest.skip("needs a processor with AVX-512")
    generator = torch.Generator().manual_seed(0)
    x, codes = torch.randn(tokens, 320, generator=generator), torch.randint(16, (80, 320), generator=generator)
    for token_size, weight_size in (size, 2.0**-30), (2.0**-30, size), (size, 1.0), (1.0, size):
        layer, outputs = Fp4Linear(fp4(codes, global_scale=0.7 * weight_size, format=format)), []
        for name in names:
            monkeypatch.setenv(choice.SWITCH, name)
            outputs.append(layer((x * token_size).bfloat16()))
        assert all(same_bits(out, outputs[0]) for out in outputs)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 2, 3, 20])
def test_every_loop_adds_the_columns_in_one_order(instructions, format, tokens):
    """A sum starts at 2^30, and a later column takes that away. The ones that are added in between are lost."""
    if instructions == "amx" and tokens == 20:
        pytest.skip("AMX has an order of its own")
    order = [8 * word + column for word in range(2) for column in (4, 0, 5, 1, 6, 2, 7, 3)]
    layer = Fp4Linear(fp4(torch.full((16, 32), 2), format=format))
    for place in range(1, 16):
        x = torch.zeros(tokens, 32, dtype=torch.bfloat16)
        x[:, :16], x[:, order[0]], x[:, order[place]] = 1, 2.0**30, -(2.0**30)
        assert (layer(x) == 15 - place).all(), place


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 2, 3, 96])
def test_each_bfloat16_value_meets_its_own_column(instructions, format, tokens):
    weight = fp4(torch.randint(16, (80, 96), generator=torch.Generator().manual_seed(0)), format=format)
    layer, rows = Fp4Linear(weight), torch.eye(96, dtype=torch.bfloat16).split(tokens)
    assert torch.equal(torch.cat([layer(x) for x in rows]).T.float(), weight.dequantize())


@pytest.mark.parametrize("format", FORMATS)
def test_float32_tokens_see_the_very_weights_that_dequantize_gives(instructions, format):
    weight = arguments(Shape(96, 160, 1, 1, format))["up"][0]
    layer = Fp4Linear(weight)
    for tokens in 1, 2, 3, 96:
        assert torch.equal(torch.cat([layer(x) for x in torch.eye(96).split(tokens)]).T, weight.dequantize())


@pytest.mark.parametrize("tokens", [1, 2, 3, 9])
def test_the_smallest_scale_brings_back_the_largest_tokens(instructions, tokens):
    layer = Fp4Linear(fp4(torch.full((16, 32), 7), 0, format="mxfp4"))
    assert (layer(torch.full((tokens, 32), 2.0**127, dtype=torch.bfloat16)) == 6 * 32).all()


@pytest.mark.parametrize(("format", "scale"), [("nvfp4", None), ("nvfp4", 0.003), ("nvfp4", 1.0), ("mxfp4", None)])
def test_w4a4_rounds_as_the_reference_does(format, scale):
    """Random values over the whole range, and every tie."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(400, 64, generator=generator) * torch.logspace(-44, 37, 400)[:, None]
    ties = torch.randint(-24, 25, (200, 64), generator=generator) / 4
    x = torch.cat([x, ties, ties * (1 + torch.arange(200)[:, None] / 16), torch.zeros(1, 64)])
    layer = Fp4Linear(identity(64, format=format)[0], precision="w4a4", input_scale=scale)
    assert torch.equal(layer(x), fp4_rows(x, format, None if scale is None else torch.tensor(scale)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_float32_precision_over_the_whole_range(activation):
    sizes = torch.cat([torch.linspace(0, 20, 2048), torch.logspace(-30, 12, 1024)])
    x = torch.cat([sizes, -sizes]).view(-1, 64)
    given = {"gate": identity(64), "up": identity(64), "down": identity(64), "activation": activation}
    exact, options = x.double(), {"alpha": 4, "limit": 25} if activation == "situ" else {}
    expected = {
        "silu": exact.sigmoid() * exact**2,
        "gelu": (-exact / 2**0.5).erfc() / 2 * exact**2,
        "gelu_tanh": (2 * (2 / torch.pi) ** 0.5 * (exact + 0.044715 * exact**3)).sigmoid() * exact**2,
        "relu2": exact.relu() ** 2 * exact,
        "swiglu_oai": (1.702 * exact.clamp(max=7)).sigmoid() * exact.clamp(max=7) * (exact.clamp(-7, 7) + 1),
        "relu2_capped": exact.tanh().relu() ** 2 * exact,
        "geglu_plus_one": (-exact / 2**0.5).erfc() / 2 * exact * (exact + 1),
        "swiglu_step": (exact.sigmoid() * exact).clamp(max=7) * exact.clamp(-7, 7),
        "situ": 4 * (exact / 4).tanh() * exact.sigmoid() * 25 * (exact / 25).tanh(),
    }
    out = Fp4Experts(**given, **options)(*to_first_expert(x))
    torch.testing.assert_close(out.double(), expected[activation], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("seed", range(16))
def test_random_options(instructions, seed):
    pick = random.Random(seed)
    format, gated = pick.choice(list(FORMATS)), pick.random() < 0.7
    activation = pick.choice([name for name, form in ACTIVATIONS.items() if gated or not form.needs_gate])
    hidden, inner = (FORMATS[format].block * pick.randint(2, 12) for _ in range(2))
    shape = Shape(hidden, inner, pick.randint(4, 9), pick.randint(1, 4), format, activation, pick.random() < 0.5, gated)
    given = arguments(shape, seed) | {
        "weight_on_input": pick.random() < 0.5,
        "limit": 1.5 if gated and seed % 3 else None,
    }
    layer = Fp4Experts(**given, precision=PRECISIONS[seed % 4])
    for tokens in pick.randint(1, 4), pick.randint(5, 300):
        dtype = pick.choice([torch.float32, torch.bfloat16, torch.float16])
        x, ids, weights = batch(shape, tokens, dtype=dtype, seed=seed)
        call = x, ids - pick.randint(0, 1), weights
        assert layer_error(layer, call, run(layer, *call), given) < tolerance(layer, dtype)


def test_python_threads_can_share_a_layer(set_threads):
    set_threads(2)
    given = arguments(SHAPE)
    experts, grouped = Fp4Experts(**given), Fp4GroupedLinear(given["up"])
    calls = [batch(SHAPE, 1 + 3 * seed, seed=seed) for seed in range(12)]

    def both(call):
        return torch.cat([experts(*call), grouped(call[0][:, None].expand(-1, SHAPE.experts, -1)).flatten(1)], 1)

    expected = [both(call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same_bits, pool.map(both, calls), expected))
