"""Describes the public interface as plain data, and lists what one description breaks of an earlier one.

A description maps each function, class, member, command, op, entry point and variable to up to three facts:

takes    its parameters, spelt as in a signature. They may grow, by optional ones that move no other.
gives    what must stay exactly as it is, such as the fields of a named tuple.
offers   what may only be added to, such as base classes or a variable's values.
"""

import ast
import inspect
import os
import re
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import typer

import nibblemoe as nm
from nibblemoe import cli
from nibblemoe.compat.names import MODULES
from nibblemoe.integrations.vllm import register

PACKAGE = Path(nm.__file__).parent
# All that these modules export is public, with the members of their classes.
_EXPORTING = ["nibblemoe", *(f"nibblemoe.{name}" for name in ("ops", "reference", "parallel", "compat"))]
_EXPORTING += [f"nibblemoe.compat.{name}" for name in sorted(set(MODULES.values()))]
# Single names of other modules, of which only the signature is.
_SINGLE = {
    "nibblemoe": ["__version__"],
    "nibblemoe.cli": ["main"],
    "nibblemoe.integrations.transformers.decode": ["stream_tokens"],
    "nibblemoe.integrations.vllm": ["register"],
    "nibblemoe.kernels.plan": ["choose", "Direct", "Gemv", "Wgmma", "Mma", "Native"],
}
# Members that are public in spite of their underscore. The adapters have theirs from the libraries that they imitate.
_UNDERSCORED = {"__call__", "__getitem__", "_assemble_scales_cudagraph_safe", "_ensure_initialized", "_ensure_stacked"}
_UNDERSCORED |= {"_activation_global_scale", "_l1_activation_global_scale", "_l2_activation_global_scale"}


def describe():
    return dict(sorted([*_names(), *_ops(), *_commands(), *_packaging(), *_variables()]))


def breaks(released, present):
    """One line for each thing that a program written against `released` would miss in `present`."""
    found = []
    for name, old in released.items():
        if (new := present.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        faults = [f"no longer offers {item}" for item in old.get("offers", []) if item not in new.get("offers", [])]
        if "gives" in old and new.get("gives") != old["gives"]:
            faults.append(f"gives {new.get('gives')}, not {old['gives']}")
        if "takes" in old:
            faults += _signature_breaks(old["takes"], new["takes"]) if "takes" in new else ["cannot be called"]
        found += [f"{name} {fault}" for fault in faults]
    return found


def _signature_breaks(old, new):
    (old_order, old_defaults), (new_order, new_defaults) = _parse(old), _parse(new)
    for name, default in old_defaults.items():
        if name not in new_defaults:
            yield f"no longer takes {name}"
        elif default and new_defaults[name] != default:
            yield f"has the default {new_defaults[name] or 'taken away'} for {name}, not {default}"
    for name, default in new_defaults.items():
        if name not in old_defaults and not default and not name.startswith("*"):
            yield f"now needs {name}"
    if new_order[: len(old_order)] != old_order:
        yield f"takes ({', '.join(new_order)}) by position, not ({', '.join(old_order)})"
    if "/" in new and "/" not in old:
        yield "no longer takes every argument by name"


def _parse(parameters):
    """The parameters that can be given by position, and each parameter's default, which is empty if it has none."""
    defaults = dict(parameter.partition("=")[::2] for parameter in parameters if parameter != "/")
    order = [name for name in defaults if not name.startswith("**")]
    order = order[: next((at + (name != "*") for at, name in enumerate(order) if name.startswith("*")), len(order))]
    return order, {name: default for name, default in defaults.items() if name != "*"}


def _names():
    for path in _EXPORTING:
        module = import_module(path)
        for name in set(module.__all__) & set(dir(module)):
            value = getattr(module, name)
            yield f"{path}.{name}", _entry(value)
            if inspect.isclass(value):
                yield from ((f"{path}.{name}.{member}", entry) for member, entry in _members(value).items())
    for path, names in _SINGLE.items():
        module = import_module(path)
        yield from ((f"{path}.{name}", _entry(getattr(module, name))) for name in names if hasattr(module, name))
    yield from ((f"import {alias}", {"gives": f"nibblemoe.compat.{name}"}) for alias, name in MODULES.items())


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "nibblemoe"


def _members(kind):
    names = {name for base in filter(_is_ours, kind.__mro__) for name in [*vars(base), *inspect.get_annotations(base)]}
    public = [name for name in names if not name.startswith("_") or name in _UNDERSCORED]
    return {name: _entry(getattr(kind, name, None)) for name in public}


def _entry(value):
    if isinstance(value, property):
        return {"offers": ["assignment"]} if value.fset else {}
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:-1] if not _is_ours(base)]
        made = {"takes": _parameters(inspect.signature(value))} if inspect.isfunction(value.__init__) else {}
        return made | ({"offers": bases} if bases else {})
    if isinstance(value, torch.library.CustomOpDef):
        value = value._init_fn
    if not callable(value):
        return {}
    signature = inspect.signature(value)
    result = signature.return_annotation
    if isinstance(result, str):
        result = vars(sys.modules[value.__module__]).get(result)
    return {"takes": _parameters(signature)} | ({"gives": list(result._fields)} if hasattr(result, "_fields") else {})


