"""One calibration: which matrices a text reaches, and the walk through the layers that rounds them."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nibblemoe.calibration.experts import RoutedLayer, stored_matrices
from nibblemoe.calibration.linears import WatchedLinear
from nibblemoe.calibration.lockstep import Finished, Lockstep
from nibblemoe.calibration.own_text import OwnText
from nibblemoe.calibration.pace import time_left
from nibblemoe.calibration.results import Results, Wanted, key_of
from nibblemoe.calibration.store import Store, StoredRounder
from nibblemoe.calibration.streamed import StreamedModel
from nibblemoe.calibration.text import FileText
from nibblemoe.checkpoint.declare import Json
from nibblemoe.checkpoint.errors import listed
from nibblemoe.checkpoint.export.calibrator import CalibrationReport
from nibblemoe.checkpoint.export.plan import Plan
from nibblemoe.checkpoint.io import TensorTable

_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}


class CalibrationJob:
    def __init__(
        self,
        model: StreamedModel,
        text: FileText | OwnText,
        store: Store,
        activation_scales: bool,
        progress: Callable[[str], object],
    ):
        self._model, self._text, self._store, self._progress = model, text, store, progress
        self.rounder = StoredRounder("search", activation_scales, store=store)

    def prepare(self, files: TensorTable, plan: Plan) -> CalibrationReport:
        self._files, self._plan, model = files, plan, self._model
        model.place(files)
        self._wanted = wanted = Wanted((step.group for step in plan.steps), plan.scheme.format, model.device)
        self._dense = model.linears(wanted.groups)
        routed = {
            key_of(matrix)
            for layout in model.inventory.experts.values()
            for expert in range(layout.experts)
            for matrices in stored_matrices(layout, expert)
            for matrix in matrices
        }
        return self._report(routed | self._dense.keys())

    def run(self) -> CalibrationReport:
        store, run, rounded = self._store, self._identity(), (step for step in self._plan.steps if step.group)
        windows = store.reopen(run)
        outputs = 2 * 4 * self._text.tokens * self._model.model.get_input_embeddings().embedding_dim
        store.check_room(self._plan.nbytes + outputs + sum(s.nbytes for step in rounded for s in step.slots.values()))
        if resumed := store.layers:
            self._progress(f"Resuming after {resumed} layers, from {store.path}")
        if windows is None:
            store.create(run, windows := self._text.windows())
        try:
            _Walk(self._model, self._wanted, self._dense, store, self._progress).run(windows)
        except BaseException:
            if not store.layers and isinstance(self._text, FileText):
                store.clear()
            raise
        return replace(self._report(set(store.input_scales)), parts=store.parts, resumed_layers=resumed)

    def clear(self) -> None:
        self._store.clear()

    def _report(self, reached: set[str]) -> CalibrationReport:
        unreached = list(dict.fromkeys(key.partition("[")[0] for key in self._wanted.groups if key not in reached))
        if unreached and self.rounder.input_scales:
            raise ValueError(
                f"no text runs through {listed(unreached)}, so they can have no activation scales; keep them "
                "unquantised, or write no such scales"
            )
        return CalibrationReport(self._text.name, self._text.tokens, self.rounder.input_scales, unreached)

    def _identity(self) -> Json:
        """All that the finished layers depend on."""
        from nibblemoe import __version__

        source = self._model.config.source
        opened = filter(None, map(source.open, sorted({source.config_file, *self._files.file_of.values()})))
        files = [(file.path.name, file.size, file.path.stat().st_mtime_ns) for file in opened]
        groups = [(key, key_of(group[0])) for key, group in self._wanted.groups.items()]
        return {
            "version of nibblemoe": __version__,
            "source": _digest(files),
            "text or seed": self._text.identity,
            "format": self._wanted.format.name,
            "choice of matrices": _digest(groups),
            "device": self._model.device.type,
        }


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class _Walk:
    """All the batches go through a layer before any enters the next.

    The layers that an earlier run finished are passed over if their last output is all that later ones need. Otherwise
    they run again, without being rounded.
    """

    def __init__(
        self,
        model: StreamedModel,
        wanted: Wanted,
        dense: dict[str, str],
        store: Store,
        progress: Callable[[str], object],
    ):
        self._model, self._wanted, self._dense, self._store, self._progress = model, wanted, dense, store, progress
        self._lockstep, self._left, self._finished = Lockstep(), set(model.layers), store.layers
        self._results: Results | None = None  # of the present layer, if it is to be rounded
        self._watched: list[WatchedLinear] = []
        self._visits, self._passing, self._plain = 0, False, True
        self._meetings = {path: (partial(self._enter, path), partial(self._leave, path)) for path in model.layers}
        for path, owner in ({path: path for path in model.inventory.experts} | model.inventory.twins).items():
            model.model.get_submodule(path).packed = _Meeting(self._lockstep, partial(self._experts, owner))

    @torch.no_grad()
    def run(self, windows: torch.Tensor) -> None:
        model, size = self._model, _BATCH_TOKENS.get(self._model.device.type, _BATCH_TOKENS["cpu"])
        model.load(None)
        self._passing = self._store.has_outputs() and model.is_chain(windows[:1])
        model.wrap_layers(self._layer)
        self._start = time.monotonic()
        self._lockstep.run(partial(model.forward, each) for each in windows.split(max(1, size // windows.shape[1])))
        model.unload(None)

    def _layer(self, path: str, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        enter, leave = self._meetings[path]
        self._lockstep.meet(enter)
        return self._lockstep.meet(leave, arguments[0] if self._passing else forward(*arguments, **keywords))

    def _enter(self, layer: str, batches: list[None]) -> None:
        if self._visits == self._finished:
            self._passing, self._start = False, time.monotonic()
        if not self._passing:
            self._model.load(layer)
        if self._visits >= self._finished and layer in self._left:  # a looped model comes to a layer again
            self._results = Results()
            self._watched = [
                WatchedLinear(self._model.model.get_submodule(path), key, self._wanted)
                for key, path in self._dense.items()
                if self._model.layer_of(path) == layer
            ]

    def _experts(self, path: str, batches: list[tuple[torch.Tensor, ...]]) -> list[torch.Tensor]:
        layout, results = self._model.inventory.experts[path], self._results
        layer = RoutedLayer(layout, self._wanted, *map(torch.cat, zip(*batches, strict=True)))
        key = key_of(stored_matrices(layout, 0)[1][0])
        if results is None or key not in self._wanted.groups or key in results.input_scales:
            y = layer.output()
        else:
            y = layer.round(layout.container, results)
        return list(y.split([len(x) for x, _, _ in batches]))

    def _leave(self, layer: str, outputs: list[Any]) -> list[Any]:
        self._model.unload(layer)
        self._left.discard(layer)
        self._visits += 1
        self._plain &= isinstance(outputs[0], torch.Tensor)
        if self._visits > self._finished:
            self._finish(self._results or Results(), outputs if self._plain else None)
        elif self._passing and self._visits == self._finished:
            outputs = [each.to(self._model.device) for each in self._store.outputs(len(outputs))]
        if not self._left:
            raise Finished
        return outputs

    def _finish(self, results: Results, outputs: list[torch.Tensor] | None) -> None:
        called = {each.key: each.largest.item() for each in self._watched if each.round(results)}
        for key in called:  # engines keep one input scale for the matrices that they multiply by at once
            results.set_input_scale([key], max(called.get(key_of(each), 0) for each in self._wanted.groups[key]))
        self._results, self._watched = None, []
        self._model.config.source.check_unchanged()
        self._store.add(results, outputs)
        done, layers = self._visits - self._finished, len(self._model.layers)
        left = time_left(self._start, done, done + len(self._left))
        self._progress(f"Calibrated {layers - len(self._left)} of {layers} layers; {left}")


class _Meeting:
    """Stands for a layer's packed experts."""

    def __init__(self, lockstep: Lockstep, meeting: Callable[[list[Any]], list[Any]]):
        self._lockstep, self._meeting = lockstep, meeting

    def __call__(self, *arguments: torch.Tensor) -> torch.Tensor:
        return self._lockstep.meet(self._meeting, arguments)
