"""Few pairs an expert: weights stream from global memory straight into the registers of mma.sync.

Tensors here have a leading warp axis. A warp computes `tiles` 16-row tiles. A program's warps take different parts
of K, whose sums are added at the end, and also different experts in `direct_down` and row groups in `sorted_gemv`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.gpu.gemm.common import CODE_WORDS, finish, load_factors, mma
from nibblemoe.kernels.gpu.gemm.dequant import decode
from nibblemoe.kernels.gpu.runtime import pdl as chain
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _x_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, sums_layout(warps), 16)


@gluon.constexpr_function
def _lanes(warps: int, depth: int, words: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, depth, words], [1, 1, 32], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def axes(A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    return (
        gl.arange(0, A, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None],
        gl.arange(0, B, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None],
        gl.arange(0, C, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :],
    )


@gluon.jit
def _per_warp(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """[W] to [W, 1, 1] in the layout of `like`."""
    layout: gl.constexpr = like.type.layout
    values = gl.convert_layout(values, gl.SliceLayout(1, gl.SliceLayout(2, layout)), assert_trivial=True)
    return values[:, None][:, :, None]


@gluon.jit
def _warps() -> gl.tensor:
    W: gl.constexpr = gl.num_warps()
    return gl.arange(0, W, gl.SliceLayout(1, gl.SliceLayout(2, sums_layout(W))))


@gluon.jit
def _load_weights(
    words: gl.tensor, words_live: gl.tensor, scales: gl.tensor, scales_live: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    loaded: gl.tuple = (gl.load(scales, scales_live, 0, eviction_policy="evict_first"),)
    for tile in gl.static_range(gl.constexpr(S.tiles)):
        loaded += (gl.load(words + tile * 128, words_live, 0, eviction_policy="evict_first"),)
    return loaded


@gluon.jit
def _first_weights(
    weights: gl.tensor, expert: gl.tensor, live: gl.tensor,
    ROWS: gl.constexpr, K: gl.constexpr, P: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Start each warp's stream; `expert` and `live` are [W]. Gives its pointers, the steps left, and the first load."""
    W: gl.constexpr = gl.num_warps()
    STEPS: gl.constexpr = (K + 63) // 64
    tile = gl.program_id(0) * S.tiles
    group = tile // 2 * S.groups + _warps() // S.split % S.groups
    first = _warps() % S.split * S.depth
    record = ((expert.to(gl.int64) * (ROWS // 32) + group) * STEPS + first) * P.record
    left = gl.where(live, STEPS - first, 0)
    _, step, word = axes(W, S.depth, 128, _lanes(W, S.depth, 4))
    words = weights + _per_warp(record, step) + (step * P.record + tile % 2 * 128 + word)
    words_left = _per_warp(left, step) - step
    _, step, lane = axes(W, S.depth, 32, _lanes(W, S.depth, 1))
    scales = weights + _per_warp(record, step) + (step * P.record + CODE_WORDS + lane // P.lanes_per_scale)
    scales_left = _per_warp(left, step) - step
    return words, words_left, scales, scales_left, _load_weights(words, words_left > 0, scales, scales_left > 0, S)


@gluon.jit
def _multiply(
    stream: gl.tuple, x_rows: gl.tensor, x_live: gl.tensor, K: gl.constexpr, P: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Each warp's sums [W, 16 tiles, pairs]. The next weights load while these are multiplied."""
    W: gl.constexpr = gl.num_warps()
    STRIDE: gl.constexpr = S.split * S.depth
    words, words_left, scales, scales_left, loaded = stream
    warp, column, _ = axes(W, 64 * S.depth, x_live.shape[2], _x_layout(W))
    column += warp % S.split * (64 * S.depth)
    x = x_rows + column
    sums: gl.tuple = ()
    for _tile in gl.static_range(gl.constexpr(S.tiles)):
        sums += (gl.zeros([W, 16, x_live.shape[2]], gl.float32, sums_layout(W)),)
    for step in range(0, (K + 63) // 64, STRIDE):
        tokens = gl.load(x, x_live if K % (64 * STRIDE) == 0 else x_live & (column < K - 64 * step), 0.0)
        x += 64 * STRIDE
        words += STRIDE * P.record
        scales += STRIDE * P.record
        following = _load_weights(words, words_left > step + STRIDE, scales, scales_left > step + STRIDE, S)
        updated: gl.tuple = ()
        for tile in gl.static_range(gl.constexpr(S.tiles)):
            a = decode(
                loaded[1 + tile].reshape(W * S.depth, 128), loaded[0].reshape(W * S.depth, 32),
                tile if S.tiles == 2 else gl.program_id(0) % 2, tokens.dtype, P,
            )  # fmt: skip
            a = a.reshape(W, S.depth, 8, 4, 2, 16).permute(0, 4, 2, 1, 3, 5).reshape(W, 16, 64 * S.depth)
            a = gl.convert_layout(a, gl.DotOperandLayout(0, sums_layout(W), 16), assert_trivial=True)
            updated += (mma(a, tokens, sums[tile]),)
        sums, loaded = updated, following
    if S.tiles == 2:
        both = gl.join(sums[0], sums[1]).permute(0, 3, 1, 2).reshape(W, 32, x_live.shape[2])
        return gl.convert_layout(both, sums_layout(W), assert_trivial=True)
    else:
        return sums[0]


@gluon.constexpr_function
def _parts_layout(parts: int, rows: int, pairs: int, warps: int, gated: bool) -> gl.DistributedLinearLayout:
    """[parts, rows, pairs]: a thread has all the parts of its sums, and up's row beside the gate's."""
    registers = [[1 << bit, 0, 0] for bit in range(parts.bit_length() - 1)] + [[0, 8, 0]] * gated
    lanes = [[0, 0, 1], [0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0]]
    others = [[0, 1 << bit, 0] for bit in range(2, rows.bit_length() - 1) if bit != 3 or not gated]
    others += [[0, 0, 8]] * (pairs // 16)
    bits = warps.bit_length() - 1
    spread = (others + [[0, 0, 0]] * bits)[:bits]
    return gl.DistributedLinearLayout(registers + others[bits:], lanes, spread, [], [parts, rows, pairs])


@gluon.jit
def add_parts(sums: gl.tensor, GATED: gl.constexpr = False) -> gl.tensor:
    """Warps' sums [parts, R, pairs] to [R, pairs], in one pass through shared memory where `gl.sum` alone takes two."""
    if sums.shape[0] > 1:
        sums = gl.convert_layout(
            sums, _parts_layout(sums.shape[0], sums.shape[1], sums.shape[2], gl.num_warps(), GATED)
        )
    return gl.sum(sums, 0)


@gluon.jit
def _outputs(values: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """For a program's finished values [R, pairs]: the output column of each row, and the pair of each column."""
    R: gl.constexpr = values.shape[0]
    row = gl.program_id(0) * R + gl.arange(0, R, gl.SliceLayout(1, values.type.layout))[:, None]
    if P.gated:
        column = (row & -16) + row % 8 * 2 + row // 8 % 2
    else:
        column = (row & -32) + row % 8 * 4 + row // 8 % 4
    if P.activation is not None:  # the next gemv reads columns in their natural order
        column = (column & -64) + column // 2 % 4 * 16 + column // 8 % 8 * 2 + column % 2
    return column, gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]


@gluon.jit
def direct_up(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, ids: gl.tensor, routing_weights: gl.tensor,
    out: gl.tensor, experts: gl.tensor, top_k: gl.tensor, x_stride_8: gl.tensor,
    ROWS: gl.constexpr, K: gl.constexpr, P: gl.constexpr, S: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """One row of programs for each pair, unsorted. `routing_weights` is None unless they apply to the input."""
    W: gl.constexpr = gl.num_warps()
    chain.wait(CHAINED)
    pair = gl.program_id(1)
    chosen = gl.load(ids + pair)
    if (chosen >= 0) & (chosen < experts):
        expert = chosen.to(gl.int32)
        stream = _first_weights(weights, _warps() * 0 + expert, _warps() >= 0, ROWS, K, P, S)
        factor = load_factors(factors, expert, P)
        if routing_weights is not None:
            weight = gl.load(routing_weights + pair).to(gl.float32)
            factor = factor[0] * weight, factor[1] * weight
        _, _, lane = axes(W, 64, S.width, _x_layout(W))
        x_rows = x + (pair // top_k).to(gl.int64) * x_stride_8 * 8 + lane * 0
        sums = add_parts(_multiply(stream, x_rows, lane == 0, K, P, S), P.gated)
        values = finish(sums, factor, None, bias, expert * ROWS + gl.program_id(0) * 16 * S.tiles, P)
        column, token = _outputs(values, P)
        gl.store(out + pair * (ROWS // P.matrices) + column + token * 0, values, token == 0)


@gluon.jit
def direct_down(
    h: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, ids: gl.tensor, routing_weights: gl.tensor,
    out: gl.tensor, experts: gl.tensor, top_k: gl.tensor, hidden: gl.tensor,
    ROWS: gl.constexpr, K: gl.constexpr, P: gl.constexpr, S: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """One row of programs for each token. Warps take its pairs, so the sum over warps is the combine."""
    W: gl.constexpr = gl.num_warps()
    # Read afresh, or the index would hold a register until the final sum, which 16 warps cannot spare.
    slot = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [_warps() * 0], gl.int32, False, 1) // (
        32 * S.split
    )
    pair = gl.program_id(1) * top_k + slot
    chosen = gl.load(ids + pair, slot < top_k, -1, cache_modifier=".cg")
    live = (chosen >= 0) & (chosen < experts)
    expert = gl.where(live, chosen, 0).to(gl.int32)
    stream = _first_weights(weights, expert, live, ROWS, K, P, S)
    factor = gl.load(factors + expert, live, 0.0)
    if routing_weights is not None:
        weight = gl.load(routing_weights + pair, live, 0.0, cache_modifier=".cg").to(gl.float32)
    chain.wait(CHAINED, LAST=True)
    _, _, lane = axes(W, 64, S.width, _x_layout(W))
    x_rows = h + _per_warp(pair * K, lane) + lane * 0
    sums = _multiply(stream, x_rows, (lane == 0) & _per_warp(live, lane), K, P, S)
    sums *= _per_warp(factor, sums)
    if bias is not None:
        warp, row, _ = axes(W, 16 * S.tiles, 8, sums_layout(W))
        row += _per_warp(expert, sums) * ROWS + gl.program_id(0) * 16 * S.tiles
        sums += gl.load(bias + row, _per_warp(live, sums) & (warp % S.split == 0), 0.0)
    if routing_weights is not None:
        sums *= _per_warp(weight, sums)
    values = add_parts(sums)
    column, token = _outputs(values, P)
    gl.store(out + gl.program_id(1) * hidden + column + token * 0, values, (token == 0) & (column < hidden))


@gluon.jit
def sorted_gemv(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, sources: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, x_stride_8: gl.tensor,
    ROWS: gl.constexpr, K: gl.constexpr, P: gl.constexpr, S: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """One row of programs for each tile of pairs. Without `sources`, x is in sorted order, as `out` is."""
    if sources is not None:
        chain.wait(CHAINED)
    expert, first, pairs = read_tile(tiles, gl.program_id(1), gl.num_programs(1))
    stream = _first_weights(weights, _warps() * 0 + expert, _warps() * 0 < pairs, ROWS, K, P, S)
    if sources is None:
        chain.wait(CHAINED)
    for WIDTH in gl.static_range(8, gl.constexpr(S.width + 1), 8):
        if (pairs > WIDTH - 8) & (pairs <= WIDTH):
            _multiply_tile(
                x, factors, bias, sources, input_weights, out, x_stride_8, stream, expert, first, pairs,
                WIDTH, ROWS, K, P, S,
            )  # fmt: skip


@gluon.jit
def _multiply_tile(
    x: gl.tensor, factors: gl.tensor, bias: gl.tensor, sources: gl.tensor, input_weights: gl.tensor, out: gl.tensor,
    x_stride_8: gl.tensor, stream: gl.tuple, expert: gl.tensor, first: gl.tensor, pairs: gl.tensor,
    WIDTH: gl.constexpr, ROWS: gl.constexpr, K: gl.constexpr, P: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    W: gl.constexpr = gl.num_warps()
    factor = load_factors(factors, expert, P)
    _, _, lane = axes(W, 64, WIDTH, _x_layout(W))
    token = first + lane if sources is None else gl.load(sources + first + lane, lane < pairs, 0)
    sums = _multiply(stream, x + token.to(gl.int64) * x_stride_8 * 8, lane < pairs, K, P, S)
    sums = sums.reshape(S.groups, S.split, 32, WIDTH).permute(1, 0, 2, 3).reshape(S.split, 32 * S.groups, WIDTH)
    sums = add_parts(sums, P.gated)
    pair = gl.arange(0, WIDTH, gl.SliceLayout(0, sums.type.layout))
    weight = None if input_weights is None else gl.load(input_weights + first + pair, pair < pairs, 0.0)
    values = finish(sums, factor, weight, bias, expert * ROWS + gl.program_id(0) * sums.shape[0], P)
    column, place = _outputs(values, P)
    gl.store(out + (first + place) * (ROWS // P.matrices) + column, values, place < pairs)


@gluon.jit
def linear_gemv(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, input_factors: gl.tensor, out: gl.tensor,
    tokens: gl.tensor, N: gl.tensor, x_stride_8: gl.tensor, group_stride_8: gl.tensor,
    ROWS: gl.constexpr, K: gl.constexpr, P: gl.constexpr, S: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """x [T, G, K] to out [T, G, N], on a grid of rows by tiles of tokens by groups. `input_factors` is [G, T]."""
    W: gl.constexpr = gl.num_warps()
    first, group = gl.program_id(1) * S.width, gl.program_id(2)
    if input_factors is None:
        chain.wait(CHAINED, LAST=True)
    stream = _first_weights(weights, _warps() * 0 + group, _warps() >= 0, ROWS, K, P, S)
    factor = load_factors(factors, group, P)
    if input_factors is not None:
        chain.wait(CHAINED, LAST=True)
    _, _, lane = axes(W, 64, S.width, _x_layout(W))
    x_rows = x + ((first + lane).to(gl.int64) * x_stride_8 + group.to(gl.int64) * group_stride_8) * 8
    sums = add_parts(_multiply(stream, x_rows, lane < tokens - first, K, P, S))
    token = first + gl.arange(0, S.width, gl.SliceLayout(0, sums.type.layout))
    weight = None if input_factors is None else gl.load(input_factors + group * tokens + token, token < tokens, 0.0)
    values = finish(sums, factor, weight, bias, group * ROWS + gl.program_id(0) * 16 * S.tiles, P)
    column, place = _outputs(values, P)
    live = (place < tokens - first) & (column < N)
    gl.store(out + ((first + place) * gl.num_programs(2) + group) * N + column, values, live)
