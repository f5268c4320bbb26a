"""Choosing, compiling and caching the kernel, and doing without it. Most of this needs fresh processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

import nibblemoe
from nibblemoe import Fp4Linear
from nibblemoe.kernels.cpu import choice
from nibblemoe.kernels.cpu.instructions import fastest
from nibblemoe.kernels.cpu.jit import features_of
from tests.builders import identity
from tests.conftest import can_run

PACKAGE = Path(nibblemoe.__file__).parent
PREAMBLE = """
import os, sys, torch, nibblemoe
from nibblemoe.kernels import cpu
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.inputs import Shape, random_calls, random_weights

shape = Shape(336, 160, 4, 2)
given = random_weights(shape).arguments()
layer, calls = nibblemoe.Fp4Experts(**given), [random_calls(shape, tokens)[0] for tokens in (1, 300)]
expected = [nibblemoe.reference.fp4_experts(*call, **given) for call in calls]

def check():
    assert all(worst_row_error(layer(*call), each) < 8e-3 for call, each in zip(calls, expected))
"""


def start(script, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", choice.SWITCH))}
    environment = (
        inherited | {"PYTHONPATH": str(PACKAGE.parent)} | {name: str(value) for name, value in variables.items()}
    )
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", PREAMBLE + script]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        out, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out.split(), errors


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("avx2 fma f16c avx512f avx512bw avx512vnni avx512bf16 amx-tile amx-bf16", "amx"),
        ("avx2 fma f16c avx512f avx512bw avx512vnni avx512bf16 sse4a", "avx512_bf16"),
        ("avx2 fma f16c avx512f avx512bw avx512vnni avx512bf16", "avx512"),
        ("avx2 fma f16c sse4a", "avx2"),
        ("avx2", "portable"),
        ("neon dotprod", "neon"),
        ("neon", "portable"),
    ],
)
def test_the_choice_follows_the_processor(features, name):
    assert fastest(frozenset(features.split())).name == name


@pytest.mark.parametrize(
    ("triple", "processor", "name"),
    [
        ("arm64-apple-darwin", "apple-m1", "neon"),
        ("aarch64-linux-gnu", "neoverse-n1", "neon"),
        ("aarch64-linux-gnu", "cortex-a72", "portable"),
    ],
)
def test_on_arm_it_follows_the_processors_name(triple, processor, name):
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    assert fastest(features_of(triple, processor, "")).name == name


def test_the_switch_forces_an_instruction_set(instructions):
    assert choice.kernel_for("nvfp4", "w4a16").variant.instructions.name == instructions


def test_an_unknown_value_of_the_switch_is_an_error(monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "sse")
    weight = identity(16)[0]
    with pytest.raises(ValueError, match=r"NIBBLEMOE_CPU_KERNEL must be one of amx, .*, pytorch, got 'sse'"):
        Fp4Linear(weight)(weight.dequantize())


def test_without_numba_pytorch_serves_and_says_so_once():
    script = """
sys.modules["numba"] = None
check(), check()
nibblemoe.Fp4Experts(**given, precision="w4a4")(*calls[0])
os.environ["NIBBLEMOE_CPU_KERNEL"] = "portable"
try:
    check()
except RuntimeError as error:
    print(error)
"""
    out, errors = finish(start(script))
    assert errors.count("plain PyTorch serves") == 1
    assert "numba" in errors
    assert " ".join(out).startswith("NIBBLEMOE_CPU_KERNEL is portable, which cannot be had")


@pytest.mark.parametrize(
    ("processor", "features", "name", "absent"),
    [("haswell", "+avx,+avx2,+fma,+f16c", "avx2", "zmm"), ("generic", "", "portable", "ymm")],
)
def test_code_for_an_older_processor_holds_nothing_newer(tmp_path, processor, features, name, absent):
    """Forcing a set on a newer processor still lets LLVM use that processor's registers. This does not."""
    if not can_run("avx2"):
        pytest.skip("needs a processor with AVX2")
    script = """
check()
kernel = cpu.kernel_for("nvfp4", "w4a16")
print(kernel.variant.instructions.name)
os.environ["NIBBLEMOE_CPU_KERNEL"] = "avx512"
try:
    check()
except RuntimeError as error:
    print(error)
print(*(each.function._library.get_asm_str() for each in (kernel.panel, kernel.multiply)), file=sys.stderr)
"""
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    out, listing = finish(start(script, NUMBA_CACHE_DIR=tmp_path, **target))
    assert out[0] == name
    assert " ".join(out).endswith("this processor lacks avx512f")
    assert "mulps" in listing
    assert absent not in listing


@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache folder is set through XDG_CACHE_HOME")
def test_the_disk_cache(tmp_path):
    """A file stands where each cache folder would go, since permissions do not stop root."""
    kernels = shutil.copytree(PACKAGE, tmp_path / "nibblemoe", ignore=shutil.ignore_patterns("__pycache__")) / "kernels"
    (kernels / "cpu" / "__pycache__").touch()
    (tmp_path / "blocked").touch()
    script = """
check()
kernel = cpu.kernel_for("nvfp4", "w4a16")
print(*(each.function.cache_hits for each in (kernel.route, kernel.multiply, kernel.panel)))
"""

    def begin(cache="cache"):
        return start(script, PYTHONPATH=tmp_path, XDG_CACHE_HOME=tmp_path / cache, NIBBLEMOE_CPU_KERNEL="portable")

    at_once = [begin(), begin(), begin("blocked")]
    assert [finish(process)[0] for process in at_once][-1] == ["0", "0", "0"]
    assert finish(begin())[0] == ["1", "1", "1"]
    (damaged,) = (tmp_path / "cache").rglob("*.route_*.nbc")
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert finish(begin())[0] == ["0", "1", "1"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_thread_is_added_and_a_forked_child_still_runs_on_two():
    script = """
import signal
torch.set_num_threads(2)
cpu.kernel_for("nvfp4", "w4a16")
torch.ones(1 << 20).sum()
def threads():
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
before, out = threads(), layer(*calls[1]).view(torch.int16).numpy()
assert threads() == before
if os.fork() == 0:
    signal.alarm(120)
    same = (layer(*calls[1]).view(torch.int16).numpy() == out).all()
    os._exit(0 if same and threads() not in (1, 2) else 1)  # this one, its stand-in, and the stand-in's team
assert os.wait()[1] == 0
check()
"""
    finish(start(script))


def test_the_portable_loops_compile_for_arm(tmp_path):
    """Nothing in them may name an x86 instruction."""
    script = """
from llvmlite import binding
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
from nibblemoe.kernels.cpu import instructions, jit, panel
function = panel.gemm(instructions.VARIANTS["portable_nvfp4_0"])
module = binding.parse_assembly(jit.compile_function(function, "for_arm").function.inspect_llvm())
module.triple = "aarch64-linux-gnu"
machine = binding.Target.from_triple(module.triple).create_target_machine()
module.data_layout = str(machine.target_data)
print(machine.emit_assembly(module))
"""
    assert "fmla" in finish(start(script, NUMBA_CACHE_DIR=tmp_path, NUMBA_CPU_NAME="generic"))[0]
