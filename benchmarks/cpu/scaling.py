"""Time and scratch memory as a layer gets ten times the experts or the tokens."""

from copy import deepcopy
from functools import partial
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

from benchmarks.cpu.harness import print_heading, print_row, seconds_in_turns
from nibblemoe import Fp4Experts
from nibblemoe.measure.inputs import Call, random_calls, random_weights
from nibblemoe.measure.shapes import Shape
from nibblemoe.measure.timing import Thunk, mean_work

FEW, MANY = Shape(1024, 512, 100, 8), Shape(1024, 512, 1000, 8)  # 88 MB and ten times that
STEPS = [((FEW, tokens), (MANY, tokens)) for tokens in (1, 1000)]
STEPS += [((FEW, tokens), (FEW, 10 * tokens)) for tokens in (1, 10, 100, 1000)]
_NOISE = 1.1


def run() -> list[str]:
    """Work is weight bytes read or operations, whichever grows more. Returns the steps that cost more than that."""
    layers, missed = {shape: _copies(shape) for shape in (FEW, MANY)}, []
    print_heading("Experts", "Tokens", "Time, ms", "Scratch, MB", "Work grows", "Time grows", "Scratch grows")
    for step in STEPS:
        calls = [random_calls(shape, tokens, 60 if tokens < 100 else 10) for shape, tokens in step]
        sides = [(layers[shape], each) for (shape, _), each in zip(step, calls, strict=True)]
        # A timed sample has as many tokens on either side, since a short one would more often miss an interruption.
        repeats = step[1][1] // step[0][1]
        samples = {"small": _samples(*sides[0], repeats), "large": _samples(*sides[1], 1)}
        times = seconds_in_turns(samples)
        seconds = times["small"] / repeats, times["large"]
        scratch = [scratch_bytes(copies[0], each[0]) for copies, each in sides]
        small, large = (mean_work(shape, each) for (shape, _), each in zip(step, calls, strict=True))
        growth = max(large.weight_bytes / small.weight_bytes, large.flop / small.flop)
        ratios = seconds[1] / seconds[0], scratch[1] / scratch[0]
        sizes = _pair([shape.experts for shape, _ in step]), _pair([tokens for _, tokens in step])
        costs = _pair([f"{1e3 * each:.3g}" for each in seconds]), _pair([f"{each / 1e6:.3g}" for each in scratch])
        print_row(*sizes, *costs, *(f"{ratio:.2f}" for ratio in (growth, *ratios)))
        if max(ratios) > _NOISE * growth:
            missed.append(f"cost in proportion to the work, with {sizes[0]} experts and {sizes[1]} tokens")
    return missed


def _copies(shape: Shape) -> list[Fp4Experts]:
    """As many bytes for either shape, or the smaller would find more of its experts in the last-level cache."""
    layer = Fp4Experts(**random_weights(shape).arguments())
    return [layer, *(deepcopy(layer) for _ in range(MANY.experts // shape.experts - 1))]


def _samples(copies: list[Fp4Experts], calls: list[Call], repeats: int) -> list[Thunk]:
    def sample(start: int) -> None:
        for index in range(start, start + repeats):
            copies[index % len(copies)](*calls[index])

    return [partial(sample, start) for start in range(0, len(calls), repeats)]


def scratch_bytes(layer: Fp4Experts, call: Call) -> int:
    """The peak of what PyTorch allocates during the call, less the output. The kernel allocates nothing by itself."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        out = layer(*call)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) - out.nbytes


def _pair(values: list) -> str:
    return " to ".join(map(str, dict.fromkeys(values)))
