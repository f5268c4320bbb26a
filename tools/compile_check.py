"""Compile the kernels without a GPU, and fail on spills, too much shared memory, or an unsafe or serialised wgmma.

python -m tools.compile_check            one of each kernel for each architecture, and each way of dequantising
python -m tools.compile_check --all      every tile, with every way of dequantising and every epilogue
python -m tools.compile_check --digests  also a line for each launch, which changes only if its machine code does
"""

import argparse
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from itertools import product
from typing import NamedTuple

import torch
import triton

from nibblemoe.formats.activation import ACTIVATIONS, Activation
from nibblemoe.kernels.gpu.moe.experts import meta_launches, possible_launches
from nibblemoe.kernels.gpu.runtime.launch import Launch, compile_launch
from nibblemoe.kernels.spec import LayerSpec
from nibblemoe.kernels.tuning.device import GPUS, H100, Gpu, gpu_for
from nibblemoe.kernels.tuning.plans import Direct, Gemv, Plan
from nibblemoe.measure.shapes import SHAPES
from tools import cases as families
from tools import sass
from tools.tiles import covering_plans, most_top_k, packed_on_meta

FAMILIES = ["experts", *(module.name for module in pkgutil.iter_modules(families.__path__))]


class Case(NamedTuple):
    layer: LayerSpec
    top_k: int = 8
    dtype: torch.dtype = torch.bfloat16
    biased: bool = False
    plan: Plan | None = None  # in place of those that the rules choose


def _activation(name: str, limit: float | None = None, gated: bool = True) -> dict:
    return {"activation": Activation.checked(name, limit, None, gated=gated), "gated": gated}


_PLAIN = LayerSpec("nvfp4", 256, 2048, 512, **_activation("silu"))
_RAGGED = LayerSpec("mxfp4", 4096, 2880, 736, **_activation("swiglu_oai"), weight_on_input=True)
_FULL_RANGE = {"format": "mxfp4", "full_range_up": True, "full_range_down": True}


def covering_cases() -> Iterator[Case]:
    yield Case(_PLAIN)
    yield Case(replace(_RAGGED, precision="w4a8"), 16, torch.float16, biased=True)
    yield Case(replace(_PLAIN, **_FULL_RANGE, **_activation("relu2", gated=False)), 64)


def all_cases() -> Iterator[Case]:
    yield from covering_cases()
    for shape in SHAPES.values():
        sizes = shape.format, shape.experts, shape.hidden, shape.inner
        yield Case(LayerSpec(*sizes, **_activation(shape.activation)), shape.top_k, biased=shape.biases)
    for top_k in range(17, 65, 7):
        yield Case(_PLAIN, top_k)
    decodings = product(({"format": "nvfp4"}, {"format": "mxfp4"}, _FULL_RANGE), (torch.bfloat16, torch.float16))
    ungated = replace(_RAGGED, **_activation("gelu", gated=False))
    for (decoding, dtype), layer in product(decodings, (_PLAIN, _RAGGED, ungated)):
        yield Case(replace(layer, **decoding, precision="w4a8"), 8, dtype, biased=layer is not _PLAIN)
    for plan in covering_plans():
        if isinstance(plan, Direct | Gemv):  # the cases above and below reach the others
            yield Case(_PLAIN, most_top_k(plan), plan=plan)
            yield Case(replace(_RAGGED, hidden=2912, **_FULL_RANGE), most_top_k(plan), torch.float16, True, plan)
    for name, form in ACTIVATIONS.items():
        yield Case(replace(_PLAIN, **_activation(name, 10.0), precision="w4a8"))
        yield Case(replace(_RAGGED, **_activation(name, 10.0)), biased=True)
        yield Case(replace(_PLAIN, **_activation(name)))
        if not form.needs_gate:
            yield Case(replace(_PLAIN, **_activation(name, gated=False)))


def distinct_launches(cases: list[Case], gpu: Gpu) -> list[Launch]:
    found = {}
    for layer, top_k, dtype, biased, plan in cases:
        layer = layer if gpu.fp8 else replace(layer, precision="w4a16")
        up, down = (packed_on_meta(side, biased, layer.block_scaled) for side in (layer.up, layer.down))
        dtypes = (dtype, torch.int64, dtype) if biased else (dtype, torch.int32, torch.float32)
        if plan is not None:
            launches = meta_launches(layer, up, down, top_k, dtypes, plan, gpu)
        else:
            twins = layer, replace(layer, portable=True)
            launches = [
                each for twin in twins for each in possible_launches(twin, up, down, 1 << 20, top_k, dtypes, gpu)
            ]
        found |= {launch.variant(): launch for launch in launches}
    return list(found.values())


def family_launches(family: str, gpu: Gpu, everything: bool) -> list[Launch]:
    """Those of the fused layer, or of a module in `tools.cases`."""
    if family == "experts":
        return distinct_launches(list(all_cases() if everything else covering_cases()), gpu)
    listed = import_module(f"{families.__name__}.{family}").launches(gpu, everything)
    return list({launch.variant(): launch for launch in listed}.values())


def examine(launch: Launch, gpu: Gpu) -> tuple[str, list[str]]:
    """The launch's digest, and its faults."""
    compiled = compile_launch(launch, gpu)
    binary = sass.disassemble(compiled.asm["cubin"])
    found = [f"wgmma operand race at {race}" for race in sass.operand_races(binary.instructions)[:3]]
    if binary.spilled_bytes:
        found.append(f"spills {binary.spilled_bytes} bytes at {binary.registers} registers")
    if (shared := compiled.metadata.shared + binary.static_shared_bytes) > gpu.shared_bytes:
        found.append(f"needs {shared} bytes of shared memory, of {gpu.shared_bytes}")
    if sass.is_serialised(binary.instructions):
        found.append("ptxas serialised its wgmma instructions")
    return f"{binary.digest} {compiled.metadata.num_warps} warps {shared} bytes", found


_jobs: list[tuple[Launch, Gpu]] = []  # the workers are forked, and inherit these


def _check(index: int) -> tuple[str, list[str]]:
    launch, gpu = _jobs[index]
    types = [str(getattr(argument, "dtype", "-")).removeprefix("torch.") for argument in launch.arguments[:8]]
    try:
        digest, found = examine(launch, gpu)
    except Exception as error:
        while isinstance(error.__cause__, triton.CompilationError):  # to the innermost call
            error = error.__cause__
        digest, found = "-", ["does not compile:\n" + "\n".join(str(error).splitlines()[-4:])]
    name = launch.kernel.__name__
    faults = [f"sm_{gpu.arch} {name} {types} {launch.constants}: {fault}" for fault in found]
    return f"sm_{gpu.arch} {digest} {name}", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--digests", action="store_true")
    parser.add_argument("--arch", type=int, nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for arch, family in product(options.arch, options.family):
        gpu = gpu_for(arch, H100.num_sms)  # one list for all; `covering_plans` has the tiles of other SM counts
        _jobs.extend((launch, gpu) for launch in family_launches(family, gpu, options.all))
    failed = 0
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for digest, faults in pool.imap(_check, range(len(_jobs))):
            failed += bool(faults)
            for line in [digest] * options.digests + faults:
                print(line, flush=True)
    print(f"triton {triton.__version__}: {len(_jobs)} kernels compiled, {failed} with faults")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
