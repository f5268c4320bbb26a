"""Imports go one way, and the package works without Triton, matplotlib or a GPU."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nibblemoe

ORDER = ["formats", "quantization", "reference", "kernels", "ops", "layers", "checkpoint", "parallel"]
ORDER += ["integrations", "compat", "measure", "cli"]
ROOT = Path(nibblemoe.__file__).parent
FOLDERS = {path.relative_to(ROOT).parts[0] for path in ROOT.glob("*/**/*.py")}


def imported_parts(path):
    """What a file imports from the package, as the names that follow "nibblemoe."."""
    package = ["nibblemoe", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base = base + (node.module.split(".") if node.module else [])
            names = [[*base, alias.name] for alias in node.names]
        else:
            continue
        yield from (name[1] if len(name) > 1 else "the whole package" for name in names if name[0] == "nibblemoe")


def test_every_folder_has_a_place_in_the_order():
    assert not FOLDERS - set(ORDER)


@pytest.mark.parametrize("folder", sorted(FOLDERS))
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = {*ORDER[: ORDER.index(folder) + 1], "__version__"}
    if folder == "kernels":
        allowed.remove("reference")  # which would then be no independent check of them
    imports = {(path.name, part) for path in (ROOT / folder).rglob("*.py") for part in imported_parts(path)}
    assert imports
    assert [(file, part) for file, part in sorted(imports) if part not in allowed] == []


def run(code):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT.parent)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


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