def _parameters(signature):
    """Without annotations, whose module paths are free to change."""
    spelt = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(earlier.startswith("*") for earlier in spelt):
            spelt.append("*")
        spelt.append(str(each.replace(annotation=each.empty)))
    only_by_position = sum(each.kind is each.POSITIONAL_ONLY for each in signature.parameters.values())
    return [*spelt[:only_by_position], "/", *spelt[only_by_position:]] if only_by_position else spelt


def _ops():
    import_module("nibblemoe.compat.cutedsl.custom_ops")
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith(("nibblemoe::", "nvfp4::")):
            name, arguments, results = re.fullmatch(r"(.*?)\((.*)\) -> (.*)", str(schema)).groups()
            yield f"torch.ops.{name.replace('::', '.')}", {"takes": arguments.split(", "), "gives": results}


def _commands():
    root = typer.main.get_command(cli.app)
    helps = [f"{flag}=False" for flag in root.context_settings.get("help_option_names", ["--help"])]
    for name, command in {"": root, **root.commands}.items():
        arguments, options = [], []
        for each in command.params:
            default = "" if each.required else f"={each.default!r}"
            if each.param_type_name == "argument":
                arguments.append(each.name.upper() + default)
            else:
                value = "" if each.is_flag else " VALUE..." if each.multiple else " VALUE"
                options += [flag + value + default for flag in (*each.opts, *each.secondary_opts)]
        yield f"$ nibblemoe {name}".strip(), {"takes": [*arguments, "*", *options, *helps]}


def _packaging():
    project = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["project"]
    for group, points in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
        yield from ((f"entry point {name} in {group}", {"gives": target}) for name, target in points.items())
    yield "extras", {"offers": sorted(project["optional-dependencies"])}
    if (PACKAGE / "__main__.py").exists():
        yield "$ python -m nibblemoe", {}


def _variables():
    """Those that the source names. One that takes a value from a list shows the list when it is given another."""
    sources = (text for path in PACKAGE.rglob("*.py") if "NIBBLEMOE_" in (text := path.read_text()))
    texts = {
        str(node.value) for text in sources for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)
    }
    readers = {"NIBBLEMOE_CPU_KERNEL": _run_a_layer, "NIBBLEMOE_VLLM": register, "NIBBLEMOE_VLLM_PRECISION": register}
    for name in filter(re.compile(r"NIBBLEMOE_\w+").fullmatch, texts):
        yield f"${name}", {"offers": _values(name, readers[name])} if name in readers else {}


def _values(variable, read):
    with mock.patch.dict(os.environ, {"NIBBLEMOE_VLLM": "1", variable: "?"}):
        try:
            read()
        except ValueError as error:
            return re.search(f"{variable} must be one of (.*), got", str(error))[1].split(", ")
    return []


def _run_a_layer():
    nm.Fp4Linear(nm.quantize(torch.ones(16, 16)))(torch.ones(16))
