"""Fills the skeleton, a tensor or a group of experts at a time.

`from_pretrained` is not used: with a quantiser it does not check shapes, it fills what is missing with random
numbers, and it stacks a layer's experts in 16 bits. Its table of names and conversions is.
"""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from contextlib import closing
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from nibblemoe.checkpoint.dense import read_dense
from nibblemoe.checkpoint.io import open_tensors
from nibblemoe.checkpoint.io.bulk import Job, batch_size, read_ahead
from nibblemoe.checkpoint.layout import Layout, unquantized
from nibblemoe.checkpoint.load import LoadOptions, build_layer, packed_size, whole_layer
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.read import StoredMatrix, read_values
from nibblemoe.checkpoint.schemes import Fp4Scheme
from nibblemoe.formats.spec import FORMATS
from nibblemoe.integrations.transformers.cpu_linear import use_cpu_kernel
from nibblemoe.integrations.transformers.experts import replace_experts
from nibblemoe.integrations.transformers.inventory import (
    Inventory,
    take_inventory,
)
from nibblemoe.integrations.transformers.linears import quantized_module
from nibblemoe.integrations.transformers.offload import Offload
from nibblemoe.integrations.transformers.placement import Devices, Placement, Room
from nibblemoe.integrations.transformers.rounding import Rounding
from nibblemoe.integrations.transformers.save import enable_saving
from nibblemoe.integrations.transformers.skeleton import build_skeleton
from nibblemoe.integrations.transformers.upgrade import take_released_state_dicts
from nibblemoe.ops.checks import check_activations
from nibblemoe.ops.experts import check_device
from nibblemoe.ops.library import gpu_kernels

_log = logging.getLogger("nibblemoe")


def load(
    config: ModelConfig,
    dtype: torch.dtype,
    attn_implementation: str | None,
    options: LoadOptions,
    placement: Placement,
    offload: Offload,
) -> PreTrainedModel:
    source, files = config.source, open_tensors(config.source)
    model = build_skeleton(config, dtype, attn_implementation)
    inventory = take_inventory(model, files, config)
    check_has_fp4(inventory, options)
    layers = inventory.experts
    sizes = {path: packed_size(layout, options) for path, layout in layers.items()}
    _make_room(model, inventory, dict.fromkeys(layers, 0) if placement.experts_device else sizes)

    rounding = Rounding(model, options, dtype)
    with rounding.sized():
        devices = placement.resolve(model)
    homes = {path: placement.experts_device or devices[path] for path in layers}
    offloaded = {path for path in layers if placement.experts_device or path in devices.named}
    devices = devices.without(offloaded)
    check_activations("dtype", dtype, on_gpu := any(home.type == "cuda" for home in homes.values()))
    cached = _gpus_for_offloaded(layers, homes, devices, options, dtype, offload)
    if on_gpu or cached:
        gpu_kernels("runtime.launch").start_hashing()  # while the files are read
    total = sum(sizes.values())
    _load_linears(model, inventory, devices, dtype, options.precision, total)
    _load_dense(model, inventory, devices, rounding, total)
    use_cpu_kernel(model)
    for path in layers:
        del model.get_submodule(path).packed
    devices.dispatch(model)  # now, because accelerate would copy the packed experts in order to list them
    for gpu in set(cached.values()):
        offload.check_room(gpu, (sizes[path] for path in cached if cached[path] == gpu))
    for path, layout in layers.items():
        experts = model.get_submodule(path)
        layer_on = partial(build_layer, layout, options=options, total=total, widest=dtype)
        experts.packed = offload.build(layer_on, cached[path]) if path in cached else layer_on(homes[path])
        experts.offloaded = path in offloaded
        if experts.packed.format not in FORMATS:
            take_released_state_dicts(experts, layout.config.family)
    source.check_unchanged()
    enable_saving(model, inventory)
    model.skipped_tensors = inventory.skipped
    _report(source.name, inventory)
    return model.eval()


def _gpus_for_offloaded(
    layers: dict[str, Layout], homes: dict[str, torch.device], devices: Devices, options: LoadOptions,
    dtype: torch.dtype, offload: Offload,
) -> dict[str, torch.device]:  # fmt: skip
    """For FP4 experts that live on the host, the GPU that their block is on. Some can only run where they live."""
    whole = (path for path, layout in layers.items() if whole_layer(layout, options).format in FORMATS)
    blocks = {path: devices.around(path) for path in whole if homes[path].type == "cpu"}
    gpus = {path: device for path, device in blocks.items() if device.type == "cuda"}
    if not gpus or options.precision == "w4i8" or options.share is not None:
        return {}
    try:
        check_activations("dtype", dtype, True)
        for gpu in set(gpus.values()):
            check_device(options.precision, gpu)
    except (TypeError, RuntimeError) as error:
        offload.give_up(str(error))
        return {}
    return gpus


