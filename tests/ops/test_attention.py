import random
from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from nibblemoe.kernels.tuning import attention as plan
from nibblemoe.measure.error import worst_row_error
from nibblemoe.ops.attention import paged_attention
from nibblemoe.reference.attention import paged_attention as reference
from tests.builders import poisoned, same_bits
from tests.paged import paged_batch

# The worst head's relative error. On a GPU the softmax weights are rounded once, and so is the result.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 1e-3}
FORCED = {
    "wgmma": lambda problem, *_: plan.wgmma(problem),
    "large": lambda problem, *_: plan.large_tile(problem),
    "small": lambda problem, *_: plan.small_tile(problem, 16),
    "split": lambda problem, *_: plan.small_tile(problem, 32)._replace(splits=6, filling=5),
}
WINDOWS = [
    {},
    {"causal": False},
    {"window_left": 0},
    {"window_left": 150},
    {"causal": False, "window_left": 7, "window_right": 140},
    {"causal": False, "window_right": 3, "scale": 0.3},
]


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in FORCED)])
def kernel(request, force):
    """A device. On the GPU, every call takes one kind of plan whatever its size."""
    if request.param == "cpu":
        return "cpu"
    if request.param == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    force(attention=FORCED[request.param])
    return "cuda"


def check(call, **options):
    with poisoned():
        out = paged_attention(*call, **options)
    assert (out.shape, out.dtype, out.device) == (call.query.shape, call.query.dtype, call.query.device)
    assert worst_row_error(out, reference(*call, **options)) < TOLERANCES[out.dtype], options
    assert same_bits(out, paged_attention(*call, **options))
    return out


@pytest.mark.parametrize("options", WINDOWS)
def test_the_reference_is_pytorchs_attention_on_the_gathered_cache(options):
    call = paged_batch([200], [170], dtype=torch.float32)
    keys, values = (cache[call.block_tables[0, :13]].transpose(0, 1).flatten(1, 2)[:, :200] for cache in call[1:3])
    right = 0 if options.get("causal", True) else options.get("window_right", 200)
    mask = torch.ones(170, 200, dtype=torch.bool).tril(30 + right).triu(30 - options.get("window_left", 200))
    expected = functional.scaled_dot_product_attention(
        call.query.transpose(0, 1), keys, values, mask, scale=options.get("scale"), enable_gqa=True
    )
    assert worst_row_error(reference(*call, **options), expected.transpose(0, 1)) < 1e-5


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "dtype", "index"),
    [
        (8, 2, 128, 16, torch.bfloat16, torch.int32),
        (2, 2, 64, 1, torch.float16, torch.int32),
        (7, 1, 256, 48, torch.float16, torch.int64),
        (20, 1, 64, 256, torch.bfloat16, torch.int64),
    ],
)
def test_prefill_and_decode_under_every_window(kernel, heads, kv_heads, size, block_size, dtype, index):
    layer = {"heads": heads, "kv_heads": kv_heads, "size": size, "block_size": block_size}
    lengths = [1, 0, 129, 700, 256, 5, 333]
    for counts in None, [1, 2, 129, 70, 0, 9, 1]:  # the second and the sixth have more queries than keys
        call = paged_batch(lengths, counts, **layer, dtype=dtype, index=index, device=kernel)
        for options in WINDOWS:
            check(call, **options)


def test_random_batches(kernel):
    draw = random.Random(0)
    for seed in range(12):
        lengths = [draw.choice([draw.randrange(40), draw.randrange(600)]) for _ in range(draw.randint(1, 9))]
        counts = [draw.choice([1, draw.randint(0, length)]) for length in lengths]
        sides = {name: draw.choice([None, draw.randrange(300)]) for name in ("window_left", "window_right")}
        check(paged_batch(lengths, counts, device=kernel, seed=seed), causal=draw.random() < 0.5, **sides)


def test_float32_and_any_head_size_on_the_cpu():
    check(paged_batch([300, 17], [290, 1], size=24, dtype=torch.float32), window_left=100)


