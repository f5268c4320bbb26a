import importlib
import importlib.util
import sys

import pytest

from nibblemoe import compat
from nibblemoe.compat.names import MODULES

TOPS = {name.partition(".")[0] for name in MODULES}


def forget():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in TOPS}


@pytest.fixture(autouse=True)
def site(monkeypatch, tmp_path):
    """A folder on the path, in a process that has none of the served names, and gets back what it had."""
    importlib.import_module("nibblemoe.compat.cutedsl.custom_ops")  # and with it what torch imports late
    paths = [
        path for path in sys.path if not any(importlib.machinery.PathFinder.find_spec(top, [path]) for top in TOPS)
    ]
    monkeypatch.setattr(sys, "path", [*paths, str(tmp_path)])
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = forget()
    yield tmp_path
    forget()
    sys.modules.update(before)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    importlib.invalidate_caches()


def test_nothing_is_served_before_install():
    assert not [top for top in TOPS if importlib.util.find_spec(top)]


@pytest.mark.parametrize("name", MODULES)
def test_a_served_module_is_the_adapter_itself(name):
    compat.install()
    served = importlib.import_module(name)
    assert served is importlib.import_module(f"nibblemoe.compat.{MODULES[name]}")
    assert served.__spec__.name == served.__name__
    assert all(callable(getattr(served, export)) for export in served.__all__)


def test_every_form_of_import():
    compat.install()
    import dsv4
    import ixformer.functions as functions
    from cutedsl.runner import CuTeDSLMoERunner
    from vllm import corex_moe_topk_softmax, nvfp4_cutedsl

    assert nvfp4_cutedsl.CuTeDSLMoERunner is CuTeDSLMoERunner
    assert corex_moe_topk_softmax is importlib.import_module("corex_moe_topk_softmax")
    assert functions.__name__ == "nibblemoe.compat.ixformer.functions"
    assert dsv4.ops.rope.__name__ == "nibblemoe.compat.dsv4.ops.rope"


def test_install_adds_one_finder_and_imports_nothing():
    finders = list(sys.meta_path)
    compat.install()
    compat.install()
    assert sys.meta_path[:-1] == finders
    assert not TOPS & set(sys.modules)


def test_other_names_stay_missing():
    compat.install()
    for name in "vllm.config", "cutedsl.kernel.other", "names":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)
    with pytest.raises(ImportError, match="LLM"):
        from vllm import LLM  # noqa: F401


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_real_vllm_keeps_working_and_gains_only_what_it_lacks(site, imported_first):
    write(site, {"vllm/__init__.py": "LLM = 1", "vllm/config.py": "", "vllm/corex_moe_topk_softmax.py": "REAL = 1"})
    if imported_first:
        importlib.import_module("vllm")
    compat.install()
    import vllm.config
    from vllm import corex_moe_topk_softmax, nvfp4_cutedsl

    assert (vllm.LLM, vllm.__file__, corex_moe_topk_softmax.REAL) == (1, str(site / "vllm/__init__.py"), 1)
    assert nvfp4_cutedsl.__name__ == "nibblemoe.compat.cutedsl.runner"
    assert {name for name in vars(vllm) if name[0] != "_"} == {
        "LLM",
        "config",
        "corex_moe_topk_softmax",
        "nvfp4_cutedsl",
    }


def test_a_real_module_wins_even_if_it_arrives_later_or_is_broken(site):
    compat.install()
    write(site, {"grouped_moe_gemv.py": "REAL = 1", "ixformer/__init__.py": "raise ImportError('no driver')"})
    assert importlib.import_module("grouped_moe_gemv").REAL == 1
    with pytest.raises(ImportError, match="no driver"):
        importlib.import_module("ixformer.functions")
