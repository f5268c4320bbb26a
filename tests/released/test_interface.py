"""A program that was written against any release still finds every name, argument, flag and op that it used."""

import inspect
import sys
from importlib import import_module
from unittest import mock

import pytest

import nibblemoe as nm
from nibblemoe import cli, compat
from tests.released.interface import breaks, describe
from tests.released.observe import RELEASES, read


def test_the_present_version_is_recorded():
    assert nm.__version__ in RELEASES or "dev" in nm.__version__


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_of_a_release_is_broken(release):
    assert breaks(read(release, "interface.json"), describe()) == []


@pytest.mark.parametrize("release", RELEASES)
def test_the_other_libraries_names_import(release, monkeypatch):
    entries = read(release, "interface.json").items()
    aliases = {name.split()[1]: import_module(entry["gives"]) for name, entry in entries if name.startswith("import ")}
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with mock.patch.dict(sys.modules):
        compat.install()
        assert aliases
        assert {alias: import_module(alias) for alias in aliases} == aliases


def test_deliberate_breaks_of_the_package_are_found(monkeypatch):
    before = describe()
    monkeypatch.setattr(nm.ops, "norm_rms", nm.ops.rms_norm, raising=False)
    monkeypatch.setattr(nm.ops, "__all__", [*nm.ops.__all__, "norm_rms"])
    monkeypatch.delattr(nm.ops, "rms_norm")
    monkeypatch.delattr(nm.Fp4GroupedLinear, "num_groups")
    monkeypatch.setattr(nm.Fp4Experts, "total_experts", property(nm.Fp4Experts.total_experts.fget))
    monkeypatch.setattr(nm.Fp4Experts, "calibrate", lambda self, x, topk_weights, topk_ids: None)
    monkeypatch.setitem(inspect.unwrap(nm.load_model).__kwdefaults__, "method", "search")
    monkeypatch.setattr(nm, "CheckpointError", type("CheckpointError", (Exception,), {}))
    commands = [command for command in cli.app.registered_commands if command.name != "eval"]
    monkeypatch.setattr(cli.app, "registered_commands", commands)
    assert breaks(before, describe()) == [
        "$ nibblemoe eval is gone",
        "nibblemoe.CheckpointError no longer offers ValueError",
        "nibblemoe.Fp4Experts.calibrate takes (self, x, topk_weights, topk_ids) by position, "
        "not (self, x, topk_ids, topk_weights)",
        "nibblemoe.Fp4Experts.total_experts no longer offers assignment",
        "nibblemoe.Fp4GroupedLinear.num_groups is gone",
        "nibblemoe.load_model has the default 'search' for method, not 'nearest'",
        "nibblemoe.ops.rms_norm is gone",
    ]


@pytest.mark.parametrize(
    ("parameters", "fault"),
    [
        ("x, k, eps=1, *, out=None, mode", None),
        ("x, k, eps=1, more=0, *, mode='a', extra=None, out=None, **rest", None),
        ("x, k=2, eps=1, out=None, *, mode", None),
        ("x, top_k, eps=1, *, out=None, mode", "no longer takes k"),
        ("x, k, eps=1, *, mode", "no longer takes out"),
        ("k, x, eps=1, *, out=None, mode", "by position"),
        ("x, k, more=0, eps=1, *, out=None, mode", "by position"),
        ("x, k, *, eps=1, out=None, mode", "by position"),
        ("x, /, k, eps=1, *, out=None, mode", "by name"),
        ("x, k, eps=2, *, out=None, mode", "default 2 for eps"),
        ("x, k, eps, *, out=None, mode", "default taken away for eps"),
        ("x, k, eps=1, *, out=None, mode, extra", "now needs extra"),
    ],
)
def test_a_signature_may_grow_and_not_change(parameters, fault):
    old = {"f": {"takes": ["x", "k", "eps=1", "*", "out=None", "mode"]}}
    found = breaks(old, {"f": {"takes": parameters.split(", ")}, "g": {}})
    assert any(fault in line for line in found) if fault else found == []


@pytest.mark.parametrize(
    ("name", "key", "old", "new"),
    [
        ("$ nibblemoe quantize", "takes", "--method VALUE='search'", "--method VALUE='nearest'"),
        ("$ nibblemoe quantize", "takes", "--json=False", "--as-json=False"),
        ("$NIBBLEMOE_CPU_KERNEL", "offers", "pytorch", "torch"),
        ("nibblemoe.ops.route", "gives", "topk_ids", "ids"),
        ("torch.ops.nibblemoe.rms_norm_into", "takes", "Tensor(a!) out", "Tensor out"),
    ],
)
def test_a_change_to_a_flag_a_value_a_field_or_a_schema_is_found(name, key, old, new):
    released = read(RELEASES[0], "interface.json")
    changed = released[name] | {key: [new if item == old else item for item in released[name][key]]}
    assert {line[: len(name)] for line in breaks(released, released | {name: changed})} == {name}
