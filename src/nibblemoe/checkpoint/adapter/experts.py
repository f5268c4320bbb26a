"""The updates to a layer's routed experts, from any of PEFT's layouts.

Stacked     experts[.base_layer].lora_A is [E r, K], and expert e has its rows e r to (e + 1) r. lora_B is [N, r E], and
            expert e has its columns e, e + E and so on. With two parameters, the first is inside the second's wrapper.
            Some releases, and some families, have K and N the other way round.
Per expert  experts.<e>.<projection>.lora_A is [r, K], and lora_B is [N, r].
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from nibblemoe.checkpoint.adapter.files import Adapter, Pair
from nibblemoe.checkpoint.adapter.settings import BY_EXPERT, matches
from nibblemoe.checkpoint.layout import row_slices
from nibblemoe.checkpoint.models.names import Name, parse_name
from nibblemoe.kernels.spec import LowRank


@dataclass(frozen=True)
class Stacking:
    """A layer's experts as transformers holds them: two stacked parameters, for the GEMMs "up" and "down"."""

    experts: int
    hidden: int
    inner: int
    gated: bool
    transposed: bool  # they are [E, K, N]
    marked_transposed: bool  # the module says so, in `is_transposed`, which PEFT goes by
    interleaved: bool

    @property
    def parameters(self) -> dict[str, str]:
        """Each one's GEMM, in the module's order."""
        return {"gate_up_proj" if self.gated else "up_proj": "up", "down_proj": "down"}

    def shape(self, gemm: str) -> tuple[int, int]:
        """[N, K]."""
        return (self.hidden, self.inner) if gemm == "down" else (self.inner * (1 + self.gated), self.hidden)

    @property
    def reversed(self) -> bool:
        """Whether today's PEFT has B on the input and A on the output."""
        return self.transposed != self.marked_transposed

    def unstack(self, a: torch.Tensor, b: torch.Tensor, reversed: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """PEFT's matrices as views [E, r, K] and [E, N, r]."""
        a, b = a.unflatten(0, (self.experts, -1)), b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return (b.mT, a.mT) if reversed else (a, b)

    def stack(self, update: LowRank) -> tuple[torch.Tensor, torch.Tensor]:
        """The matrices that today's PEFT would hold."""
        a, b = (update.b.mT, update.a.mT) if self.reversed else (update.a, update.b)
        return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)

    def rows(self, role: str) -> slice:
        """Those of "gate", "up" or "down" in its parameter."""
        return (
            row_slices("gate_up", self.inner, self.interleaved)[role] if self.gated and role != "down" else slice(None)
        )


def read_updates(adapter: Adapter, layer: int, stacking: Stacking) -> dict[str, LowRank]:
    """By GEMM, in float32. The rows of b are in the order of the stacked parameter's."""
    pairs = adapter.experts[layer]
    names = {module: parse_name(f"{module}.weight") for module in pairs}
    apart = {module: name for module, name in names.items() if name and name.expert is not None}
    if not apart:
        return _stacked(adapter, pairs, stacking)
    if odd := [module for module in pairs if module not in apart]:
        raise pairs[odd[0]].a.error("is not for one expert's projection, as the layer's other tensors are")
    return _apart(adapter, pairs, apart, stacking)


