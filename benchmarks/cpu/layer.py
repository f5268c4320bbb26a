"""One layer beside transformers' experts, which hold the same weights in bf16, in their fastest setting."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.cpu.harness import SETTINGS, Setting, print_heading, print_row, seconds_in_turns
from nibblemoe import Fp4Experts, reference
from nibblemoe.measure.error import TOLERANCE, worst_row_error
from nibblemoe.measure.inputs import Call, Weights, random_calls, random_weights
from nibblemoe.measure.shapes import SHAPES, Shape
from nibblemoe.measure.timing import mean_work

RUNS = 5
# For qwen3-30b. At one token the peer reads 3.5 times the bytes, at best at the memory's bandwidth, and we at half.
SPEED_TARGETS, BANDWIDTH_TARGET = {1: 1.75, 512: 1.0}, 0.5
_BATCHED_PAIRS = 16  # batched_mm copies an expert for each pair
_CONTENDING = 2  # a setting that takes longer than this many times the fastest's at first is not timed again
_PEER_TOLERANCE = 3e-2  # it rounds its weights and each step to bf16


def run(shape: Shape, token_counts: Sequence[int]) -> list[str]:
    """Print each row's run with the median speed-up, and return the targets that were missed."""
    if shape.activation != "silu" or shape.biases:
        raise SystemExit(f"the peer is Qwen3's module, which has plain SwiGLU and no biases; got {shape}")
    weights = random_weights(shape)
    ours, peer, memory = Fp4Experts(**weights.arguments()), _peer(shape, weights), torch.ones(2**27)

    def theirs(setting: Setting, call: Call) -> torch.Tensor:
        peer.config._experts_implementation = setting.experts
        with setting.applied():
            return peer(*call)

    missed, has_targets = [], shape == SHAPES["qwen3-30b"]
    print_heading(
        "Tokens", "nibblemoe, ms", "Peer, ms", "Setting", "Speed-up", "Range", "GB/s", "Of memory's", "GFLOPS"
    )
    for tokens in token_counts:
        calls = [Call(x, ids.long(), shares.bfloat16()) for x, ids, shares in random_calls(shape, tokens, 64)]
        settings = [each for each in SETTINGS if each.experts != "batched_mm" or tokens * shape.top_k <= _BATCHED_PAIRS]
        expected = reference.fp4_experts(*calls[0], **weights.arguments())
        if worst_row_error(ours(*calls[0]), expected) > TOLERANCE or any(
            worst_row_error(theirs(setting, calls[0]), expected) > _PEER_TOLERANCE for setting in settings
        ):
            raise SystemExit(f"a contender differs from the reference at {tokens} tokens")
        peers = {str(setting): [partial(theirs, setting, call) for call in calls] for setting in settings}
        first = seconds_in_turns(peers, rounds=1)
        peers = {name: each for name, each in peers.items() if first[name] <= _CONTENDING * min(first.values())}
        contenders = {"ours": [partial(ours, *call) for call in calls], "memory": [memory.sum]} | peers
        runs = sorted((seconds_in_turns(contenders) for _ in range(RUNS)), key=partial(_speed_up, peers))
        seconds, speed_ups = runs[RUNS // 2], [_speed_up(peers, each) for each in runs]
        work, speed_up, fastest = mean_work(shape, calls), speed_ups[RUNS // 2], min(peers, key=seconds.get)
        rate, bandwidth = work.weight_bytes / seconds["ours"], memory.nbytes / seconds["memory"]
        times = [f"{1e3 * seconds[name]:.3g}" for name in ("ours", fastest)]
        gains = f"{speed_up:.2f}", f"{speed_ups[0]:.2f} to {speed_ups[-1]:.2f}"
        rates = f"{rate / 1e9:.1f}", f"{rate / bandwidth:.0%} of {bandwidth / 1e9:.1f}"
        print_row(tokens, *times, fastest, *gains, *rates, f"{work.flop / seconds['ours'] / 1e9:.0f}")
        if has_targets and speed_up < SPEED_TARGETS.get(tokens, 0):
            missed.append(f"a speed-up of {SPEED_TARGETS[tokens]} at {tokens} tokens")
        if has_targets and tokens == 1 and rate < BANDWIDTH_TARGET * bandwidth:
            missed.append(f"{BANDWIDTH_TARGET:.0%} of the memory's bandwidth at 1 token")
    return missed


def _speed_up(peers: Iterable[str], seconds: Mapping[str, float]) -> float:
    return min(seconds[name] for name in peers) / seconds["ours"]


def _peer(shape: Shape, weights: Weights) -> Qwen3MoeExperts:
    config = Qwen3MoeConfig(hidden_size=shape.hidden, moe_intermediate_size=shape.inner, num_experts=shape.experts)
    with torch.device("meta"):
        peer = Qwen3MoeExperts(config).bfloat16()
    peer.to_empty(device="cpu")
    for expert in range(shape.experts):
        peer.gate_up_proj[expert] = torch.cat([weights.gate[expert].dequantize(), weights.up[expert].dequantize()])
        peer.down_proj[expert] = weights.down[expert].dequantize()
    return peer
