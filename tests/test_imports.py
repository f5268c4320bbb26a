"""Imports go one way, and the package works without Triton, matplotlib or a GPU."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import nibblemoe
from nibblemoe.ops.library import gpu_kernels

ORDER = ["formats", "quantization", "reference", "kernels", "ops", "layers", "checkpoint", "parallel"]
ORDER += ["generation", "integrations", "calibration", "compat", "measure", "cli"]
ROOT = Path(nibblemoe.__file__).parent
FOLDERS = {path.relative_to(ROOT).parts[0] for path in ROOT.glob("*/**/*.py")}


def module_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


KERNEL = r'"((?:elementwise|quant|gemm|moe)\.\w+\.\w+)"'  # as `define_kernel` takes one
MODULES = {module_of(path): path for path in ROOT.rglob("*.py")}


@cache
def imports_of(module):
    """The package's modules that one imports, anywhere in its text."""
    names, text = [], MODULES[module].read_text()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            parts = [f"{node.module}.{alias.name}" for alias in node.names if alias.name != "__version__"]
            names += [part if part in MODULES else node.module for part in parts]
    names += [f"nibblemoe.kernels.gpu.{name}" for name in re.findall(r'gpu_kernels\("([\w.]+)"\)', text)]
    names += [f"nibblemoe.kernels.gpu.{name.rpartition('.')[0]}" for name in re.findall(KERNEL, text)]
    return {name for name in names if name.split(".")[0] == "nibblemoe"}


def against_the_order(package, order):
    """Imports of a part of `package` by one that comes before it."""
    place = {
        name: index
        for index, part in enumerate(order)
        for name in MODULES
        if f"{name}.".startswith(f"{package}.{part}.")
    }
    assert len(set(place.values())) == len(order)
    return [(name, other) for name in place for other in imports_of(name) if place.get(other, 0) > place[name]]


def test_every_folder_has_a_place_in_the_order():
    assert not FOLDERS - set(ORDER)


@pytest.mark.parametrize(
    ("package", "order"),
    [
        ("nibblemoe", ORDER),
        ("nibblemoe.kernels", ["spec", "paged", "block", "layouts", "tuning", "cpu", "gpu"]),
        ("nibblemoe.kernels.gpu", ["runtime", "elementwise", "quant", "gemm", "lora", "moe", "attention", "decode"]),
    ],
)
def test_a_folder_imports_only_from_those_before_it(package, order):
    assert against_the_order(package, order) == []
    assert against_the_order(package, order[::-1])


def test_the_kernels_and_the_reference_do_not_know_each_other():
    assert against_the_order("nibblemoe", ["kernels", "reference"]) == []


def test_no_module_imports_itself_by_any_path():
    graph = {name: imports_of(name) for name in MODULES}
    assert set().union(*graph.values()) <= set(MODULES)  # which finds a misspelt name of GPU kernels without a GPU
    assert [name for name in MODULES if "nibblemoe" in graph[name]] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_ops_find_their_gpu_kernels():
    pytest.importorskip("triton")
    pattern = r'gpu_kernels\("([\w.]+)"\)(?: if [\w.]+ else \w+\))?(?:\.(\w+))?'
    found = [each for path in (ROOT / "ops").glob("*.py") for each in re.findall(pattern, path.read_text())]
    found += [name.rpartition(".")[::2] for path in MODULES.values() for name in re.findall(KERNEL, path.read_text())]
    assert len(found) > 20
    for module, function in found:
        assert hasattr(gpu_kernels(module), function or "__name__")


def run(code):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT.parent)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_quantize_is_still_where_the_first_release_had_it():
    from nibblemoe.formats import quantize

    assert quantize is nibblemoe.quantize


def test_importing_loads_no_optional_or_gpu_library():
    code = "import sys, nibblemoe; print(*{'triton', 'matplotlib', 'transformers', 'typer'} & set(sys.modules))"
    assert run(code).split() == []


def test_a_layer_runs_where_triton_and_matplotlib_are_not_installed():
    code = """
import sys
sys.modules.update(triton=None, matplotlib=None)
from nibblemoe.cli import main
main(["bench", "--shape", "64,32,4,2", "--tokens", "3"])
"""
    assert "agrees with the float32 reference" in run(code)
