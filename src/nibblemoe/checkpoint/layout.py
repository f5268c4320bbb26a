"""Where one layer's experts lie in the files, with every name, dtype and shape checked from the headers alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError, likewise, listed
from nibblemoe.checkpoint.io import CONFIG, Entry, TensorTable
from nibblemoe.checkpoint.models.config import ExpertsConfig
from nibblemoe.checkpoint.models.names import USUAL_PROJECTIONS, Name, names_by_layer, parse_name
from nibblemoe.checkpoint.schemes import (
    BIAS,
    FLOATS,
    UNQUANTIZED,
    Fields,
    Fp4Scheme,
    Fp8Scheme,
    Quantization,
    Scheme,
    identify,
)
from nibblemoe.formats import Format
from nibblemoe.kernels.spec import MAX_TOP_K
from nibblemoe.layers.checks import MAX_EXPERTS

Projections = dict[tuple[int | None, str], Fields]  # by expert (None if fused) and role


@dataclass(frozen=True)
class StoredLayer:
    """A layer's expert tensors, sorted by their names and not yet checked."""

    index: int
    scheme: Scheme
    projections: Projections
    names: dict[Name, Entry]

    @property
    def sample(self) -> Entry:
        """A weight, if there is one, to point at when the whole layer is at fault."""
        weights = (entry for name, entry in self.names.items() if name.field == self.scheme.weight)
        return next(weights, next(iter(self.names.values())))

    @cached_property
    def fused(self) -> bool:
        """Whether each tensor holds all the experts."""
        return next(iter(self.names)).expert is None

    @property
    def container(self) -> str:
        """For writing experts apart: the module that holds them."""
        return next(iter(self.names)).container

    @property
    def spellings(self) -> dict[str, str]:
        """For writing experts apart: the files' own names for the projections, such as w1, or else the usual ones."""
        own = {name.role: name.projection for name in self.names if name.expert == 0}
        return {role: own.get(role, usual) for role, usual in USUAL_PROJECTIONS.items()}


@dataclass(frozen=True)
class Layout(StoredLayer):
    """A layer whose tensors are complete and agree with each other and with the config."""

    config: ExpertsConfig
    roles: tuple[str, ...]
    experts: int
    hidden: int
    inner: int
    transposed: bool  # weights and block scales are [E, K, N]
    interleaved: bool  # the rows of "gate_up" alternate

    @property
    def stack(self) -> tuple[int, ...]:
        """The axes that come before those of one expert's tensor."""
        return (self.experts,) if self.fused else ()

    def shape(self, role: str) -> tuple[int, int]:
        """[N, K], counted in weights."""
        return (self.hidden, self.inner) if role == "down" else (self.inner * (1 + (role == "gate_up")), self.hidden)

    def fp4_format(self, wanted: Format | None) -> Format:
        """The stored format, or for FP8 and unquantised experts the `wanted` one."""
        if isinstance(self.scheme, Fp4Scheme):
            if wanted in (None, self.scheme.format):
                return self.scheme.format
            raise self.sample.error(
                f"layer {self.index} is already {self.scheme}, and is not rounded a second time; leave quantize out"
            )
        if wanted is None:
            raise self.sample.error(f"layer {self.index} has no FP4 experts: {unquantized(self.sample)}")
        if self.hidden % wanted.block or self.inner % wanted.block:
            raise self.sample.error(
                f"cannot be quantised to {wanted.name}: H={self.hidden} and I={self.inner} must be multiples of "
                f"{wanted.block}"
            )
        return wanted


def unquantized(weight: Entry) -> str:
    kind = f"unquantised {weight.dtype}" if weight.dtype in FLOATS else "FP8"
    return f'they are {kind}; pass quantize="nvfp4" or "mxfp4" to round them on load'


def row_slices(role: str, inner: int, interleaved: bool) -> dict[str, slice]:
    """The projections in a stored matrix, and the rows of each."""
    if role != "gate_up":
        return {role: slice(None)}
    if interleaved:
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(inner), "up": slice(inner, None)}


def find_layer(files: TensorTable, index: int, names: list[str], settings: Quantization) -> StoredLayer:
    """Open the files that hold `names`, which are all the expert tensors of one layer."""
    entries = [files.entry(name) for name in names]
    for file in sorted({files.file_of[name] for name in names}):
        if unlisted := names_by_layer(files.unlisted(file)).get(index):
            raise files.header(file)[unlisted[0]].error(f"is an expert tensor that {files.listing} does not list")

    parsed = [name for entry in entries if (name := parse_name(entry.name))]
    if len(parsed) < len(entries):
        refuse_unknown([entry for entry in entries if not parse_name(entry.name)], "its name follows no known pattern")
    first, style = entries[0], parsed[0]
    projections: Projections = {}
    for entry, name in zip(entries, parsed, strict=True):
        fields = projections.setdefault((name.expert, name.role), {})
        if name.prefix != style.prefix or (name.expert is None) != (style.expert is None) or name.field in fields:
            other = fields.get(name.field, first)
            raise entry.error(f"layer {index} has its experts under two names; the other is {other.name}")
        fields[name.field] = entry
    scheme = identify(projections.values(), settings)
    return StoredLayer(index, scheme, projections, dict(zip(parsed, entries, strict=True)))


