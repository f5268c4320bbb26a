"""Build FlashInfer's CUTLASS layer for Hopper, with only the kernels that an MXFP4 prefill can use. It needs no GPU.

Its own build compiles every type and tile: 246 units, for many hours of a core. Here a tile that was left out raises
when it is tried, and a function for another type aborts.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.peers import FLASHINFER, FLASHINFER_LIBRARY, FOLDER

WORK = FOLDER / "flashinfer-build"
PACKAGES = (
    f"flashinfer-python=={FLASHINFER}", "apache-tvm-ffi==0.1.16",
    "nvidia-cublas~=13.0.0", "nvidia-curand~=10.4.0", "nvidia-cuda-nvrtc~=13.0.0",  # for their headers
)  # fmt: skip
DATA = WORK / "flashinfer/data"
LLM = DATA / "csrc/nv_internal/tensorrt_llm"
KERNELS = LLM / "kernels/cutlass_kernels"
BACKEND = DATA / "csrc/fused_moe/cutlass_backend"
INCLUDES = (
    LLM.parent, LLM.parent / "include", LLM / "cutlass_extensions/include", KERNELS / "include", KERNELS, BACKEND,
    KERNELS / "moe_gemm", DATA / "cccl/cub", DATA / "cccl/libcudacxx/include", DATA / "cccl/thrust", DATA / "include",
    DATA / "csrc", DATA / "cutlass/include", DATA / "cutlass/tools/util/include", DATA / "spdlog/include",
    WORK / "tvm_ffi/include", WORK / "tvm_ffi/3rdparty/dlpack/include", WORK / "nvidia/cu13/include",
)  # fmt: skip
DEFINES = (
    "NDEBUG", "COMPILE_HOPPER_TMA_GEMMS", "COMPILE_HOPPER_TMA_GROUPED_GEMMS", "ENABLE_BF16", "ENABLE_FP8", "ENABLE_FP4",
    "ENABLE_FP8_BLOCK_SCALE", "USING_OSS_CUTLASS_MOE_GEMM", "CUTLASS_ENABLE_GDC_FOR_SM90=1",
    "CUTLASS_MIXED_GEMM_FP4_FP8_PREPROCESSED_SIGNS=1", "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",
    "FLASHINFER_SM90_MOE_H100_PREBUILT_D_DESCRIPTOR=1",
    *(f"FLASHINFER_ENABLE_{name}" for name in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2", "FP8_E8M0", "FP4_E2M1")),
)  # fmt: skip
FLAGS = (
    "-std=c++17", "-O3", "-use_fast_math", "--expt-relaxed-constexpr", "-static-global-template-stub=false", "-w",
    "-Xcompiler=-fPIC", "-Xfatbin=-compress-all", "-gencode=arch=compute_90a,code=sm_90a",
)  # fmt: skip
SOURCES = (
    BACKEND / "flashinfer_cutlass_fused_moe_binding.cu", KERNELS / "cutlass_heuristic.cpp",
    KERNELS / "moe_gemm/moe_gemm_tma_warp_specialized_input.cu", KERNELS / "moe_gemm/moe_gemm_mixed_utils.cu",
    *(LLM.parent / f"cpp/common/{name}.cpp" for name in ("envUtils", "logger", "stringUtils", "tllmException")),
    LLM.parent / "cpp/common/memoryUtils.cu",
)  # fmt: skip

# Weight rows, pairs and K of a tile; its cluster; its schedule. The last one sizes the workspace.
TILES = [
    *product([(128, 128, 128), (128, 256, 128), (256, 128, 128)], [(1, 1), (2, 1), (1, 2)], ["Cooperative"]),
    *product([(128, 64, 128), (128, 128, 128)], [(1, 1)], ["Pingpong"]),
    *product([(128, 32, 128), (128, 64, 128), (128, 64, 256)], [(1, 1)], ["Cooperative"]),
]
BF16, FP8, FOLDED = "__nv_bfloat16", "__nv_fp8_e4m3", "Sm90Wfp4Afp8ScaleMode::kHummingPreMmaE8M0"
# For w4a16 and for w4a8: the type that is multiplied, its scales' mode, and the arguments of two classes.
PRECISIONS = (
    (BF16, "kPostMma", f"{BF16}, Fp4Type, {BF16}", f"{BF16}, Fp4Type"),
    (FP8, "kPreMmaE8M0", f"{FP8}, Fp4Type, {BF16}, {BF16}, false, {FOLDED}",
     f"{FP8}, Fp4Type, {BF16}, {BF16}, {BF16}, false, {FOLDED}"),
)  # fmt: skip


def _unit(header: str, namespace: str, *lines: str) -> str:
    return "\n".join([f'#include "{header}"', f"namespace tensorrt_llm::kernels::{namespace} {{", *lines, "}"])


def _tile(kind: str, mode: str, tile: tuple[int, ...], cluster: tuple[int, int], schedule: str) -> str:
    shapes = (f"cute::Shape<{', '.join(f'cute::Int<{size}>' for size in each)}>" for each in (tile, (*cluster, 1)))
    arguments = (
        kind, "SafeFP4", BF16, "cutlass_extensions::EpilogueOpDefault", *shapes,
        f"cutlass::gemm::KernelTmaWarpSpecialized{schedule}", "cutlass::epilogue::TmaWarpSpecializedCooperative",
        "cutlass::WeightOnlyQuantOp::FINEGRAINED_SCALE_ONLY", f"cutlass::gemm::collective::MixedInputScaleMode::{mode}",
    )  # fmt: skip
    parameters = f"GroupedGemmInput<{kind}, SafeFP4, {BF16}, {BF16}>, TmaWarpSpecializedGroupedGemmInput, int, size_t*"
    return f"template void sm90_generic_mixed_moe_gemm_kernelLauncher<{', '.join(arguments)}>({parameters});"


def _left_out(name: str, more: str = "") -> str:
    """The linker takes the first definition of an instance, and so this one only where no tile was built."""
    types = "class T, class W, class O, class E, class S, class C, class M, class P, cutlass::WeightOnlyQuantOp Q"
    return f"""template <{types}, cutlass::gemm::collective::MixedInputScaleMode Mode{more}>
    __attribute__((noipa)) void sm90_generic_mixed_moe_{name}_kernelLauncher(
        GroupedGemmInput<T, W, O, O>, TmaWarpSpecializedGroupedGemmInput, int, size_t*) {{
        TLLM_THROW("not built");
    }}"""


def units() -> dict[str, str]:
    """In the order in which they are linked."""
    found, launcher = {}, "launchers/moe_gemm_tma_ws_mixed_input_launcher.inl"
    for kind, mode, _, _ in PRECISIONS:
        for first in range(0, len(TILES), 7):
            instances = (_tile(kind, mode, *tile) for tile in TILES[first : first + 7])
            found[f"tiles_{mode}_{first}"] = _unit(launcher, "cutlass_kernels_oss", *instances)
    missing = _left_out("gemm"), _left_out("small_k", ", cutlass_extensions::MainloopScheduleType K")
    gemms = (f"template class MoeGemmRunner<{arguments}>;" for _, _, arguments, _ in PRECISIONS)
    layers = (f"template class CutlassMoeFCRunner<{arguments}>;" for *_, arguments in PRECISIONS)
    dispatch = "moe_gemm_template_dispatch.h"
    found["gemms"] = (
        _unit(dispatch, "cutlass_kernels_oss", *missing) + "\n" + _unit(dispatch, "cutlass_kernels", *gemms)
    )
    found["layers"] = _unit("cutlass_fused_moe_kernels.cuh", "cutlass_kernels", *layers)
    found["absent"] = '#include <cstdlib>\nextern "C" void not_built() { std::abort(); }'
    return found


def _compile(source: Path) -> Path:
    if not (target := WORK / f"{source.stem}.o").exists():
        options = *FLAGS, *(f"-D{name}" for name in DEFINES), *(f"-I{folder}" for folder in INCLUDES)
        subprocess.run(["nvcc", *options, "-c", source, "-o", target], check=True)
        print(f"compiled {source.name}", flush=True)
    return target


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peers.build_flashinfer", description=__doc__)
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count() or 1), help="each takes up to 6 GB")
    jobs = parser.parse_args().jobs
    if not DATA.exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", WORK
        subprocess.run([*pip, *PACKAGES], check=True)
    for name, text in (written := units()).items():
        (WORK / f"{name}.cu").write_text(text)
    with ThreadPoolExecutor(jobs) as pool:
        objects = list(pool.map(_compile, [*(WORK / f"{name}.cu" for name in written), *SOURCES]))
    library = FOLDER / FLASHINFER_LIBRARY
    link = ["nvcc", "-shared", "-Xlinker=-s", f"-L{WORK / 'tvm_ffi/lib'}", *objects, "-ltvm_ffi", "-o", library]
    subprocess.run(link, check=True)
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", library], text=True).split()
    stand_ins = (f"-Xlinker=--defsym={name}=not_built" for name in undefined if "tensorrt_llm" in name)
    subprocess.run([*link, *stand_ins], check=True)
    shutil.copytree(WORK / "tvm_ffi", FOLDER / "tvm_ffi", dirs_exist_ok=True)
    print(f"FlashInfer is in {FOLDER}")


if __name__ == "__main__":
    main()
