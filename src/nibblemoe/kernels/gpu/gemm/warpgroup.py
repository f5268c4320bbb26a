"""wgmma at any width, with the weights in registers and the tokens in shared memory.

This is PTX because Gluon's tensors are powers of two, and a width made of several instructions costs more than one of
that width. Registers are passed as tensors [8, 128], four to a lane. An accumulator has one for every 8 pairs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

REGISTERS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0]))


@gluon.jit
def zeros(WIDTH: gl.constexpr) -> gl.tuple:
    acc: gl.tuple = ()
    for _ in gl.static_range(WIDTH // 8):
        acc += (gl.zeros([8, 128], gl.float32, REGISTERS),)
    return acc


@gluon.constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@gluon.constexpr_function
def _constraints(sums: int, others: int) -> str:
    return ",".join(["=f"] * 4 * sums + [str(tied) for tied in range(4 * sums)] + ["r"] * 4 * others)


@gluon.constexpr_function
def _multiply_asm(sums: int, parts: int, dtype: gl.dtype) -> str:
    """The operands are the sums twice, the parts of A, the tokens' address over 16, and the step.

    A part holds a lane's four words: two of its upper row, and two of its lower. An instruction takes two parts.
    """
    fp8, acc, tokens = dtype.is_fp8(), ", ".join(f"${each}" for each in range(4 * sums)), 8 * sums + 4 * parts
    kind = "32.f32.e4m3.e4m3" if fp8 else "16.f32.f16.f16" if dtype.is_fp16() else "16.f32.bf16.bf16"
    layout = 2 << 30 | 32 if fp8 else 1 << 30 | 64  # of a descriptor: the swizzle, and the bytes of 8 rows over 16
    lines = ["{ .reg .b32 low; .reg .b64 b; .reg .pred add;", f"setp.ne.u32 add, ${tokens + 4}, 0;"]
    lines.append("wgmma.fence.sync.aligned;")
    for k in range(parts):
        word, part = divmod(2 * k, parts)
        a = ", ".join(f"${8 * sums + 4 * part + word + each}" for each in (0, 2, 4, 6))
        flags = f"{1 if k else 'add'}, 1, 1{'' if fp8 else ', 0'}"
        lines.append(f"add.u32 low, ${tokens}, {2 * k}; mov.b64 b, {{low, {layout}}};")
        lines.append(f"wgmma.mma_async.sync.aligned.m64n{8 * sums}k{kind} {{{acc}}}, {{{a}}}, b, {flags};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.jit
def multiply(a: gl.tuple, tokens_16: gl.tensor, acc: gl.tuple, step: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """Start acc + a @ tokens^T over one step. Step 0 ignores what `acc` holds."""
    return gl.inline_asm_elementwise(
        _multiply_asm(len(acc), len(a), dtype), _constraints(len(acc), len(a) + 2), acc + a + (tokens_16, step),
        _floats(len(acc)), False, 4,
    )  # fmt: skip


@gluon.jit
def wait(acc: gl.tuple) -> gl.tuple:
    asm: gl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(asm, _constraints(len(acc), 0), acc, _floats(len(acc)), False, 4)


@gluon.jit
def as_matrix(acc: gl.tuple, START: gl.constexpr) -> gl.tensor:
    """The sums of 16 pairs, as [128, 16]."""
    both = gl.join(acc[START // 8], acc[START // 8 + 1])
    return both.reshape(8, 8, 4, 2, 2, 2).permute(0, 3, 1, 5, 2, 4).reshape(128, 16)
