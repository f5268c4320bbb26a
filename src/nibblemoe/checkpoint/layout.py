"""Where one layer's experts lie in the files, with every name, dtype and shape checked from the headers alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from nibblemoe.checkpoint.errors import CheckpointError, listed
from nibblemoe.checkpoint.io.safetensors import INDEX, Entry, TensorFiles
from nibblemoe.checkpoint.io.source import CONFIG
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import Name, names_by_layer, parse_name, usual_projection
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, FP8, Dialect, identify

Fields = dict[str, Entry]  # one projection's tensors
Projections = dict[tuple[int | None, str], Fields]  # by expert (None if fused) and role


@dataclass(frozen=True)
class StoredLayer:
    """A layer's expert tensors, sorted by their names and not yet checked."""

    index: int
    dialect: Dialect
    projections: Projections
    names: dict[Name, Entry]

    @property
    def sample(self) -> Entry:
        """A weight, if there is one, to point at when the whole layer is at fault."""
        weights = (entry for name, entry in self.names.items() if name.field == self.dialect.weight)
        return next(weights, next(iter(self.names.values())))


@dataclass(frozen=True)
class Layout:
    """A layer whose tensors are complete and agree with each other and with the config."""

    index: int
    dialect: Dialect
    projections: Projections
    roles: tuple[str, ...]
    experts: int
    hidden: int
    inner: int
    fused: bool  # each tensor holds all the experts
    transposed: bool  # weights and block scales are [E, K, N]
    interleaved: bool  # the rows of "gate_up" alternate


def find_layer(files: TensorFiles, index: int, names: list[str]) -> StoredLayer:
    """Open the files that hold `names`, which are all the expert tensors of one layer."""
    entries = [files.entry(name) for name in names]
    for file in sorted({files.file_of[name] for name in names}):
        header = files.header(file)
        if unlisted := names_by_layer(name for name in header if name not in files.file_of).get(index):
            raise header[unlisted[0]].error(f"is an expert tensor that {INDEX} does not list")

    parsed = {entry: name for entry in entries if (name := parse_name(entry.name))}
    _refuse_unknown([entry for entry in entries if entry not in parsed], "its name follows no known pattern")
    first, style = next(iter(parsed.items()))
    projections: Projections = {}
    for entry, name in parsed.items():
        fields = projections.setdefault((name.expert, name.role), {})
        if name.prefix != style.prefix or (name.expert is None) != (style.expert is None) or name.field in fields:
            other = fields.get(name.field, first)
            raise entry.error(f"layer {index} has its experts under two names; the other is {other.name}")
        fields[name.field] = entry
    # By majority, so that the blame falls on the odd one out.
    votes = Counter(identify({key: entry.dtype for key, entry in fields.items()}) for fields in projections.values())
    return StoredLayer(index, votes.most_common(1)[0][0], projections, {name: entry for entry, name in parsed.items()})


def check_layer(layer: StoredLayer, config: ModelConfig) -> Layout:
    dialect = layer.dialect
    if dialect is FP8:
        raise layer.sample.error(f"layer {layer.index} has no FP4 experts: they are FP8, which is not read")
    if dialect.format and config.refusal:
        raise layer.sample.error(config.refusal)
    roles = _roles(layer, config)
    fused = next(iter(layer.names)).expert is None
    _check_fields(layer, roles, config)
    count = None if fused else _expert_count(layer, config)
    for expert in [None] if count is None else range(count):
        _check_complete(layer, expert, roles, config)

    interleaved = config.family.interleaved or any(name.projection == "w13" for name in layer.names)

    def shaped(transposed: bool) -> Layout:
        sizes = _sizes(layer, config, count, transposed)
        layout = Layout(layer.index, dialect, layer.projections, roles, *sizes, fused, transposed, interleaved)
        _check_shapes(layout, config)
        return layout

    if not fused or dialect.blocked:
        return shaped(False)
    try:
        return shaped(config.family.transposed)
    except CheckpointError as usual:
        # Some families have been saved both ways round. The config's H and I fit only one of them.
        if config.hidden is None or config.inner is None:
            raise
        try:
            return shaped(not config.family.transposed)
        except CheckpointError:
            raise usual from None


def _refuse_unknown(entries: list[Entry], why: str) -> None:
    if entries:
        others = f"; likewise {listed(entry.name for entry in entries[1:])}" if entries[1:] else ""
        raise entries[0].error(f"unknown expert tensor: {why}{others}")


def _roles(layer: StoredLayer, config: ModelConfig) -> tuple[str, ...]:
    if not config.family.gated:
        return "up", "down"
    found = Counter(role for _, role in layer.projections)
    apart, fused = found["gate"] + found["up"], (None, "down") in layer.projections
    joined = 2 * found["gate_up"] > apart or (fused and not apart)
    return ("gate_up", "down") if joined else ("gate", "up", "down")


