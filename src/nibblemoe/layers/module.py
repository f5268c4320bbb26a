"""What the layers share as modules: filling, moving, state dicts, copies and pickles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Self

import torch
from torch import nn

from nibblemoe.layers import stored_form
from nibblemoe.layers.checks import check_values
from nibblemoe.layers.store import Projection, WeightStore
from nibblemoe.ops.experts import check_device
from nibblemoe.ops.packed import PackedWeight

_PICKLE_VERSION = 2  # 1 had no input scales and no `total_experts`


class PackedModule(nn.Module):
    """A layer whose children are its `WeightStore`s."""

    _spec: Any
    _spec_text: str | None  # what the op is told, once every store is filled

    @property
    def format(self) -> str:
        return self._spec.format

    @property
    def precision(self) -> str:
        return self._spec.precision

    @property
    def device(self) -> torch.device:
        return next(self._stores()).weights.device

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that would build this layer again."""
        raise NotImplementedError

    def _current_spec(self) -> Any:
        """The spec, with what the stores' layouts have to say."""
        raise NotImplementedError

    def _check_block_scaled(self) -> None:
        """Compare the block-scaled kernels with the reference on this layer's weights."""
        raise NotImplementedError

    def _stores(self) -> Iterator[WeightStore]:
        return (child for child in self.children() if isinstance(child, WeightStore))

    def _filled_spec(self) -> str:
        if self._spec_text is None:
            raise RuntimeError("this layer was built from meta tensors and has no weights yet: call load_state_dict")
        return self._spec_text

    def _packed_weight(self, store: WeightStore) -> PackedWeight:
        self._filled_spec()
        return PackedWeight(store.packed, store.spec_text)

    def _fill(self, projections: Mapping[str, Projection], device: torch.device) -> None:
        check_values(projections)
        for store in self._stores():
            if store.weights.device != device:
                store.allocate(device)
            store.fill(projections)
        self._describe()

    def _describe(self) -> None:
        """Bring what the op is told up to date with the stores."""
        self._spec = self._current_spec()
        self._spec_text = self._spec.to_text() if all(store.filled for store in self._stores()) else None
        for store, spec in zip(self._stores(), self._spec.weights, strict=True):
            store.spec_text = spec.to_text()
        if self._spec_text and self._spec.block_scaled:
            self._check_block_scaled()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        check_device(self.precision, fn(next(self._stores()).weights.new_empty(1)).device)
        for store in self._stores():
            store._apply(fn)
        self._describe()
        return self

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {key: tensor for store in self._stores() for key, tensor in stored_form.export(store).items()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._tensors().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The layer changes only if every given tensor fits. New weights never keep the old ones' input scales."""
        known = {key: like for store in self._stores() for key, like in stored_form.template(store).items()}
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        missing = [key for key in known if key not in given and not stored_form.is_optional(key)]
        missing_keys += [prefix + key for key in missing]
        unexpected_keys += [prefix + key for key in given if key not in known]
        given = {key: value for key, value in given.items() if key in known}
        faults = [fault for key in given if (fault := stored_form.mismatch(prefix + key, given[key], known[key]))]
        error_msgs += faults
        if faults or not given:
            return
        adopt = self.device.type == "meta" or local_metadata.get("assign_to_params_buffers", False)
        device = next(iter(given.values())).device if adopt else self.device
        if missing:
            given = self._tensors() | given
        if empty := [prefix + key for key, tensor in given.items() if tensor.is_meta]:
            if device.type != "meta":
                error_msgs.append(f"the layer is filled all at once, and there are no values for {', '.join(empty)}")
            return
        try:
            check_device(self.precision, device)
            self._fill(stored_form.from_tensors(given), device)
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__dict__.update(deepcopy(super().__getstate__(), memo))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        ours = "_spec", "_spec_text", "_modules"
        module = {name: value for name, value in super().__getstate__().items() if name not in ours}
        return {"version": _PICKLE_VERSION, "arguments": self._arguments(), "module": module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was pickled in format {state['version']}: upgrade nibblemoe to open it"
            )
        # A subclass may take other arguments.
        layer = next(kind for kind in type(self).__mro__ if "_arguments" in vars(kind))
        layer.__init__(self, **state["arguments"])  # type: ignore[misc]
        self.__dict__.update(state["module"])
