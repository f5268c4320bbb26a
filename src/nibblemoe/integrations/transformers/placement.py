"""Which device each module goes to. A module runs where its weights are; they never travel during a call."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import check_and_set_device_map

from nibblemoe.integrations.transformers import _private
from nibblemoe.kernels.tuning.device import gpu_of

Device = torch.device | str | int


class Room(nn.Module):
    """Shows a device map how many bytes a packed module will take."""

    def __init__(self, size: int):
        super().__init__()
        self.register_buffer("weight", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)


@dataclass(frozen=True)
class Placement:
    """What the caller asked for."""

    device_map: str | dict[str, Any]
    max_memory: dict[int | str, int | str] | None
    experts_device: torch.device | None

    @staticmethod
    def checked(
        device: Device | None,
        device_map: str | Mapping[str, Device] | None,
        max_memory: Mapping[int | str, int | str] | None,
        experts_device: Device | None,
    ) -> Placement:
        if device is not None and device_map is not None:
            raise ValueError(f"give device or device_map, not both; got {device!r} and {device_map!r}")
        if max_memory is not None and not isinstance(device_map, str):
            raise ValueError('max_memory limits a device_map that is worked out, such as "auto", and there is none')
        if device_map is None:
            asked = {"": usable("cpu" if device is None else device)}
        else:
            asked = check_and_set_device_map(dict(device_map) if isinstance(device_map, Mapping) else device_map)
        limits = None if max_memory is None else dict(max_memory)
        return Placement(asked, limits, None if experts_device is None else usable(experts_device))

    def resolve(self, model: PreTrainedModel) -> Devices:
        """`model` is on the meta device, and its tensors have the sizes that the loaded ones will have."""
        device_map = _private.resolve_device_map(model, self.device_map, self.max_memory, None)
        if on_disk := [path or "the whole model" for path, device in device_map.items() if device == "disk"]:
            raise ValueError(
                f"device_map leaves {on_disk[0]} on disk, where packed weights cannot run; allow it more memory"
            )
        return Devices({path: usable(device) for path, device in device_map.items()})


@dataclass(frozen=True)
class Devices:
    named: dict[str, torch.device]

    def __getitem__(self, name: str) -> torch.device:
        """The device of a module or tensor: that of the nearest module above it that has one."""
        path = name
        while path not in self.named:
            if not path:
                raise ValueError(f"device_map gives no device for {name}")
            path = path.rpartition(".")[0]
        return self.named[path]

    def around(self, path: str) -> torch.device:
        """The device of the block that a module is in. A map may name only the block's other parts."""
        with suppress(ValueError):
            return self[path]
        block = path.rpartition(".")[0]
        inside = [device for name, device in self.named.items() if name.startswith(f"{block}.") or not block]
        return inside[0] if inside else self.around(block)

    @property
    def fastest(self) -> torch.device:
        """A GPU, if there is one among them."""
        return max(self.named.values(), key=lambda device: device.type == "cuda", default=torch.device("cpu"))

    def without(self, paths: Collection[str]) -> Devices:
        return Devices({path: device for path, device in self.named.items() if path not in paths})

    def dispatch(self, model: PreTrainedModel) -> None:
        """Have activations follow the modules from device to device."""
        if len(set(self.named.values())) > 1:
            from accelerate import dispatch_model

            # With a GPU as the main device, accelerate would copy the host's weights to it for every call.
            main = "cpu" if torch.device("cpu") in self.named.values() else None
            names = {path: "cpu" if device.type == "cpu" else device.index for path, device in self.named.items()}
            dispatch_model(model, names, main_device=main, skip_keys=_private.unmoved_arguments(model))


def usable(device: Device) -> torch.device:
    """The device with its index, if the kernels run on it."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(f"{device} is asked for, and PyTorch finds {torch.cuda.device_count()} CUDA devices")
    gpu_of(device)
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