def _check_fields(layer: StoredLayer, roles: tuple[str, ...], config: ModelConfig) -> None:
    dialect = layer.dialect
    _refuse_unknown(
        [entry for name, entry in layer.names.items() if name.role not in roles],
        f"the projections of this {config.model_type} layer are {', '.join(roles)}",
    )
    dtypes = {**dialect.dtypes, BIAS: FLOATS}
    for name, entry in layer.names.items():
        if name.field in dtypes and entry.dtype not in dtypes[name.field]:
            raise entry.error(
                f"dtype must be {' or '.join(dtypes[name.field])} for layer {layer.index}'s {dialect} experts, "
                f"got {entry.dtype}"
            )
    _refuse_unknown(
        [entry for name, entry in layer.names.items() if name.field not in (*dtypes, dialect.input_scale)],
        f"{dialect} weights have no such part, and leaving it out could change the result",
    )


def _expert_count(layer: StoredLayer, config: ModelConfig) -> int:
    last = max(layer.names, key=lambda name: name.expert or 0)
    found = (last.expert or 0) + 1
    if config.experts is None:
        return found
    if found > config.experts.value:
        raise layer.names[last].error(f"expert {last.expert} is one too many: {CONFIG} has {config.experts}")
    return config.experts.value


def _check_complete(layer: StoredLayer, expert: int | None, roles: tuple[str, ...], config: ModelConfig) -> None:
    for role in roles:
        fields = layer.projections.get((expert, role), {})
        first = layer.projections.get((None if expert is None else 0, role), {})
        if BIAS in fields and BIAS not in first and not config.family.biased:
            _refuse_unknown([fields[BIAS]], "expert 0 has no such bias")
        for field in (*layer.dialect.dtypes, *([BIAS] if config.family.biased or BIAS in first else [])):
            if field not in fields:
                raise _missing(layer, expert, role, field, config)


def _missing(layer: StoredLayer, expert: int | None, role: str, field: str, config: ModelConfig) -> CheckpointError:
    """The error for an absent tensor, which is spelt like its nearest relative and blamed on that one's file."""
    like = max(layer.names, key=lambda name: (name.role == role, name.expert == expert))
    projection = like.projection if like.role == role else usual_projection(role, like.projection)
    name = replace(like, expert=expert, projection=projection, field=field)
    cause = f"is missing from layer {layer.index}" + ("" if expert is None else f", expert {expert}")
    if config.experts and all(other.expert != expert for other in layer.names):
        cause += f", like the rest of that expert; {CONFIG} has {config.experts}"
    return CheckpointError(f"{layer.names[like].file}: {name}: {cause}")


def _sizes(layer: StoredLayer, config: ModelConfig, count: int | None, transposed: bool) -> tuple[int, int, int]:
    """E, H and I as the config claims them; where it is silent, as the first down projection has them."""
    dialect, fused = layer.dialect, count is None
    down = layer.projections[None if fused else 0, "down"][dialect.weight]
    rank = 2 + fused + dialect.blocked
    if len(down.shape) != rank or 0 in down.shape:
        raise down.error(f"shape must have {rank} axes, none of them empty, got {down.shape}")
    hidden, inner = down.shape[fused:][:2][:: -1 if transposed else 1]
    if dialect.format:
        inner *= dialect.format.block if dialect.blocked else 2
    return (
        config.experts.value if config.experts else count or down.shape[0],
        config.hidden.value if config.hidden else hidden,
        config.inner.value if config.inner else inner,
    )


def _check_shapes(layout: Layout, config: ModelConfig) -> None:
    dialect = layout.dialect
    sizes = f"E={layout.experts}, H={layout.hidden}, I={layout.inner}"
    if claims := [claim for claim in (config.experts, config.hidden, config.inner) if claim]:
        sizes += f" ({CONFIG} has {listed(claims)})"
    allowed = {role: _shapes(layout, role) for role in layout.roles}
    for (_, role), fields in layout.projections.items():
        if dialect.format and (layout.hidden % dialect.format.block or layout.inner % dialect.format.block):
            entry = fields[dialect.weight]
            raise entry.error(f"shape {entry.shape} cannot hold whole blocks of {dialect.format.block} with {sizes}")
        for field, shapes in allowed[role].items():
            if field in fields and fields[field].shape not in shapes:
                raise fields[field].error(f"shape must be {shapes[0]} for {sizes}, got {fields[field].shape}")


def _shapes(layout: Layout, role: str) -> dict[str, list[tuple[int, ...]]]:
    """The shapes that each field of a projection may have."""
    dialect, stack = layout.dialect, (layout.experts,) if layout.fused else ()
    rows, columns = (layout.hidden, layout.inner) if role == "down" else (layout.inner, layout.hidden)
    rows *= 2 if role == "gate_up" else 1

    def matrix(weights_per_element: int) -> tuple[int, ...]:
        across = columns // weights_per_element
        return (*stack, across, rows) if layout.transposed else (*stack, rows, across)

    shapes = {dialect.weight: [matrix(2 if dialect.format else 1)]}
    if dialect.format and dialect.scales:
        shapes[dialect.scales] = [matrix(dialect.format.block)]
        if dialect.blocked:
            shapes[dialect.weight] = [(*matrix(dialect.format.block), dialect.format.block // 2)]
    if dialect.global_scale:
        shapes[dialect.global_scale] = [(), (1,), stack]
    return {**shapes, BIAS: [(*stack, rows)]}