def check_has_fp4(inventory: Inventory, options: LoadOptions) -> None:
    """A layer that an exporter left out runs as stored, but a model with no FP4 at all is there to be quantised."""
    stored = [each.scheme for each in inventory.experts.values()] + [each.scheme for each in inventory.linears.values()]
    if not options.quantize and not any(isinstance(scheme, Fp4Scheme) for scheme in stored):
        weight = next(iter(inventory.experts.values())).sample
        raise weight.error(f"no layer has FP4 experts: {unquantized(weight)}")


def _make_room(model: PreTrainedModel, inventory: Inventory, expert_sizes: dict[str, int]) -> None:
    """Take out the modules whose weights stay quantised, and forget what transformers would tie them to."""
    for path, size in expert_sizes.items():
        replace_experts(model, path)
        model.get_submodule(path).packed = Room(size)
    for path, linear in inventory.linears.items():
        model.set_submodule(path, Room(sum(entry.nbytes for entry in linear.fields.values())))
    for twin, path in inventory.twins.items():
        model.set_submodule(twin, model.get_submodule(path))
    replaced = tuple(f"{path}." for path in (*inventory.experts, *inventory.twins, *inventory.linears))
    for name, other in list(model.all_tied_weights_keys.items()):
        if name.startswith(replaced) or other.startswith(replaced):
            del model.all_tied_weights_keys[name]


def _load_linears(
    model: PreTrainedModel, inventory: Inventory, devices: Devices, dtype: torch.dtype, precision: str, total: int
) -> None:
    """Those that are stored quantised."""
    jobs = (Job(linear.weight.nbytes, linear.read) for linear in inventory.linears.values())
    with closing(read_ahead(jobs, batch_size(total, devices.fastest))) as ready:
        for path, linear in inventory.linears.items():
            tensors = {field: tensor.to(devices[path]) for field, tensor in next(ready).items()}
            entry = inventory.tensors.get(f"{path}.bias")
            bias = None if entry is None else read_values(entry).to(devices[path])
            module = quantized_module(linear, tensors, bias, dtype, precision, path in inventory.tables)
            model.set_submodule(path, module)


def _load_dense(model: PreTrainedModel, inventory: Inventory, devices: Devices, rounding: Rounding, total: int) -> None:
    def put(name: str, values: torch.Tensor) -> None:
        if not rounding.take(name, values, devices[name]):
            _put(model, name, values, devices[name])

    taken = {f"{path}.bias" for path in inventory.linears}
    wanted = {name: (source, devices[name]) for name, source in inventory.tensors.items() if name not in taken}
    with closing(read_dense(wanted.values(), batch_size(total, devices.fastest))) as ready:
        for name in wanted:
            put(name, next(ready))
    for name, conversion in inventory.conversions.items():
        for target, values in conversion.run(model, name, read_values).items():
            put(target, values)
    for name, buffer in list(model.named_non_persistent_buffers()):
        if not buffer.is_meta and not name.startswith(tuple(f"{path}." for path in inventory.linears)):
            _put(model, name, buffer, devices[name])
    tensors = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    empty = {name for name, tensor in tensors if tensor.is_meta}
    model.tie_weights(missing_keys=empty, recompute_mapping=False)
    rounding.finish(devices)


def _put(model: PreTrainedModel, name: str, values: torch.Tensor, device: torch.device) -> None:
    old, (owner, _, field) = model.get_parameter_or_buffer(name), name.rpartition(".")
    stored, values = values, values.to(device, old.dtype).contiguous()
    if old.dtype == torch.float16 != stored.dtype and values.isinf().sum() > stored.isinf().sum().item():
        raise ValueError(f"{name} holds values too large for float16; load the model in bfloat16")
    setattr(model.get_submodule(owner), field, nn.Parameter(values, False) if isinstance(old, nn.Parameter) else values)


def _report(checkpoint: str, inventory: Inventory) -> None:
    if inventory.skipped:
        counts = ", ".join(f"{reason}: {count}" for reason, count in Counter(inventory.skipped.values()).items())
        _log.warning("%s: skipped the tensors that do not run (%s); see model.skipped_tensors", checkpoint, counts)
    converted = [source for conversion in inventory.conversions.values() for *_, source in conversion.sources]
    if expanded := [source for source in [*inventory.tensors.values(), *converted] if isinstance(source, StoredMatrix)]:
        _log.warning(
            "%s: dequantised %d weights that transformers does not use as plain linear layers, such as %s",
            checkpoint,
            len(expanded),
            expanded[0].weight.name,
        )
