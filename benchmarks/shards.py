"""Time DeepSeek-V4-Pro's expert shards on one GPU, and estimate from them the experts' time on 8 to 64.

    python -m benchmarks.shards measure build/shards.json
    python -m benchmarks.shards estimate build/shards.json    # needs no GPU

A step waits for its slowest rank, so each random routing is timed as the rank with the most work would see it.
"""

import argparse
import copy
import statistics
import sys
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks import results, timers
from nibblemoe import Fp4Experts, reference
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.layers.shard import ExpertsShard, Whole
from nibblemoe.layers.share import Cut, Share
from nibblemoe.measure import timing
from nibblemoe.measure.error import TOLERANCE, worst_row_error
from nibblemoe.measure.inputs import Call, random_calls, random_weights
from nibblemoe.measure.shapes import SHAPES, Shape
from nibblemoe.parallel.dispatch import round_trip, share_of_tokens, token_bytes, tune_for_arrivals
from nibblemoe.parallel.ranks import Ranks

MODEL, LAYERS = replace(SHAPES["deepseek-v4-pro"], experts=384), 61
GPUS, NODE = (8, 16, 32, 64), 8
REPLICATED_TOKENS, OWN_TOKENS = (1, 16, 256), (16, 1024)  # in all, and on each rank
DTYPE = torch.bfloat16
_CHECKED_ROWS = 16


class Case(NamedTuple):
    gpus: int
    tensor: int  # ranks that share an expert
    own_tokens: bool
    tokens: int  # in the whole step

    @property
    def share(self) -> Share:
        """The last share of the experts, whose ids, like most, need an offset."""
        size = self.gpus // self.tensor
        return Share(Cut(size - 1, size), Cut(0, self.tensor))


def cases() -> list[Case]:
    replicated = [Case(n, tensor, False, tokens) for tokens in REPLICATED_TOKENS for tensor in (1, NODE) for n in GPUS]
    return replicated + [Case(n, 1, True, n * tokens) for tokens in OWN_TOKENS for n in GPUS]


class Bench:
    """One share of a layer of random weights, and the calls that the busiest rank with such a share would get."""

    def __init__(self, shape: Shape, share: Share, device: torch.device):
        self.shape, self.device = shape, device
        self.whole = Whole(shape.format, shape.experts, shape.hidden, shape.inner, shape.gated, {})
        self.experts, inner = share.ranges(self.whole)
        self.arguments = random_weights(replace(shape, experts=len(self.experts), inner=len(inner)), device).arguments()
        local = Fp4Experts(**self.arguments, total_experts=shape.experts)
        self.shard = ExpertsShard(self.whole, share, local, device)

    def calls(self, case: Case, count: int) -> list[Call]:
        routings = random_calls(replace(self.shape, hidden=32), case.tokens, count, device=self.device)
        return [self._at_busiest_rank(case, ids, weights) for _, ids, weights in routings]

    def _at_busiest_rank(self, case: Case, ids: torch.Tensor, weights: torch.Tensor) -> Call:
        """Renumber the experts so that ours are those of the rank with the most of them in use, then the most pairs."""
        pairs = ids.flatten().bincount(minlength=self.shape.experts).view(-1, len(self.experts))
        busiest = ((pairs > 0).sum(1) * ids.numel() + pairs.sum(1)).argmax().item()
        ids = (ids + self.experts.start - busiest * len(self.experts)) % self.shape.experts
        if case.own_tokens:
            arrived = (ids >= self.experts.start).any(1)
            ids, weights = ids[arrived], weights[arrived]
        return Call(torch.randn(len(ids), self.shape.hidden, dtype=DTYPE, device=self.device), ids, weights)

    def tune(self, case: Case) -> None:
        self.shard.local.total_experts = self.shape.experts
        if case.own_tokens:
            tune_for_arrivals(self.shard, self.shape.top_k)

    def launches(self, case: Case, calls: list[Call], gpu: Gpu) -> list:
        from nibblemoe.kernels.gpu.moe.experts import meta_launches

        self.tune(case)
        local, top_k, dtypes = self.shard.local, self.shape.top_k, (DTYPE, torch.int32, torch.float32)
        chosen = {rules.experts(local._spec, len(call.x), top_k, gpu, False) for call in calls}
        stored = local._spec, local._up.packed, local._down.packed
        return [launch for each in chosen for launch in meta_launches(*stored, top_k, dtypes, each, gpu)]

    def measure(self, case: Case, calls: list[Call]) -> dict:
        self.tune(case)
        x, ids, weights = (tensor[:_CHECKED_ROWS] for tensor in calls[0])
        expected = reference.fp4_experts(x, ids - self.experts.start, weights, **self.arguments)
        error = worst_row_error(self.shard(*calls[0])[:_CHECKED_ROWS], expected)
        if not error < TOLERANCE:
            raise RuntimeError(f"{case}: the shard's output is {error:.3g} from the reference")
        copies = [self.shard, copy.deepcopy(self.shard), copy.deepcopy(self.shard)]  # so that L2 is cold
        runs = [partial(copies[index % len(copies)], *call) for index, call in enumerate(calls)]
        time = timing.graph_microseconds(runs) if self.device.type == "cuda" else timing.cpu_microseconds(runs, 0)
        row = case._asdict() | {"rows": statistics.fmean(len(call.x) for call in calls), "shard_us": time}
        print(f"{case}: {row['rows']:.0f} rows, {time:.1f} µs, error {error:.1e}", file=sys.stderr, flush=True)
        return row | {"error": error}

    def dispatch_microseconds(self, call: Call) -> float:
        """Wall time of a round trip of as many rows in a world of one, with no expert to run: all but the links."""
        trip = [partial(round_trip, ExpertsShard(self.whole, Share(), None, self.device), Ranks.of(None), *call)]
        return timers.eager_microseconds(trip) if self.device.type == "cuda" else timing.cpu_microseconds(trip, 0)


