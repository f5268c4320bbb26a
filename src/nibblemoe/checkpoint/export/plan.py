"""Which tensors of a checkpoint are rounded, under which names, and which are copied. Reads headers only."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from nibblemoe.checkpoint.declare import Json
from nibblemoe.checkpoint.export.engines import as_published, projection_names, renames_block
from nibblemoe.checkpoint.export.keep import covered
from nibblemoe.checkpoint.export.rounder import Rounder
from nibblemoe.checkpoint.export.steps import Step, copy, copy_field, keep_fp8, renamed, round_modules, round_stack
from nibblemoe.checkpoint.io import Entry, TensorTable
from nibblemoe.checkpoint.layout import Layout, check_layer, find_layer
from nibblemoe.checkpoint.linear import find_linears
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.read import StoredMatrix, expert_matrices
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, MODELOPT, UNQUANTIZED, Fp4Scheme, Quantization, scheme_to_write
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
_PIECE = re.compile(r"\.shard_\d+\.weight$")


@dataclass(frozen=True)
class Recipe:
    format: Format
    dialect: str  # one of DIALECTS
    rounder: Rounder
    dense: Collection[str]  # of ATTENTION and SHARED_EXPERTS
    keep: Collection[str] = ()  # patterns for what is not to be rounded after all


@dataclass
class Plan:
    scheme: Fp4Scheme
    input_scales: bool
    steps: list[Step] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)  # the modules that hold routed experts
    fused: bool = False  # some of them are written as stacks
    dense: dict[str, list[str]] = field(default_factory=dict)  # the other FP4 modules, by kind
    fp8: dict[str, Json] = field(default_factory=dict)  # the modules that stay FP8, with their entries
    ragged: list[str] = field(default_factory=list)  # modules asked for, and kept since they are not in whole blocks
    spared: list[str] = field(default_factory=list)  # those that the recipe's patterns keep from being rounded
    undeclared: list[str] = field(default_factory=list)  # stacks of FP8 that are copied, and that no dialect can list
    kept: set[str] = field(default_factory=set)  # all the modules whose matrices are only copied

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for step in self.steps for slot in step.slots.values())

    @property
    def entries(self) -> dict[str, Json]:
        """Those of all the quantised modules, for the settings."""
        entry = self.scheme.config_entry(self.input_scales)
        return dict.fromkeys(itertools.chain(self.experts, *self.dense.values()), entry) | self.fp8

    def rename(self, rename: Callable[[str], str]) -> None:
        self.steps = [renamed(step, rename) for step in self.steps]
        self.experts, self.kept = list(map(rename, self.experts)), set(map(rename, self.kept))
        self.fp8 = {rename(module): entry for module, entry in self.fp8.items()}


def make_plan(files: TensorTable, config: ModelConfig, recipe: Recipe) -> Plan:
    family, layouts = config.describe().family, expert_layouts(files, config)
    keep = covered(recipe.keep, files.file_of, layouts)
    experts = {entry.name for layout in layouts for entry in layout.names.values()}
    left = {name: files.entry(name) for name in files.file_of if name not in experts}
    fp8 = _fp8_matrices(files, left, config.quantization)
    has_fp8 = fp8 or any(layout.container in keep and layout.scheme is not UNQUANTIZED for layout in layouts)
    own = None if recipe.dense or has_fp8 else family.own_method  # a family's own layout has room for its experts only
    plan = Plan(scheme_to_write(recipe.dialect, recipe.format, own), recipe.rounder.input_scales)
    for layout in layouts:
        names = projection_names(layout, config.model_type)
        stacked = layout.fused and recipe.dialect == MODELOPT and family.stays_fused
        if layout.container in keep:
            _spare_experts(plan, layout, None if stacked else names, recipe.dialect)
            continue
        layout.fp4_format(recipe.format)
        plan.experts.append(layout.container)
        if stacked:
            plan.fused = True
            plan.steps += _stacked_experts(layout, plan.scheme, recipe)
        else:
            plan.steps += _separate_experts(layout, names, plan.scheme, recipe)
    roots, done = {module.partition("layers.")[0] for module in plan.experts}, dict[str, StoredMatrix]()
    for kind in recipe.dense:
        plan.dense[kind] = []
        for modules in _dense_groups(left.values(), fp8, roots, kind):
            if any(matrix.weight.name in keep for matrix in modules.values()):
                plan.spared += modules
                continue
            if any(matrix.shape[1] % recipe.format.block for matrix in modules.values()):
                plan.ragged += modules
                continue
            plan.dense[kind] += modules
            plan.steps.append(round_modules(modules, plan.scheme, recipe.rounder))
            done |= modules
    for module, matrix in fp8.items():
        if module not in done:
            steps, plan.fp8[module] = keep_fp8(module, matrix, recipe.dialect)
            plan.steps += steps
    for matrix in (fp8 | done).values():
        for entry in matrix.fields.values():
            del left[entry.name]
    plan.steps += map(copy, left.values())
    plan.undeclared = [name for name, each in left.items() if each.dtype == "F8_E4M3" and len(each.shape) > 2]
    plan.kept |= _kept_modules(left.values(), plan.fp8) - set(plan.experts)
    if any(renames_block(layout, config.model_type) for layout in layouts):
        plan.rename(as_published)
    return plan


def expert_layouts(files: TensorTable, config: ModelConfig) -> list[Layout]:
    layouts = []
    for index, names in names_by_layer(files.file_of).items():
        described = config.describe(layer=index)
        layer = find_layer(files, index, described.for_text(names), config.quantization)
        if isinstance(layer.scheme, Fp4Scheme):
            raise layer.sample.error(already_quantized(layer.scheme))
        layouts.append(check_layer(layer, described))
    if not layouts:
        raise files.error("no layer has routed experts")
    return layouts


def _fp8_matrices(files: TensorTable, entries: Mapping[str, Entry], settings: Quantization) -> dict[str, StoredMatrix]:
    """By module. A table in pieces is only copied, as is FP8 without a scale where the config declares nothing."""
    if settings.method:
        names = [name for name in entries if not _PIECE.search(name)]
    else:
        codes = {name.removesuffix("weight") for name, entry in entries.items() if entry.dtype.startswith("F8")}
        scaled = codes & {name.rpartition(".")[0] + "." for name in entries if "scale" in name.rpartition(".")[2]}
        names = [name for name in entries if name.rpartition(".")[0] + "." in scaled]
    matrices = find_linears(files, names, settings)
    for matrix in matrices.values():
        if isinstance(matrix.scheme, Fp4Scheme):
            raise matrix.weight.error(already_quantized(matrix.scheme))
    return {name.removesuffix(".weight"): matrix for name, matrix in matrices.items()}


def already_quantized(how: object) -> str:
    return f"is already quantised ({how}); give the 16-bit or FP8 checkpoint"


def _stacked_experts(layout: Layout, scheme: Fp4Scheme, recipe: Recipe) -> Iterator[Step]:
    for (_, role), fields in layout.projections.items():
        rows, columns = map(range, layout.shape(role))
        first = StoredMatrix(layout.scheme, fields, rows, columns, 0, layout.transposed)
        yield round_stack(
            tuple(replace(first, expert=expert) for expert in range(layout.experts)), scheme, recipe.rounder
        )
        if BIAS in fields:
            yield copy(fields[BIAS])


def _separate_experts(layout: Layout, names: Mapping[str, str], scheme: Fp4Scheme, recipe: Recipe) -> Iterator[Step]:
    for expert in range(layout.experts):
        *inputs, down = modules = _expert_modules(layout, names, expert)
        yield from (copy_field(module, matrix, BIAS) for module, matrix in modules if BIAS in matrix.fields)
        yield round_modules(dict(inputs), scheme, recipe.rounder)
        yield round_modules(dict([down]), scheme, recipe.rounder)


def _expert_modules(layout: Layout, names: Mapping[str, str], expert: int) -> list[tuple[str, StoredMatrix]]:
    matrices = expert_matrices(layout, expert).items()
    return [(f"{layout.container}.{expert}.{names[role]}", matrix) for role, matrix in matrices]


def _spare_experts(plan: Plan, layout: Layout, names: Mapping[str, str] | None, dialect: str) -> None:
    """Their values as they are, laid out like the rounded layers: under these `names`, or without any as stacks."""
    plan.spared.append(layout.container)
    if layout.scheme is not UNQUANTIZED and (layout.fused or "gate_up" in layout.roles):
        raise layout.sample.error("holds several FP8 matrices, which no dialect can declare, so it cannot be kept")
    if names is None:
        plan.steps += map(copy, layout.names.values())
        plan.kept.add(layout.container)
        return
    for expert in range(layout.experts):
        for module, matrix in _expert_modules(layout, names, expert):
            plan.steps += [copy_field(module, matrix, BIAS)] if BIAS in matrix.fields else []
            if layout.scheme is UNQUANTIZED:
                plan.steps.append(copy_field(module, matrix, UNQUANTIZED.weight))
                plan.kept.add(module)
                continue
            steps, entry = keep_fp8(module, matrix, dialect)
            plan.steps += steps
            if plan.fp8.setdefault(layout.container if dialect == MODELOPT else module, entry) != entry:
                raise matrix.weight.error("is not scaled as the layer's other FP8 experts are, so it cannot be kept")


def _dense_groups(
    entries: Collection[Entry], fp8: Mapping[str, StoredMatrix], roots: Collection[str], kind: str
) -> list[dict[str, StoredMatrix]]:
    """The language model's modules of one kind, in the groups that share a global scale."""
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, roots))})layers\.\d+\.{_DENSE[kind]}\.weight")
    groups: dict[str, dict[str, StoredMatrix]] = {}
    for entry in entries:
        if (match := pattern.fullmatch(entry.name)) and len(entry.shape) == 2:
            module = entry.name.removesuffix(".weight")
            if entry.dtype not in FLOATS and module not in fp8:
                raise entry.error(already_quantized(entry.stored_dtype))
            group = entry.name[: match.end("block")] if match["joined"] else module
            rows, columns = map(range, entry.shape)
            plain = StoredMatrix(UNQUANTIZED, {"weight": entry}, rows, columns)
            groups.setdefault(group, {})[module] = fp8.get(module, plain)
    return list(groups.values())


def _kept_modules(copied: Collection[Entry], fp8: Collection[str]) -> set[str]:
    """A head that is tied to the embeddings is in no file."""
    owners = {entry.name.rpartition(".") for entry in copied if len(entry.shape) > 1}
    kept = {module for module, _, key in owners if key == "weight" or module.endswith(".experts")}
    return kept if any(module.endswith("lm_head") for module in (*kept, *fp8)) else kept | {"lm_head"}
