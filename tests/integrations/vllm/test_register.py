"""The plug-in's opt-in and its version check, which need no vLLM. `make test-vllm` runs the rest."""

import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from nibblemoe.integrations.vllm import register, settings, versions

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    monkeypatch.delenv(settings.SWITCH, raising=False)
    monkeypatch.delenv(settings.PRECISION, raising=False)


def test_the_entry_point_names_register():
    group = "vllm.general_plugins"
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    assert metadata.EntryPoint("nibblemoe", declared["nibblemoe"], group).load() is register


def test_without_the_variable_it_imports_nothing_more():
    code = """
import sys, nibblemoe
before = set(sys.modules)
from nibblemoe.integrations.vllm import register
register()
packages = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*packages - sys.stdlib_module_names)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["nibblemoe"]


@pytest.mark.parametrize("value", ["", "0"])
def test_switched_off_it_minds_neither_the_version_nor_the_precision(value, monkeypatch):
    monkeypatch.setenv(settings.SWITCH, value)
    monkeypatch.setenv(settings.PRECISION, "fast")
    monkeypatch.setattr(metadata, "version", pytest.fail)
    monkeypatch.setitem(sys.modules, "vllm", None)
    register()


@pytest.mark.parametrize(
    ("variable", "value", "choices"),
    [(settings.SWITCH, "yes", "0, 1, force"), (settings.PRECISION, "w4a4", "w4a16, w4a8")],
)
def test_an_unknown_value_is_an_error(variable, value, choices, monkeypatch):
    monkeypatch.setenv(settings.SWITCH, "1")
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} must be one of {choices}, got '{value}'"):
        register()


@pytest.mark.parametrize("version", ["0.34.1", "0.35.1", "0.35.0rc1", "0.35.0.post1", "0.36.0.dev7+g1234"])
def test_an_older_version_is_refused_and_so_is_a_later_one_without_the_interface(version, tmp_path, monkeypatch):
    installed = tmp_path / f"vllm-{version}.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(settings.SWITCH, "1")
    with pytest.raises(RuntimeError) as caught:
        register()
    assert f"tested with vLLM 0.35.0, and this is vLLM {version}." in str(caught.value)
    assert "NIBBLEMOE_VLLM=force" in str(caught.value)


def test_force_turns_that_into_a_warning(monkeypatch):
    monkeypatch.setenv(settings.SWITCH, "force")
    assert settings.enabled()
    with pytest.warns(UserWarning, match=r"this is vLLM 0\.36\.0"):
        versions.check_version("0.36.0")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["0.35.0", "0.35.0+cu129"])
def test_any_build_of_the_tested_version_passes(version):
    versions.check_version(version)


def test_the_tested_version_is_the_one_that_the_tests_install():
    assert f"vllm=={settings.TESTED_VERSION}" in (ROOT / "requirements-vllm.txt").read_text().splitlines()
