"""Few pairs an expert: weights stream from global memory straight into the registers of mma.sync.

Tensors here have a leading warp axis. A warp computes `m_tiles` 16-row tiles. A program's warps take different parts
of K (split-K), and also different experts in `direct_down` and row groups in `sorted_gemv`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.gpu.gemm.common import CODE_WORDS, epilogue, load_factors, mma, slot_of
from nibblemoe.kernels.gpu.gemm.dequant import dequantize
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile


@gluon.constexpr_function
def acc_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def x_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, acc_layout(warps), 16)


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
def warps() -> gl.tensor:
    W: gl.constexpr = gl.num_warps()
    return gl.arange(0, W, gl.SliceLayout(1, gl.SliceLayout(2, acc_layout(W))))


@gluon.jit
def _load_weights(
    words: gl.tensor, words_live: gl.tensor, scales: gl.tensor, scales_live: gl.tensor, CFG: gl.constexpr
) -> gl.tuple:
    loaded: gl.tuple = (gl.load(scales, scales_live, 0, eviction_policy="evict_first"),)
    for tile in gl.static_range(gl.constexpr(CFG.m_tiles)):
        loaded += (gl.load(words + tile * 128, words_live, 0, eviction_policy="evict_first"),)
    return loaded


@gluon.jit
def prefetch_weights(
    weights: gl.tensor, expert: gl.tensor, live: gl.tensor,
    M: gl.constexpr, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Start each warp's stream; `expert` and `live` are [W]. Gives its pointers, the steps left, and the first load."""
    W: gl.constexpr = gl.num_warps()
    STEPS: gl.constexpr = (K + 63) // 64
    tile = gl.program_id(0) * CFG.m_tiles
    group = tile // 2 * CFG.groups + warps() // CFG.split_k % CFG.groups
    first = warps() % CFG.split_k * CFG.k_steps
    record = ((expert.to(gl.int64) * (M // 32) + group) * STEPS + first) * SPEC.record
    left = gl.where(live, STEPS - first, 0)
    _, step, word = axes(W, CFG.k_steps, 128, _lanes(W, CFG.k_steps, 4))
    words = weights + _per_warp(record, step) + (step * SPEC.record + tile % 2 * 128 + word)
    words_left = _per_warp(left, step) - step
    _, step, lane = axes(W, CFG.k_steps, 32, _lanes(W, CFG.k_steps, 1))
    scales = weights + _per_warp(record, step) + (step * SPEC.record + CODE_WORDS + lane // SPEC.lanes_per_scale)
    scales_left = _per_warp(left, step) - step
    return words, words_left, scales, scales_left, _load_weights(words, words_left > 0, scales, scales_left > 0, CFG)


@gluon.jit
def mainloop(
    prefetched: gl.tuple, x_rows: gl.tensor, x_live: gl.tensor, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    """Each warp's accumulators [W, 16 tiles, pairs]. The next weights load while these are multiplied."""
    W: gl.constexpr = gl.num_warps()
    STRIDE: gl.constexpr = CFG.split_k * CFG.k_steps
    words, words_left, scales, scales_left, loaded = prefetched
    warp, column, _ = axes(W, 64 * CFG.k_steps, x_live.shape[2], x_layout(W))
    column += warp % CFG.split_k * (64 * CFG.k_steps)
    x = x_rows + column
    acc: gl.tuple = ()
    for _tile in gl.static_range(gl.constexpr(CFG.m_tiles)):
        acc += (gl.zeros([W, 16, x_live.shape[2]], gl.float32, acc_layout(W)),)
    for step in range(0, (K + 63) // 64, STRIDE):
        tokens = gl.load(x, x_live if K % (64 * STRIDE) == 0 else x_live & (column < K - 64 * step), 0.0)
        x += 64 * STRIDE
        words += STRIDE * SPEC.record
        scales += STRIDE * SPEC.record
        following = _load_weights(words, words_left > step + STRIDE, scales, scales_left > step + STRIDE, CFG)
        updated: gl.tuple = ()
        for tile in gl.static_range(gl.constexpr(CFG.m_tiles)):
            a = dequantize(
                loaded[1 + tile].reshape(W * CFG.k_steps, 128), loaded[0].reshape(W * CFG.k_steps, 32),
                tile if CFG.m_tiles == 2 else gl.program_id(0) % 2, tokens.dtype, SPEC,
            )  # fmt: skip
            a = a.reshape(W, CFG.k_steps, 8, 4, 2, 16).permute(0, 4, 2, 1, 3, 5).reshape(W, 16, 64 * CFG.k_steps)
            a = gl.convert_layout(a, gl.DotOperandLayout(0, acc_layout(W), 16), assert_trivial=True)
            updated += (mma(a, tokens, acc[tile]),)
        acc, loaded = updated, following
    if CFG.m_tiles == 2:
        both = gl.join(acc[0], acc[1]).permute(0, 3, 1, 2).reshape(W, 32, x_live.shape[2])
        return gl.convert_layout(both, acc_layout(W), assert_trivial=True)
    else:
        return acc[0]


@gluon.constexpr_function
def _parts_layout(parts: int, rows: int, pairs: int, warps: int, gated: bool) -> gl.DistributedLinearLayout:
    """[parts, rows, pairs]: a thread has all the parts of its accumulators, and up's row beside the gate's."""
    registers = [[1 << bit, 0, 0] for bit in range(parts.bit_length() - 1)] + [[0, 8, 0]] * gated
    lanes = [[0, 0, 1], [0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0]]
    others = [[0, 1 << bit, 0] for bit in range(2, rows.bit_length() - 1) if bit != 3 or not gated]
    others += [[0, 0, 8]] * (pairs // 16)
    bits = warps.bit_length() - 1
    spread = (others + [[0, 0, 0]] * bits)[:bits]
    return gl.DistributedLinearLayout(registers + others[bits:], lanes, spread, [], [parts, rows, pairs])


@gluon.jit
def reduce_split_k(acc: gl.tensor, GATED: gl.constexpr = False) -> gl.tensor:
    """Warps' acc [parts, R, pairs] to [R, pairs], in one pass through shared memory where `gl.sum` alone takes two."""
    if acc.shape[0] > 1:
        acc = gl.convert_layout(acc, _parts_layout(acc.shape[0], acc.shape[1], acc.shape[2], gl.num_warps(), GATED))
    return gl.sum(acc, 0)


@gluon.jit
def _column_of(row: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The output column of a row of finished values."""
    if SPEC.gated:
        column = (row & -16) + row % 8 * 2 + row // 8 % 2
    else:
        column = (row & -32) + row % 8 * 4 + row // 8 % 4
    if SPEC.activation is not None:  # the next gemv reads columns in their natural order
        column = (column & -64) + column // 2 % 4 * 16 + column // 8 % 8 * 2 + column % 2
    return column


@gluon.jit
def outputs(values: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """For a program's finished values [R, pairs]: the output column of each row, and the pair of each column."""
    R: gl.constexpr = values.shape[0]
    row = gl.program_id(0) * R + gl.arange(0, R, gl.SliceLayout(1, values.type.layout))[:, None]
    return _column_of(row, SPEC), gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]


@gluon.jit
def _update(
    thin: gl.tensor, b: gl.tensor, pair: gl.tensor, expert: gl.tensor, row: gl.tensor, rank: gl.tensor,
    live: gl.tensor, SPEC: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """B[e] t at these stored rows. The eight ranks of the last axis, over which it sums, take turns."""
    B: gl.constexpr = SPEC.update
    EACH: gl.constexpr = B.size // SPEC.matrices
    column = _column_of(row // 16 * 8 + row % 8 if SPEC.gated else row, SPEC)
    place = column
    if SPEC.gated:
        place = 2 * column + row // 8 % 2 if B.interleaved else row // 8 % 2 * EACH + column
    b += expert.to(gl.int64) * B.strides[0] + (place * B.strides[2] + rank * B.strides[1])
    total = 0.0
    for first in gl.static_range(0, gl.constexpr(B.rank), 8):
        wanted = (rank < B.rank - first) & live
        given = gl.load(thin + pair * B.rank + first + rank, wanted, 0.0, cache_modifier=".cg")
        total += gl.load(b + first * B.strides[1], wanted & (column < EACH), 0.0).to(gl.float32) * given
    return gl.sum(total, len(row.shape) - 1)


@gluon.jit
def direct_up(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, slots: gl.tensor, ids: gl.tensor,
    routing_weights: gl.tensor, thin: gl.tensor, b: gl.tensor, out: gl.tensor, experts: gl.tensor, top_k: gl.tensor,
    x_stride_8: gl.tensor,
    M: gl.constexpr, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """One row of programs for each pair, unsorted. `routing_weights` is None unless they apply to the input.

    With an adapter, `thin` is all that the launch before it writes, and it runs beside that one.
    """
    W: gl.constexpr = gl.num_warps()
    if thin is None:
        pdl.wait(PDL)
    else:
        pdl.release(PDL)
    pair = gl.program_id(1)
    chosen = gl.load(ids + pair)
    if (chosen >= 0) & (chosen < experts):
        expert = chosen.to(gl.int32)
        prefetched = prefetch_weights(weights, warps() * 0 + slot_of(slots, expert), warps() >= 0, M, K, SPEC, CFG)
        factor = load_factors(factors, expert, SPEC)
        if routing_weights is not None:
            weight = gl.load(routing_weights + pair).to(gl.float32)
            factor = factor[0] * weight, factor[1] * weight
        _, _, lane = axes(W, 64, CFG.width, x_layout(W))
        x_rows = x + (pair // top_k).to(gl.int64) * x_stride_8 * 8 + lane * 0
        acc = reduce_split_k(mainloop(prefetched, x_rows, lane == 0, K, SPEC, CFG), SPEC.gated)
        if thin is not None:
            row = gl.program_id(0) * acc.shape[0] + gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
            rank = gl.arange(0, 8, gl.SliceLayout(0, acc.type.layout))[None, :]
            pdl.wait(PDL)
        update = None if thin is None else _update(thin, b, pair, expert, row[:, None], rank, True, SPEC)
        values = epilogue(acc, factor, None, bias, expert * M + gl.program_id(0) * 16 * CFG.m_tiles, SPEC, update)
        column, token = outputs(values, SPEC)
        gl.store(out + pair * (M // SPEC.matrices) + column + token * 0, values, token == 0)
    elif thin is not None:
        pdl.wait(PDL)  # or this launch could end before the one before it


@gluon.jit
def direct_down(
    h: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, slots: gl.tensor, ids: gl.tensor,
    routing_weights: gl.tensor, thin: gl.tensor, b: gl.tensor, out: gl.tensor, experts: gl.tensor, top_k: gl.tensor,
    hidden: gl.tensor,
    M: gl.constexpr, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """One row of programs for each token. Warps take its pairs, so the sum over warps is the combine."""
    W: gl.constexpr = gl.num_warps()
    # Read afresh, or the index would hold a register until the final sum, which 16 warps cannot spare.
    slot = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [warps() * 0], gl.int32, False, 1) // (
        32 * CFG.split_k
    )
    pair = gl.program_id(1) * top_k + slot
    chosen = gl.load(ids + pair, slot < top_k, -1, cache_modifier=".cg")
    live = (chosen >= 0) & (chosen < experts)
    expert = gl.where(live, chosen, 0).to(gl.int32)
    prefetched = prefetch_weights(weights, slot_of(slots, expert), live, M, K, SPEC, CFG)
    factor = gl.load(factors + expert, live, 0.0)
    if routing_weights is not None:
        weight = gl.load(routing_weights + pair, live, 0.0, cache_modifier=".cg").to(gl.float32)
    pdl.wait(PDL)
    _, _, lane = axes(W, 64, CFG.width, x_layout(W))
    x_rows = h + _per_warp(pair * K, lane) + lane * 0
    if thin is not None:
        warp, row, rank = axes(W, 16 * CFG.m_tiles, 8, acc_layout(W))
        row, adds = row + gl.program_id(0) * 16 * CFG.m_tiles, _per_warp(live, row) & (warp % CFG.split_k == 0)
        update = _update(thin, b, _per_warp(pair, row), _per_warp(expert, row), row, rank, adds, SPEC)
    acc = mainloop(prefetched, x_rows, (lane == 0) & _per_warp(live, lane), K, SPEC, CFG)
    acc *= _per_warp(factor, acc)
    if thin is not None:
        acc += update[:, :, None]
    if bias is not None:
        warp, row, _ = axes(W, 16 * CFG.m_tiles, 8, acc_layout(W))
        row += _per_warp(expert, acc) * M + gl.program_id(0) * 16 * CFG.m_tiles
        acc += gl.load(bias + row, _per_warp(live, acc) & (warp % CFG.split_k == 0), 0.0)
    if routing_weights is not None:
        acc *= _per_warp(weight, acc)
    values = reduce_split_k(acc)
    column, token = outputs(values, SPEC)
    gl.store(out + gl.program_id(1) * hidden + column + token * 0, values, (token == 0) & (column < hidden))


@gluon.jit
def sorted_gemv(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, slots: gl.tensor, row_to_token: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, x_stride_8: gl.tensor,
    M: gl.constexpr, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """One row of programs for each tile of pairs. Without `row_to_token`, x is in sorted order, as `out` is."""
    if row_to_token is not None:
        pdl.wait(PDL)
    expert, first, pairs = read_tile(tiles, gl.program_id(1), gl.num_programs(1))
    prefetched = prefetch_weights(weights, warps() * 0 + slot_of(slots, expert), warps() * 0 < pairs, M, K, SPEC, CFG)
    if row_to_token is None:
        pdl.wait(PDL)
    for BLOCK_N in gl.static_range(8, gl.constexpr(CFG.width + 1), 8):
        if (pairs > BLOCK_N - 8) & (pairs <= BLOCK_N):
            _compute_tile(
                x, factors, bias, row_to_token, input_weights, out, x_stride_8, prefetched, expert, first, pairs,
                BLOCK_N, M, K, SPEC, CFG,
            )  # fmt: skip


@gluon.jit
def _compute_tile(
    x: gl.tensor, factors: gl.tensor, bias: gl.tensor, row_to_token: gl.tensor, input_weights: gl.tensor,
    out: gl.tensor, x_stride_8: gl.tensor, prefetched: gl.tuple, expert: gl.tensor, first: gl.tensor, pairs: gl.tensor,
    BLOCK_N: gl.constexpr, M: gl.constexpr, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr,
) -> None:  # fmt: skip
    W: gl.constexpr = gl.num_warps()
    factor = load_factors(factors, expert, SPEC)
    _, _, lane = axes(W, 64, BLOCK_N, x_layout(W))
    token = first + lane if row_to_token is None else gl.load(row_to_token + first + lane, lane < pairs, 0)
    acc = mainloop(prefetched, x + token.to(gl.int64) * x_stride_8 * 8, lane < pairs, K, SPEC, CFG)
    acc = acc.reshape(CFG.groups, CFG.split_k, 32, BLOCK_N).permute(1, 0, 2, 3)
    acc = reduce_split_k(acc.reshape(CFG.split_k, 32 * CFG.groups, BLOCK_N), SPEC.gated)
    pair = gl.arange(0, BLOCK_N, gl.SliceLayout(0, acc.type.layout))
    weight = None if input_weights is None else gl.load(input_weights + first + pair, pair < pairs, 0.0)
    values = epilogue(acc, factor, weight, bias, expert * M + gl.program_id(0) * acc.shape[0], SPEC)
    column, sorted_row = outputs(values, SPEC)
    gl.store(out + (first + sorted_row) * (M // SPEC.matrices) + column, values, sorted_row < pairs)


@gluon.jit
def linear_gemv(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, input_factors: gl.tensor, out: gl.tensor,
    tokens: gl.tensor, N: gl.tensor, x_stride_8: gl.tensor, group_stride_8: gl.tensor,
    M: gl.constexpr, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """x [T, G, K] to out [T, G, N], on a grid of rows by tiles of tokens by groups. `input_factors` is [G, T]."""
    W: gl.constexpr = gl.num_warps()
    first, group = gl.program_id(1) * CFG.width, gl.program_id(2)
    if input_factors is None:
        pdl.wait(PDL)
    prefetched = prefetch_weights(weights, warps() * 0 + group, warps() >= 0, M, K, SPEC, CFG)
    factor = load_factors(factors, group, SPEC)
    if input_factors is not None:
        pdl.wait(PDL)
    _, _, lane = axes(W, 64, CFG.width, x_layout(W))
    x_rows = x + ((first + lane).to(gl.int64) * x_stride_8 + group.to(gl.int64) * group_stride_8) * 8
    acc = reduce_split_k(mainloop(prefetched, x_rows, lane < tokens - first, K, SPEC, CFG))
    token = first + gl.arange(0, CFG.width, gl.SliceLayout(0, acc.type.layout))
    weight = None if input_factors is None else gl.load(input_factors + group * tokens + token, token < tokens, 0.0)
    values = epilogue(acc, factor, weight, bias, group * M + gl.program_id(0) * 16 * CFG.m_tiles, SPEC)
    column, sorted_row = outputs(values, SPEC)
    live = (sorted_row < tokens - first) & (column < N)
    gl.store(out + ((first + sorted_row) * gl.num_programs(2) + group) * N + column, values, live)