def check_layer(layer: StoredLayer, config: ExpertsConfig) -> Layout:
    scheme = layer.scheme
    if scheme is not UNQUANTIZED and config.quantization.refusal:
        raise layer.sample.error(config.quantization.refusal)
    roles = _roles(layer, config)
    refuse_unknown(
        [entry for name, entry in layer.names.items() if name.role not in roles],
        f"the projections of this {config.name} layer are {', '.join(roles)}",
    )
    check_fields(scheme, layer.projections.values(), f"layer {layer.index}'s {scheme} experts", "expert tensor")
    count = None if layer.fused else _expert_count(layer, config)
    _check_limits(layer, config, count)
    for expert in [None] if count is None else range(count):
        _check_complete(layer, expert, roles, config)

    interleaved = config.family.interleaved or any(name.projection == "w13" for name in layer.names)
    unstacked = _unstacked(layer, config)
    layer = unstacked or layer

    def shaped(transposed: bool) -> Layout:
        stored, sizes = (layer.index, scheme, layer.projections, layer.names), _sizes(layer, config, count, transposed)
        layout = Layout(*stored, config, roles, *sizes, transposed, interleaved)
        text = f"E={layout.experts}, H={layout.hidden}, I={layout.inner}"
        if claims := [claim for claim in (config.experts, config.hidden, config.inner) if claim]:
            text += f" ({CONFIG} has {listed(claims)})"
        checked: dict[str, object] = {}
        for (_, role), fields in layout.projections.items():
            if (form := form_of(fields)) != checked.get(role):
                stacking = {"stack": layout.stack, "transposed": transposed, "paired": role == "gate_up"}
                check_shapes(scheme, fields, layout.shape(role), text, **stacking)
                checked[role] = form
        return layout

    if not layer.fused or scheme.blocked or scheme.words or unstacked:
        return shaped(False)
    usually = config.family.transposed and "gate" not in roles  # whoever took gate and up apart made them [N, K]
    try:
        return shaped(usually)
    except CheckpointError as usual:
        # Some families have been saved both ways round. The config's H and I fit only one of them.
        if config.hidden is None or config.inner is None:
            raise
        try:
            return shaped(not usually)
        except CheckpointError:
            raise usual from None


def form_of(fields: Fields) -> object:
    """Equal for matrices whose tensors have the same dtypes and shapes."""
    return {field: (entry.dtype, entry.shape) for field, entry in fields.items()}


def check_fields(scheme: Scheme, matrices: Collection[Fields], subject: str, kind: str) -> None:
    """Every tensor is one of the scheme's, in a dtype that it may have."""
    dtypes, unknown = {**scheme.dtypes, BIAS: FLOATS}, []
    for fields in matrices:
        for field, entry in fields.items():
            if field in dtypes and entry.dtype not in dtypes[field]:
                raise entry.error(f"dtype must be {' or '.join(dtypes[field])} for {subject}, got {entry.dtype}")
            if field not in dtypes and field not in scheme.optional:
                unknown.append(entry)
    refuse_unknown(unknown, f"{scheme} weights have no such part, and leaving it out could change the result", kind)


def matrix_shape(scheme: Scheme, weight: Entry, fused: bool = False, transposed: bool = False) -> tuple[int, int]:
    """[N, K], counted in weights, as this tensor has them."""
    rank = 2 + fused + scheme.blocked
    if len(weight.shape) != rank or 0 in weight.shape:
        raise weight.error(f"shape must have {rank} axes, none of them empty, got {weight.shape}")
    rows, columns = weight.shape[fused:][:2][:: -1 if transposed else 1]
    return rows, columns * scheme.widths[scheme.weight]


def check_shapes(scheme: Scheme, fields: Fields, shape: tuple[int, int], sizes: str, **stacking: Any) -> None:
    """`sizes` says where `shape` comes from, and `stacking` is as for `Scheme.shapes`."""
    weight, block = fields[scheme.weight], max(scheme.widths.values())
    if shape[1] % block:
        raise weight.error(f"shape {weight.shape} cannot hold whole blocks of {block} with {sizes}")
    for field, allowed in scheme.shapes(*shape, **stacking).items():
        if field in fields and fields[field].shape not in allowed:
            usual = dict.fromkeys(str(each) for each in allowed if len(each) == len(allowed[0]))
            raise fields[field].error(f"shape must be {' or '.join(usual)} for {sizes}, got {fields[field].shape}")


