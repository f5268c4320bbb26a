"""What Python hands to a block's kernels, in the manner of `cpu.jobs`. Rows are tokens, sequence by sequence."""

from typing import Annotated, Any, NamedTuple

from nibblemoe.kernels.cpu.jobs import Bytes, Floats, Gemm, Ints, Longs, Shorts

BFLOAT16, FLOAT32, FP8 = range(3)
NO_NORM, EACH_HEAD, ALL_HEADS = range(3)
MOST_QUERIES = 24  # of a task


class Values(NamedTuple):
    """One of the model's own tensors."""

    address: Shorts
    kind: int  # BFLOAT16 or FLOAT32


class Norm(NamedTuple):
    gain: Values
    eps: float
    offset: float


class Place(NamedTuple):
    """Where the new tokens go."""

    cache: Longs  # the layer's row of the table
    kind: int  # of the model, and so of its keys, values and history
    progress: Ints
    batch: int
    tokens: int  # of each sequence
    past: int  # the slots before them, or -1 in a step, where `progress` tells


class Embedding(NamedTuple):
    next_task: int
    table: Values
    vocabulary: int
    size: int
    multiplier: float
    frequencies: Values
    pairs: int
    amplitude: float
    tokens: Longs
    rows: int
    positions: Longs  # absent in a step, which advances `progress`
    progress: Ints
    x: Floats
    cos_sin: Floats  # [rows, 2, pairs]


class Finishing(NamedTuple):
    """An `Input` of the residual stream."""

    next_task: int
    tasks: int
    rows: int
    size: int
    x: Floats
    delta: Floats
    shared: Floats
    shared_gate: Floats
    multiplier: float
    norm: Norm
    kind: int
    residual: Floats  # the sum, if there is a `delta`
    finished: Floats  # if there is a norm


class Gating(NamedTuple):
    """An `Input` inside an MLP."""

    next_task: int
    tasks: int
    rows: int
    size: int
    curve: Annotated[Any, Gemm]
    gate: Floats  # which becomes the result
    up: Floats
    kind: int


class Product(NamedTuple):
    """Rows times a `Dense`."""

    next_task: int
    task_rows: int  # of the weights
    dots: int  # the address of a compiled `tiles.dots`
    kind: int
    weights: Bytes
    rows: int
    columns: int
    scales: Floats
    block_rows: int
    block_columns: int
    bias: Values
    x: Floats
    tokens: int
    out: Floats


class Tiling(NamedTuple):
    """Rows rounded to bfloat16, as [panels, lines, panel tokens]. A line is two columns, in one float32's place."""

    next_task: int
    scratch: Floats
    x: Floats
    tokens: int
    lines: int
    panel_tokens: int
    tiles: Floats


class PairedProduct(NamedTuple):
    """Those times a `Dense` in bfloat16."""

    next_task: int
    tasks: int
    scratch: Floats
    weights: Floats
    rows: int
    row_numbers: Longs  # 0, 1, 2 and so on
    lines: int
    bias: Values
    tiles: Floats
    tokens: int
    out: Floats


class Choice(NamedTuple):
    """What `ops.route` does."""

    next_task: int
    tasks: int
    scratch: Floats
    logits: Floats
    rows: int
    experts: int
    top_k: int
    sigmoid: int  # or else softmax
    renormalize: int
    bias: Values
    groups: int
    top_groups: int
    scale: float
    given: int  # `ids` are filled already
    ids: Longs
    weights: Floats


class Turning(NamedTuple):
    """QK-norm and RoPE, and the cache's new rows."""

    next_task: int
    tasks: int
    scratch: Floats
    place: Place
    heads: int
    kv_heads: int
    size: int
    q_stride: int
    rotary: int
    scale: float
    norm: int
    q_norm: Norm
    k_norm: Norm
    q: Floats
    k: Floats
    v: Floats
    cos_sin: Floats
    queries: Floats  # [batch, kv_heads, tokens, group, size], times the scale


class Attending(NamedTuple):
    next_task: int
    task_queries: int
    scratch: Floats
    dots: int  # the addresses of the compiled `tiles`
    blend: int
    place: Place
    heads: int
    kv_heads: int
    size: int
    window: int
    sinks: Values
    gates: Floats  # q, if each of its heads is followed by a gate
    queries: Floats
    out: Floats


class Convolution(NamedTuple):
    next_task: int
    tasks: int  # of each sequence
    place: Place
    channels: int
    taps: int
    weights: Values  # [channels, taps]
    inputs: Floats
    out: Floats


class DeltaRule(NamedTuple):
    next_task: int
    scratch: Floats
    place: Place
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    mixed: Floats  # q, k and v, after the convolution
    z: Floats
    b: Floats
    a: Floats
    a_log: Values
    dt_bias: Values
    norm: Norm
    out: Floats