def _apart(adapter: Adapter, pairs: dict[str, Pair], names: dict[str, Name], stacking: Stacking) -> dict[str, LowRank]:
    """Gate and up each get ranks of their own, as in PEFT. Missing ranks and experts are zeros."""
    roles = ("gate", "up", "down")[not stacking.gated :]
    modules: dict[str, dict[int, str]] = {role: {} for role in roles}
    for module, name in names.items():
        assert name.expert is not None
        if name.role not in roles or name.field != "weight" or name.expert >= stacking.experts:
            raise pairs[module].a.error(f"fits none of the model's {stacking.experts} experts of {', '.join(roles)}")
        if (other := modules[name.role].setdefault(name.expert, module)) != module:
            raise pairs[module].a.error(f"is for the same weights as {pairs[other].a.name}")
        shape = stacking.shape("down") if name.role == "down" else (stacking.inner, stacking.hidden)
        pairs[module].check_shapes(adapter.settings.rank(module), *shape, "the model and the config's rank")
    updates = {}
    for gemm, own in ("up", roles[:-1]), ("down", roles[-1:]):
        ranks = [max(map(adapter.settings.rank, modules[role].values()), default=0) for role in own]
        if not (total := sum(ranks)):
            continue
        (rows, columns), zeros = stacking.shape(gemm), torch.zeros((), dtype=torch.float32, device="cpu").new_zeros
        a, b = zeros((stacking.experts, total, columns)), zeros((stacking.experts, rows, total))
        for index, role in enumerate(own):
            for expert, module in modules[role].items():
                (first, second), start = pairs[module].read(), sum(ranks[:index])
                a[expert, start : start + len(first)] = first
                b[expert, stacking.rows(role), start : start + len(first)] = second * adapter.settings.scale(module)
        updates[gemm] = LowRank(a, b, 1.0, gemm == "up" and stacking.interleaved)
    return updates


def _stacked(adapter: Adapter, pairs: dict[str, Pair], stacking: Stacking) -> dict[str, LowRank]:
    settings, updates = adapter.settings, dict[str, LowRank]()
    for module, pair in pairs.items():
        gemm, target = _target(adapter, module, pairs, stacking)
        if gemm in updates:
            raise pair.a.error("is for the same weights as another of the layer's tensors")
        reversed, rank, shape = _is_reversed(adapter, pair, gemm, stacking), settings.rank(target), stacking.shape(gemm)
        subject = f"{target}, with {stacking.experts} experts and rank {rank}"
        pair.check_shapes(stacking.experts * rank, shape[reversed], shape[not reversed], subject)
        a, b = pair.read()
        if settings.b_layout() == BY_EXPERT:
            b = b.unflatten(1, (stacking.experts, rank)).mT.flatten(1)
        factors = stacking.unstack(a, b, reversed)
        updates[gemm] = LowRank(*factors, settings.scale(target), gemm == "up" and stacking.interleaved)
    return updates


def _target(adapter: Adapter, module: str, pairs: dict[str, Pair], stacking: Stacking) -> tuple[str, str]:
    """A stacked pair's GEMM, and the parameter's name in the settings."""
    name, owner, (first, second) = (
        parse_name(f"{module}.weight"),
        module.removesuffix(".base_layer"),
        stacking.parameters,
    )
    if name and name.field == "weight" and name.role in ("gate_up" if stacking.gated else "up", "down"):
        return "down" if name.role == "down" else "up", f"{module}.weight"  # a module of its own, in transformers 4
    if not owner.endswith(".experts") or owner not in pairs:
        raise pairs[module].a.error("is for the routed experts, in a layout that is not known")
    if f"{owner}.base_layer" in pairs:
        parameter = second if module == owner else first
    elif stacking.gated:
        sizes = {pairs[module].a.shape[1], pairs[module].b.shape[0]}
        parameter = first if sizes == set(stacking.shape("up")) else second
    else:
        named = (*adapter.settings.names("target_parameters"), *adapter.settings.names("target_modules"))
        found = [each for each in (first, second) if matches(f"{owner}.{each}", named)]
        if len(found) != 1:
            raise pairs[module].a.error(f"could be for {first} or {second}, and the config does not name just one")
        (parameter,) = found
    return stacking.parameters[parameter], f"{owner}.{parameter}"


def _is_reversed(adapter: Adapter, pair: Pair, gemm: str, stacking: Stacking) -> bool:
    """Its shape shows it. For a square matrix that of another pair may, and else the release of PEFT."""
    others = (each for pairs in adapter.experts.values() for each in pairs.values())
    for each in pair, *others:
        for rows, columns in map(stacking.shape, [gemm] if each is pair else ["up", "down"] * stacking.gated):
            if rows != columns and {each.a.shape[1], each.b.shape[0]} == {rows, columns}:
                return each.a.shape[1] == rows
    rows, columns = stacking.shape(gemm)
    return rows == columns and adapter.settings.a_is_on_last_axis(stacking.marked_transposed) == stacking.transposed