@pytest.mark.parametrize("counts", [None, [150, 3]])
def test_keys_that_a_window_has_left_may_be_freed(kernel, counts):
    call = paged_batch([600, 400], counts, device=kernel)
    expected = check(call, window_left=37)
    for table, length, count in zip(call.block_tables, [600, 400], counts or [1, 1], strict=True):
        gone = torch.arange(length - count - 37, device=kernel)
        for cache in call.key_cache, call.value_cache:
            cache[table[gone // 16], :, gone % 16] = torch.nan
    assert same_bits(paged_attention(*call, window_left=37), expected)


@pytest.mark.parametrize("counts", [None, [140, 2, 1]])
def test_blocks_outside_the_cache_are_not_seen(kernel, counts):
    call = paged_batch([400, 40, 10], counts, index=torch.int64, device=kernel)
    tables = call.block_tables
    tables[0, 0], tables[0, 9], tables[0, 24] = -1, len(call.key_cache), 2**32 + int(tables[0, 1])
    tables[1, 1], tables[2, 0] = -(2**40), -1
    for options in {}, {"window_left": 20}:
        out = check(call, **options)
        assert out[0].any()
        assert not out[-1].any()


def test_lengths_are_clamped_to_the_table(kernel):
    call = paged_batch([64, 64, 64], index=torch.int64, device=kernel)
    call = call._replace(block_tables=call.block_tables[:, :4])
    expected = check(call)
    out = check(call._replace(seq_lens=torch.tensor([65, 2**32 + 1, -3], device=kernel)))
    assert same_bits(out[:2], expected[:2])
    assert not out[2].any()


def test_tokens_outside_the_offsets_give_zeros(kernel):
    call = paged_batch([90, 200], [100, 200], device=kernel)
    call.query[:40] = call.query[230:] = torch.nan
    out = check(call._replace(query_offsets=call.query_offsets.new_tensor([40, 100, 230])))
    assert not out[:40].any()
    assert not out[230:].any()
    check(call._replace(query=call.query[40:230], query_offsets=call.query_offsets.new_tensor([-5, 60, 999])))


def test_offsets_that_decrease_leave_nothing_unwritten(kernel):
    call = paged_batch([50] * 5, [40] * 5, device=kernel)
    with poisoned():
        out = paged_attention(*call[:5], call.query_offsets.new_tensor([150, 20, 2**31 - 1, -7, 90, 60]))
    assert out.isfinite().all()


def test_one_sequences_nan_stays_in_it(kernel):
    call = paged_batch([30, 30], [5, 5], device=kernel)
    expected = check(call)
    call.value_cache[call.block_tables[0, 0]] = torch.nan
    out = paged_attention(*call)
    assert out[:5].isnan().all()
    assert same_bits(out[5:], expected[5:])


def test_scores_far_outside_the_range_of_exp(kernel):
    call = paged_batch([500], [130], device=kernel)
    call.query.abs_().mul_(4)
    call.key_cache.sub_(8)  # every score is under -200
    check(call)


def test_views_of_larger_tensors(kernel):
    call = paged_batch([70, 300], [70, 33], device=kernel)
    expected = check(call)
    both = torch.stack([call.key_cache, call.value_cache], 1).transpose(2, 3).contiguous().transpose(2, 3)
    indices = [torch.stack([value, value], -1)[..., 1] for value in call[3:]]
    fused = torch.cat([call.query, call.query], 1)
    for query in fused[:, 8:], call.query.transpose(0, 1).contiguous().transpose(0, 1):
        out = torch.zeros_like(fused)
        assert same_bits(paged_attention(query, both[:, 0], both[:, 1], *indices, out=out[:, :8]), expected)
        assert not out[:, 8:].any()
    assert paged_attention(*call, out=call.query) is call.query
    assert same_bits(call.query, expected)


def test_empty_batches_tables_and_caches(device):
    assert paged_attention(*paged_batch([], device=device)).shape == (0, 8, 128)
    call = paged_batch([20], [3], device=device)
    no_sequences = call._replace(
        block_tables=call.block_tables[:0], seq_lens=call.seq_lens[:0], query_offsets=call.query_offsets[:1]
    )
    no_blocks = call._replace(key_cache=call.key_cache[:0], value_cache=call.value_cache[:0])
    for empty in no_sequences, no_blocks, call._replace(block_tables=call.block_tables[:, :0]):
        assert not check(empty).any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "counts"),
    [
        ([70000], None),
        ([9000, 3, 500] * 4, None),
        ([300] * 99, None),
        ([9000, 40], [24, 5]),
        ([3000, 1], [2500, 1]),
        ([400, 130, 0, 700] * 20, [400, 1, 0, 90] * 20),  # many tiles for each persistent program
    ],
)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_chosen_plans_on_large_batches(lengths, counts, size):
    check(paged_batch(lengths, counts, size=size, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [None, [150]])
def test_a_cache_of_more_than_two_to_the_31_elements(counts):
    call = paged_batch([200], counts, device="cuda")
    first = 2**31 // call.key_cache[0].numel()
    caches = [cache.new_empty(first + len(cache), *cache.shape[1:]) for cache in call[1:3]]
    caches[0][first:], caches[1][first:] = call[1:3]
    assert same_bits(paged_attention(call.query, *caches, call.block_tables + first, *call[4:]), check(call))


@pytest.mark.gpu
@pytest.mark.parametrize("batches", [[None, None], [[1900, 50, 2500], [3, 1500, 0]]])
def test_a_graph_replays_with_other_lengths(batches):
    call = paged_batch([2500] * 3, batches[0], device="cuda")
    paged_attention(*call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = paged_attention(*call)
    for lengths, counts in zip([[1999, 50, 700], [3, 1500, 0]], batches, strict=True):
        call.seq_lens.copy_(torch.tensor(lengths))
        call.block_tables.copy_(call.block_tables.roll(1, 0))
        if counts:
            call.query_offsets.copy_(torch.tensor([0, *accumulate(counts)]))
        graph.replay()
        assert same_bits(out, check(call))


@pytest.mark.parametrize("counts", [None, [20, 1]])
def test_opcheck(device, counts):
    call = paged_batch([40, 9], counts, device=device)
    arguments = *(value if value is None else value.nan_to_num() for value in call), None, 30, 0
    torch.library.opcheck(torch.ops.nibblemoe.paged_attention.default, arguments)
    torch.library.opcheck(torch.ops.nibblemoe.paged_attention_into.default, (torch.zeros_like(call.query), *arguments))


def test_it_compiles_whole_for_any_batch(device):
    def both(call, out):
        return paged_attention(*call, window_left=20, scale=0.1), paged_attention(*call, causal=False, out=out)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, counts in ([40, 9], [20, 3]), ([70, 5, 33], [7, 5, 2]), ([40, 9], None):
        call = paged_batch(lengths, counts, device=device)
        results = (function(call, torch.empty_like(call.query)) for function in (compiled, both))
        assert all(map(same_bits, *results))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("query", lambda x: x[0], ValueError, r"query must be \[T, heads, D\], got \(8, 128\)"),
        ("query", lambda x: x.double(), TypeError, "query must be bfloat16 or float16.*got torch.float64"),
        ("query", lambda x: x[:, :7], ValueError, r"divide the query's 7, got \(\d+, 2, 16, 128\)"),
        ("key_cache", lambda x: x[..., :64], ValueError, r"key_cache must be \[.*, 128\], got \(\d+, 2, 16, 64\)"),
        ("key_cache", lambda x: x.half(), TypeError, "key_cache must be bfloat16, got torch.float16"),
        ("value_cache", lambda x: x[:, :1], ValueError, r"value_cache must be \[\d+, 2, 16, 128\], got"),
        ("block_tables", lambda x: x.float(), TypeError, "block_tables must be int32 or int64, got torch.float32"),
        ("seq_lens", lambda x: x[:1], ValueError, r"seq_lens must be \[2\], got \(1,\)"),
        ("seq_lens", lambda x: x.tolist(), TypeError, "seq_lens must be a tensor, got list"),
        ("seq_lens", lambda x: x.to("meta"), ValueError, "seq_lens must be on .* like query, got meta"),
        ("query_offsets", lambda x: x[1:], ValueError, r"query_offsets must be \[3\], got \(2,\)"),
        ("query_offsets", lambda x: None, ValueError, r"block_tables must be \[5, width\], got \(2, "),
        ("window_left", lambda _: -1, ValueError, "window_left must be .* or None for no limit, got -1"),
        ("scale", lambda _: 0.0, ValueError, "scale must be positive and finite, got 0.0"),
    ],
)
def test_errors_name_the_argument(device, name, change, error, message):
    arguments = paged_batch([20, 9], [4, 1], device=device)._asdict()
    with pytest.raises(error, match=message):
        paged_attention(**arguments | {name: change(arguments.get(name))})


@pytest.mark.gpu
def test_what_only_the_gpu_refuses():
    with pytest.raises(ValueError, match=r"size 64, 128 or 256 on a GPU, got \(1, 8, 96\)"):
        paged_attention(*paged_batch([20], size=96, device="cuda"))
    call = paged_batch([20], device="cuda")
    with pytest.raises(ValueError, match="value_cache must have contiguous heads"):
        paged_attention(*call._replace(value_cache=call.value_cache.mT.contiguous().mT))
