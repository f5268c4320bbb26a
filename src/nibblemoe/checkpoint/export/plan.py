"""Which tensors of a 16-bit checkpoint are rounded, under which names, and which are copied. Reads headers only."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from nibblemoe.checkpoint.export.steps import Step, copy, copy_bias, round_modules, round_stack
from nibblemoe.checkpoint.io import Entry, TensorTable
from nibblemoe.checkpoint.layout import Layout, check_layer, find_layer
from nibblemoe.checkpoint.models.config import ExpertsConfig
from nibblemoe.checkpoint.models.names import USUAL_PROJECTIONS, names_by_layer
from nibblemoe.checkpoint.read import StoredMatrix, expert_matrices
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, MODELOPT, UNQUANTIZED, Fp4Scheme, scheme_to_write
from nibblemoe.formats import Format

ATTENTION, SHARED_EXPERTS = "attention", "shared experts"
# The dense modules of a layer. Those of one block that match "joined" are multiplied at once by other engines.
_DENSE = {
    ATTENTION: (
        r"(?P<block>self_attn(?:\.\d)?|attn|attention|mixer)\."
        r"(?:(?P<joined>(?:q|k|v|qkv|q_a|kv)_proj|w(?:q|k|v|qkv|q_a|kv)|(?:kv_a_proj|wkv_a)_with_mqa)"
        r"|(?:o|out|q_b|kv_b|o_b)_proj|w(?:o|q_b|kv_b|o_b))"
    ),
    SHARED_EXPERTS: (
        r"(?P<block>(?:\w+\.)?shared?_(?:experts?|mlp))\."
        r"(?:(?P<joined>(?:gate|up|gate_up)_proj|w[13]|input_linear|linear_gate)|down_proj|w2|output_linear)"
    ),
}


@dataclass(frozen=True)
class Recipe:
    format: Format
    dialect: str  # one of DIALECTS
    method: str
    dense: Collection[str]  # of ATTENTION and SHARED_EXPERTS


@dataclass
class Plan:
    scheme: Fp4Scheme
    steps: list[Step] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)  # the modules that hold routed experts
    dense: dict[str, list[str]] = field(default_factory=dict)  # the other FP4 modules, by kind
    ragged: list[str] = field(default_factory=list)  # modules asked for, and kept since they are not in whole blocks
    kept: set[str] = field(default_factory=set)  # all the modules that hold unrounded matrices


def make_plan(files: TensorTable, config: ExpertsConfig, recipe: Recipe) -> Plan:
    own = None if recipe.dense else config.family.own_method  # a family's own layout has room for its experts only
    plan = Plan(scheme_to_write(recipe.dialect, recipe.format, own))
    left = {name: files.entry(name) for name in files.file_of}
    roots = set()
    for index, names in names_by_layer(files.file_of).items():
        layer = find_layer(files, index, names, config.quantization)
        if layer.scheme is not UNQUANTIZED:
            raise layer.sample.error(f"is already quantised ({layer.scheme}); give the 16-bit checkpoint")
        layout = check_layer(layer, config)
        layout.fp4_format(recipe.format)
        prefix = next(iter(layer.names)).prefix
        roots.add(prefix.partition("layers.")[0])
        plan.experts.append(prefix.removesuffix(".").removesuffix(".experts") + ".experts")
        if layout.fused and recipe.dialect == MODELOPT and config.family.stays_fused:
            plan.steps += _stacked_experts(layout, plan.scheme, recipe)
        else:
            plan.steps += _separate_experts(layout, plan.experts[-1], plan.scheme, recipe)
        for name in names:
            del left[name]
    if not plan.experts:
        raise files.error("no layer has routed experts")
    for kind in recipe.dense:
        plan.dense[kind] = []
        for modules in _dense_groups(left.values(), roots, kind):
            if any(matrix.shape[1] % recipe.format.block for matrix in modules.values()):
                plan.ragged += modules
                continue
            plan.dense[kind] += modules
            plan.steps.append(round_modules(modules, plan.scheme, recipe.method))
            for matrix in modules.values():
                del left[matrix.weight.name]
    plan.steps += map(copy, left.values())
    plan.kept = _kept_modules(left.values()) - set(plan.experts)
    return plan


def _stacked_experts(layout: Layout, scheme: Fp4Scheme, recipe: Recipe) -> Iterator[Step]:
    for (_, role), fields in layout.projections.items():
        rows, columns = map(range, layout.shape(role))
        first = StoredMatrix(layout.scheme, fields, rows, columns, 0, layout.transposed)
        yield round_stack([replace(first, expert=expert) for expert in range(layout.experts)], scheme, recipe.method)
        if BIAS in fields:
            yield copy(fields[BIAS])


def _separate_experts(layout: Layout, container: str, scheme: Fp4Scheme, recipe: Recipe) -> Iterator[Step]:
    spellings = layout.spellings if recipe.dialect == MODELOPT else USUAL_PROJECTIONS
    for expert in range(layout.experts):
        matrices = expert_matrices(layout, expert).items()
        *inputs, down = modules = [(f"{container}.{expert}.{spellings[role]}", matrix) for role, matrix in matrices]
        yield from (copy_bias(matrix, f"{module}.{BIAS}") for module, matrix in modules if BIAS in matrix.fields)
        yield round_modules(dict(inputs), scheme, recipe.method)
        yield round_modules(dict([down]), scheme, recipe.method)


def _dense_groups(entries: Collection[Entry], roots: Collection[str], kind: str) -> list[dict[str, StoredMatrix]]:
    """The language model's modules of one kind, in the groups that share a global scale."""
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, roots))})layers\.\d+\.{_DENSE[kind]}\.weight")
    groups: dict[str, dict[str, StoredMatrix]] = {}
    for entry in entries:
        if (match := pattern.fullmatch(entry.name)) and len(entry.shape) == 2:
            if entry.dtype not in FLOATS:
                raise entry.error(f"is already quantised ({entry.dtype}); give the 16-bit checkpoint")
            module = entry.name.removesuffix(".weight")
            group = entry.name[: match.end("block")] if match["joined"] else module
            rows, columns = map(range, entry.shape)
            groups.setdefault(group, {})[module] = StoredMatrix(UNQUANTIZED, {"weight": entry}, rows, columns)
    return list(groups.values())


def _kept_modules(copied: Collection[Entry]) -> set[str]:
    """A head that is tied to the embeddings is in no file."""
    owners = {entry.name.rpartition(".") for entry in copied if len(entry.shape) > 1}
    kept = {module for module, _, key in owners if key == "weight" or module.endswith(".experts")}
    return kept if any(module.endswith("lm_head") for module in kept) else kept | {"lm_head"}
