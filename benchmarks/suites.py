"""What is measured. A row's speed-up is the time of its fastest rival over that of its subject."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nibblemoe.measure import shapes
from nibblemoe.measure.inputs import RANKS

STANDARD_SHAPES = ("qwen3.5-35b", "qwen3-30b", "deepseek-v4-pro")
STANDARD_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)

# One rank's share of each standard model; deepseek-v4-pro's shape already is one.
_SHARES = {
    f"{name}/{RANKS}": replace(shapes.SHAPES[name], experts=shapes.SHAPES[name].experts // RANKS)
    for name in ("qwen3.5-35b", "qwen3-30b")
}
SHAPES = shapes.SHAPES | _SHARES | {"deepseek-v4-pro-mxfp4": replace(shapes.SHAPES["deepseek-v4-pro"], format="mxfp4")}
PREFILL_IN_MXFP4 = ("gpt-oss-120b", "deepseek-v4-pro-mxfp4"), (1024, 4096, 8192)
FP4_PEERS = ("marlin", "humming")


@dataclass(frozen=True)
class Suite:
    title: str
    shapes: tuple[str, ...] = STANDARD_SHAPES
    tokens: tuple[int, ...] = STANDARD_TOKENS
    subject: str = "nibblemoe"
    rivals: tuple[str, ...] = FP4_PEERS
    beside: tuple[str, ...] = ()  # timed and shown, but not in the speed-up
    routing: str = "uniform"
    eager: bool = False
    fewest_pairs: int = 0  # an expert, on average. Token counts that give no more are left out


SUITES = {
    "standard": Suite("The standard grid", beside=("bf16",)),
    "gpt-oss": Suite(
        "gpt-oss-120b: MXFP4, biases and swiglu_oai", ("gpt-oss-120b",), rivals=(*FP4_PEERS, "triton_kernels", "bf16")
    ),
    "other": Suite(
        "Other shapes and token counts", ("mixtral-8x7b", "glm-4.5-air", "qwen3-next-80b"), (2, 8, 48, 200, 700, 3000)
    ),
    "skewed": Suite("Skewed routing: top-k experts take half of the ids", routing="skewed"),
    "remote": Suite(
        "Expert parallelism: 7 of 8 ids belong to other ranks",
        (*_SHARES, "deepseek-v4-pro"),
        (4, 64, 1024, 8192),
        rivals=(*FP4_PEERS, "humming-grouped"),
        routing="remote",
    ),
    "w4a8": Suite("FP8 activations", tokens=(4096, 8192), subject="w4a8", beside=("bf16", "nibblemoe")),
    "w4a8-small": Suite(
        "FP8 activations beside our w4a16", tokens=STANDARD_TOKENS[:-2], subject="w4a8", rivals=("nibblemoe",)
    ),
    "portable": Suite(
        "The kernel for other GPUs, above 10 pairs an expert",
        tokens=(256, 1024, 4096, 8192),
        subject="portable",
        rivals=("marlin",),
        beside=("nibblemoe",),
        fewest_pairs=10,
    ),
    "portable-other": Suite(
        "The same on other shapes",
        ("mixtral-8x7b", "glm-4.5-air", "qwen3-next-80b"),
        (48, 200, 700, 3000),
        "portable",
        ("marlin",),
        ("nibblemoe",),
        fewest_pairs=10,
    ),
    "flashinfer": Suite("Prefill in MXFP4, over FlashInfer", *PREFILL_IN_MXFP4, rivals=("flashinfer",)),
    "flashinfer-fp8": Suite("The same with FP8 activations", *PREFILL_IN_MXFP4, "w4a8", ("flashinfer-fp8",)),
    "invariant": Suite("The cost of batch invariance", subject="invariant", rivals=("nibblemoe",)),
    "eager": Suite("One eager call, host time included", tokens=(1,), rivals=("marlin",), eager=True),
}
DEFAULT_SUITES = [name for name in SUITES if not name.startswith("flashinfer")]


def plan(
    suites: Iterable[str], only_shapes: list[str] | None, tokens: list[int] | None, without: Iterable[str]
) -> list[dict]:
    """The rows of a run, as they are stored, with no results yet."""
    return [
        {
            "suite": name,
            "shape": shape,
            "tokens": count,
            "routing": suite.routing,
            "eager": suite.eager,
            "subject": suite.subject,
            "rivals": list(suite.rivals),
            "contenders": [each for each in (*suite.rivals, *suite.beside, suite.subject) if each not in without],
            "results": {},
        }
        for name, suite in ((name, SUITES[name]) for name in dict.fromkeys(suites))
        for shape in suite.shapes
        if only_shapes is None or shape in only_shapes
        for count in tokens or suite.tokens
        if count * SHAPES[shape].top_k > suite.fewest_pairs * SHAPES[shape].experts
    ]