def refuse_unknown(entries: list[Entry], why: str, kind: str = "expert tensor") -> None:
    if entries:
        raise entries[0].error(f"unknown {kind}: {why}{likewise([entry.name for entry in entries])}")


def _roles(layer: StoredLayer, config: ExpertsConfig) -> tuple[str, ...]:
    if not config.family.gated:
        return "up", "down"
    found = Counter(role for _, role in layer.projections)
    apart, fused = found["gate"] + found["up"], (None, "down") in layer.projections
    joined = 2 * found["gate_up"] > apart or (fused and not apart)
    return ("gate_up", "down") if joined else ("gate", "up", "down")


def _expert_count(layer: StoredLayer, config: ExpertsConfig) -> int:
    last = max(layer.names, key=lambda name: name.expert or 0)
    found = (last.expert or 0) + 1
    if config.experts is None:
        return found
    if found > config.experts.value:
        raise layer.names[last].error(f"expert {last.expert} is one too many: {CONFIG} has {config.experts}")
    return config.experts.value


def _check_limits(layer: StoredLayer, config: ExpertsConfig, count: int | None) -> None:
    count = config.experts.value if config.experts else count or max(layer.sample.shape[:1], default=0)
    if count > MAX_EXPERTS:
        found = f"{CONFIG} has {config.experts}" if config.experts else f"there are {count} experts"
        raise layer.sample.error(f"{found}, and a layer has at most {MAX_EXPERTS}")
    if config.top_k and config.top_k.value > MAX_TOP_K:
        raise layer.sample.error(f"{CONFIG} has {config.top_k}, and a token has at most {MAX_TOP_K} experts")


def _check_complete(layer: StoredLayer, expert: int | None, roles: tuple[str, ...], config: ExpertsConfig) -> None:
    for role in roles:
        fields = layer.projections.get((expert, role), {})
        first = layer.projections.get((None if expert is None else 0, role), {})
        if BIAS in fields and BIAS not in first and not config.family.biased:
            refuse_unknown([fields[BIAS]], "expert 0 has no such bias")
        for field in (*layer.scheme.dtypes, *([BIAS] if config.family.biased or BIAS in first else [])):
            if field not in fields:
                raise _missing(layer, expert, role, field, config)


def _missing(layer: StoredLayer, expert: int | None, role: str, field: str, config: ExpertsConfig) -> CheckpointError:
    """The error for an absent tensor, which is spelt like its nearest relative and blamed on that one's file."""
    scheme = layer.scheme
    like = max(layer.names, key=lambda name: (name.role == role, name.expert == expert, name.field == scheme.scales))
    twin = next((name for name in layer.names if name.field == field), None)
    name = (like if twin is None else like._replace(joint=twin.joint)).relative(expert, role, field)
    cause = f"is missing from layer {layer.index}" + ("" if expert is None else f", expert {expert}")
    if config.experts and all(other.expert != expert for other in layer.names):
        cause += f", like the rest of that expert; {CONFIG} has {config.experts}"
    return CheckpointError(f"{layer.names[like].file}: {name}: {cause}")


def _unstacked(layer: StoredLayer, config: ExpertsConfig) -> StoredLayer | None:
    """Views [E, N, ...] of a layer that is stored as [E N, ...], with one expert's rows after another's."""
    if not layer.fused or config.experts is None:
        return None
    count, projections = config.experts.value, Projections()
    blocks = layer.scheme.blocks if isinstance(layer.scheme, Fp8Scheme) else ()
    heights = {1, *(height for height, _ in blocks if height)}  # the rows of weights that a row of a field stands for
    for key, fields in layer.projections.items():
        shape = fields[layer.scheme.weight].shape
        if len(shape) != 2 + layer.scheme.blocked or shape[0] % count:
            return None
        lengths = {shape[0] // height for height in heights if shape[0] // count % height == 0}
        projections[key] = fields | {
            field: replace(entry, shape=(count, entry.shape[0] // count, *entry.shape[1:]))
            for field, entry in fields.items()
            if entry.shape and entry.shape[0] in lengths
        }
    return replace(layer, projections=projections)


def _sizes(layer: StoredLayer, config: ExpertsConfig, count: int | None, transposed: bool) -> tuple[int, int, int]:
    """E, H and I as the config claims them; where it is silent, as the first down projection has them."""
    down = layer.projections[None if layer.fused else 0, "down"][layer.scheme.weight]
    hidden, inner = matrix_shape(layer.scheme, down, layer.fused, transposed)
    return (
        config.experts.value if config.experts else count or down.shape[0],
        config.hidden.value if config.hidden else hidden,
        config.inner.value if config.inner else inner,
    )