def measure(shape: Shape, chosen: list[Case], device: torch.device) -> dict:
    on_gpu = device.type == "cuda"
    benches = {share: Bench(shape, share, device) for share in {case.share for case in chosen}}
    calls = {case: benches[case.share].calls(case, 24 if on_gpu and case.tokens <= 1024 else 3) for case in chosen}
    if on_gpu:
        from nibblemoe.kernels.gpu.runtime.launch import launcher

        card = launcher(torch.cuda.current_device())  # compiles side by side
        card.prepare([each for case in chosen for each in benches[case.share].launches(case, calls[case], card.gpu)])
    rows = [benches[case.share].measure(case, calls[case]) for case in chosen]
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for case, row in zip(chosen, rows, strict=True):
            row["dispatch_us"] = benches[case.share].dispatch_microseconds(calls[case][0]) if case.own_tokens else 0
    finally:
        dist.destroy_process_group()
    card = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    versions = {"torch": torch.__version__, "triton": metadata.version("triton")}
    return {"card": card, "versions": versions, "shape": asdict(shape), "rows": rows}


@dataclass(frozen=True)
class Links:
    """Assumed, not measured. Rates are for one GPU in one direction; a latency is that of one collective."""

    node_gigabytes_per_second: float = 360  # 80% of an H100's NVLink
    network_gigabytes_per_second: float = 40  # 80% of 400 Gb/s
    node_latency_us: float = 15
    network_latency_us: float = 40

    def latency(self, gpus: int) -> float:
        return self.node_latency_us if gpus <= NODE else self.network_latency_us

    def transfer(self, within: float, between: float) -> tuple[float, float]:
        """Microseconds for these bytes within a node, and for those between nodes."""
        return within / self.node_gigabytes_per_second / 1e3, between / self.network_gigabytes_per_second / 1e3


def exchange(shape: Shape, row: dict, links: Links) -> tuple[float, float]:
    """The bytes that the busiest GPU sends in one layer, and the microseconds that they take."""
    gpus, row_bytes = row["gpus"], shape.hidden * DTYPE.itemsize
    if not row["own_tokens"]:  # a ring within each node, and then one between nodes for each GPU's part
        size, nodes = row["tokens"] * row_bytes, gpus // NODE
        within, between = 2 * size * (NODE - 1) / NODE, 2 * size / NODE * (nodes - 1) / nodes
        return within + between, links.latency(gpus) + sum(links.transfer(within, between))
    out = row["tokens"] * share_of_tokens(shape.experts, shape.experts // gpus, shape.top_k)
    size = out * token_bytes(shape.hidden, shape.top_k, DTYPE) + row["rows"] * row_bytes
    within, between = size * (NODE - 1) / gpus, size * (gpus - NODE) / gpus
    return within + between, 3 * links.latency(gpus) + max(links.transfer(within, between))


def estimate(run: dict, links: Links) -> str:
    """A Markdown table."""
    shape = Shape(**run["shape"])
    lines = [
        "| Form | Tokens a step | GPUs | Shard, µs | Dispatch, µs | Sent, kB | Links, µs | Step, ms | Per token, µs |",
        "|---|" + "--:|" * 8,
    ]
    for row in run["rows"]:
        sent, link = exchange(shape, row, links)
        step = LAYERS * (row["shard_us"] + row["dispatch_us"] + link)
        form = "own tokens" if row["own_tokens"] else "replicated" + f", tensor {row['tensor']}" * (row["tensor"] > 1)
        dispatch = f"{row['dispatch_us']:.0f}" if row["own_tokens"] else "-"
        each = step / row["tokens"]
        cells = form, row["tokens"], row["gpus"], f"{row['shard_us']:.0f}", dispatch, f"{sent / 1e3:.0f}", f"{link:.0f}"
        lines.append(f"| {' | '.join(map(str, cells))} | {step / 1e3:.1f} | {each:.{int(each < 100)}f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "estimate"])
    parser.add_argument("file", type=Path, help="the shards' times, as JSON")
    for field in fields(Links):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=float, default=field.default, metavar="N")
    options = parser.parse_args()
    if options.action == "measure":
        if not torch.cuda.is_available():
            parser.error("measure needs a CUDA device")
        options.file.parent.mkdir(parents=True, exist_ok=True)
        results.save(measure(MODEL, cases(), torch.device("cuda", torch.cuda.current_device())), options.file)
    run = results.load(options.file)
    print(f"An estimate, from shards timed on {run['card']}\n")
    print(estimate(run, Links(**{field.name: getattr(options, field.name) for field in fields(Links)})))


if __name__ == "__main__":
    main()
