"""Which tensors of a 16-bit checkpoint are rounded, under which names, and which are copied. Reads headers only."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.export.encoding import DIALECTS, MODELOPT
from nibblemoe.checkpoint.export.steps import Copy, Extract, Part, Round, RoundStack, Step
from nibblemoe.checkpoint.io.safetensors import Entry, TensorFiles
from nibblemoe.checkpoint.layout import Layout, StoredLayer, check_layer, find_layer
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.read import row_slices
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, GPT_OSS, UNQUANTIZED, Dialect
from nibblemoe.formats.spec import MXFP4, Format

ATTENTION, SHARED_EXPERTS = "attention", "shared experts"
_STACKED = ("llama4", "gpt_oss")  # the families whose experts ModelOpt does not take apart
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
    dialect: str  # a key of DIALECTS
    method: str
    dense: Collection[str]  # of ATTENTION and SHARED_EXPERTS


@dataclass
class Plan:
    dialect: Dialect
    steps: list[Step] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)  # the modules that hold routed experts
    dense: dict[str, list[str]] = field(default_factory=dict)  # the other FP4 modules, by kind
    ragged: list[str] = field(default_factory=list)  # modules asked for, and kept since they are not in whole blocks


def make_plan(files: TensorFiles, config: ModelConfig, recipe: Recipe) -> Plan:
    plan = Plan(_dialect(config, recipe))
    left = {name: files.entry(name) for name in files.file_of}
    roots = set()
    for index, names in names_by_layer(files.file_of).items():
        layer = find_layer(files, index, names)
        layout = _checked(layer, config, recipe.format)
        prefix = next(iter(layer.names)).prefix
        roots.add(prefix.partition("layers.")[0])
        plan.experts.append(prefix.removesuffix(".").removesuffix(".experts") + ".experts")
        if layout.fused and recipe.dialect == MODELOPT and config.model_type.removesuffix("_text") in _STACKED:
            plan.steps += _stacked_experts(layout, plan.dialect, recipe)
        else:
            plan.steps += _separate_experts(layout, plan.experts[-1], plan.dialect, recipe)
        for name in names:
            del left[name]
    if not plan.experts:
        raise CheckpointError(f"{files.source.where(files.listing)}: no layer has routed experts")
    for kind in recipe.dense:
        plan.dense[kind] = []
        for modules in _dense_groups(left.values(), roots, kind):
            if any(part.shape[1] % recipe.format.block for part in modules.values()):
                plan.ragged += modules
                continue
            plan.dense[kind] += modules
            plan.steps.append(Round(modules, plan.dialect, recipe.method))
            for part in modules.values():
                del left[part.entry.name]
    plan.steps += [Copy(entry, name) for name, entry in left.items()]
    return plan


def _dialect(config: ModelConfig, recipe: Recipe) -> Dialect:
    """ModelOpt writes gpt-oss's MXFP4 in that model's own layout, which has no room for other FP4 modules."""
    native = (config.model_type, recipe.dialect, recipe.format) == ("gpt_oss", MODELOPT, MXFP4)
    return GPT_OSS if native and not recipe.dense else DIALECTS[recipe.dialect][recipe.format.name]


def _checked(layer: StoredLayer, config: ModelConfig, format: Format) -> Layout:
    if layer.dialect is not UNQUANTIZED:
        raise layer.sample.error(f"is already quantised ({layer.dialect}); give the 16-bit checkpoint")
    layout = check_layer(layer, config)
    if layout.hidden % format.block or layout.inner % format.block:
        raise layer.sample.error(
            f"cannot be quantised to {format.name}: H={layout.hidden} and I={layout.inner} must be multiples of "
            f"{format.block}"
        )
    return layout


def _stacked_experts(layout: Layout, dialect: Dialect, recipe: Recipe) -> Iterator[Step]:
    for fields in layout.projections.values():
        yield RoundStack(fields["weight"], dialect, recipe.method, layout.transposed)
        if BIAS in fields:
            yield Copy(fields[BIAS], fields[BIAS].name)


def _separate_experts(layout: Layout, container: str, dialect: Dialect, recipe: Recipe) -> Iterator[Step]:
    for expert in range(layout.experts):
        inputs: dict[str, Part] = {}
        output: dict[str, Part] = {}
        within = expert if layout.fused else None
        for stored_role in layout.roles:
            fields = layout.projections[None if layout.fused else expert, stored_role]
            for role, rows in row_slices(layout, stored_role).items():
                module = f"{container}.{expert}.{role}_proj"
                # ModelOpt keeps a family's own spelling, such as w1, w3 and w2.
                if recipe.dialect == MODELOPT and not layout.fused and role == stored_role:
                    module = fields["weight"].name.removesuffix(".weight")
                (output if role == "down" else inputs)[module] = Part(fields["weight"], within, layout.transposed, rows)
                if BIAS in fields:
                    yield Extract(Part(fields[BIAS], within, rows=rows), f"{module}.{BIAS}")
        yield Round(inputs, dialect, recipe.method)
        yield Round(output, dialect, recipe.method)


def _dense_groups(entries: Collection[Entry], roots: Collection[str], kind: str) -> list[dict[str, Part]]:
    """The language model's modules of one kind, in the groups that share a global scale."""
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, roots))})layers\.\d+\.{_DENSE[kind]}\.weight")
    groups: dict[str, dict[str, Part]] = {}
    for entry in entries:
        if (match := pattern.fullmatch(entry.name)) and len(entry.shape) == 2:
            if entry.dtype not in FLOATS:
                raise entry.error(f"is already quantised ({entry.dtype}); give the 16-bit checkpoint")
            module = entry.name.removesuffix(".weight")
            group = entry.name[: match.end("block")] if match["joined"] else module
            groups.setdefault(group, {})[module] = Part(entry)
    return list(groups.values())
