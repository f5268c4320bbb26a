"""The kernels compile cleanly, and the check that says so can fail. NIBBLEMOE_ARCHITECTURES=all tries every GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import triton

from nibblemoe.kernels.tuning.device import GPUS, gpu_for
from nibblemoe.kernels.tuning.plans import Mma
from tools import compile_check, sass
from tools.cases import fp4

ROOT = Path(__file__).parents[2]
# Each takes a minute or two. Hopper has kernels of its own, and sm_86 the fewest features and the least shared memory.
ARCHITECTURES = list(GPUS) if os.environ.get("NIBBLEMOE_ARCHITECTURES") == "all" else [86, 90]
PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4], R24, gsb0"
OTHER = "HGMMA.64x16x16.F32.BF16 R32, R44, gdesc[UR4], R32, gsb0"


def wait(pending):
    return f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}"


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_covering_configurations_compile_without_faults(arch):
    command = [sys.executable, "-m", "tools.compile_check", "--arch", str(arch)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), *sys.path])}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert int(done.stdout.split(": ")[-1].split()[0]) > 20


@pytest.mark.parametrize(
    ("instructions", "races"),
    [
        ([PRODUCT, wait(0), "MOV R43, RZ"], 0),
        ([PRODUCT, "MOV R43, RZ", wait(0)], 1),
        ([PRODUCT, "MOV R44, R43", "ISETP.NE.AND P0, PT, R40, RZ, PT", "STS [R40], R41", wait(0)], 0),
        ([PRODUCT, "LDS.128 R37, [R2]", "IMAD.WIDE R39, R2, R3, R4", "SHFL.IDX PT, R41, R2, R3, R4", wait(0)], 3),
        ([PRODUCT, "FMUL R2, R31, R3", wait(0)], 1),
        ([PRODUCT, OTHER, wait(1), "MOV R40, RZ", "MOV R44, RZ", wait(0)], 1),
        (["MOV R40, RZ", PRODUCT, "@P0 BRA 0x0", wait(0)], 1),
        ([PRODUCT, "@P0 BRA 0x30", wait(0), "MOV R40, RZ"], 1),
        (["EXIT", PRODUCT], 1),
    ],
)
def test_operand_races_are_found(instructions, races):
    assert len(sass.operand_races([*instructions, "EXIT"])) == races


@pytest.mark.parametrize("arch", [103, 110, 121])
def test_w4a4_compiles_for_the_cards_that_older_tritons_do_not_know(arch):
    gpu = gpu_for(arch, 48)
    for launch in list(fp4.layer_launches(gpu, False, gpu.block_scaled_mma))[:3]:
        binary = compile_check.compile_launch(launch, gpu)
        ptx = binary.asm["ptx"] if binary.kernel == binary.asm["cubin"] else binary.kernel.decode()
        assert re.search(r"\.target (\w+)", ptx)[1] in (f"sm_{arch}a", *["sm_89"] * (arch == 110))
    assert ("block_scale" in ptx.replace("block_scaled", "")) == gpu.block_scaled_mma


def launch_of(name, arch):
    launches = compile_check.distinct_launches([next(compile_check.covering_cases())], GPUS[arch])
    return next(launch for launch in launches if launch.kernel.__name__ == name)


def test_a_weakened_wait_in_the_real_kernel_is_a_race():
    binary = sass.disassemble(compile_check.compile_launch(launch_of("wgmma_gemm", 90), GPUS[90]).asm["cubin"])
    assert sass.operand_races(binary.instructions) == []
    assert sass.operand_races([wait(1) if line == wait(0) else line for line in binary.instructions])
    assert not sass.is_serialised(binary.instructions)
    assert sass.is_serialised([PRODUCT, wait(0), OTHER, wait(0)])


def test_a_listing_is_read_without_its_scheduling_notes():
    listing = "/*0010*/ @P0 BRA 0x6a0   &req={0}  ?trans5;  /* 0x00 */\n/*0020*/ EXIT ;"
    assert sass.instructions_in(listing) == ["@P0 BRA 0x6a0", "EXIT"]


def test_spills_and_shared_memory_are_faults():
    """A tile of 256 pairs is too much for both."""
    launch = launch_of("mma_gemm", 86)
    _, found = compile_check.examine(launch._replace(constants=(launch.constants[0], Mma(256, unit=256))), GPUS[86])
    assert [fault.split()[0] for fault in found] == ["spills", "needs"]


def test_a_digest_follows_the_machine_code_and_not_the_source_text():
    launch = launch_of("combine", 80)
    moved = triton.jit(launch.kernel.fn)
    moved._unsafe_update_src(
        re.sub(r"\btotal\b", "renamed", launch.kernel.src).replace("\n    hidden =", "\n\n    hidden =")
    )
    changed = launch._replace(constants=(launch.constants[0] - 1, *launch.constants[1:]))
    usual, same, other = (
        compile_check.examine(each, GPUS[80])[0] for each in (launch, launch._replace(kernel=moved), changed)
    )
    assert moved.src != launch.kernel.src
    assert usual == same != other
