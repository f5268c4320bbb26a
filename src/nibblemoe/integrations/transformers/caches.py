"""Between transformers' caches and a decoder's states. A recurrent layer may lack either of its two."""

from collections.abc import Sequence
from typing import Any

from torch.nn import functional

from nibblemoe.generation.decoder import KeysAndValues, LayerState, Recurrence

_WINDOW, _RECURRENT = "DynamicSlidingWindowLayer", "LinearAttentionLayer"


def is_convertible(cache: Any) -> bool:
    return all(
        type(layer).__name__ in ("DynamicLayer", "DummyLayer", _WINDOW, _RECURRENT)
        and getattr(layer, "number_of_states", 1) == 1
        and not getattr(layer, "record_past", False)
        for layer in cache.layers
    )


def windows(cache: Any, layers: int) -> list[int]:
    """How many slots each layer keeps, or 0 for all. A cache that was made without a config keeps all."""
    kept = [layer.sliding_window if type(layer).__name__ == _WINDOW else 0 for layer in cache.layers]
    return kept + [0] * (layers - len(kept))


def read(cache: Any) -> list[LayerState]:
    """Of a dynamic cache or a static one, without a copy."""
    return [
        Recurrence(layer.conv_states[0], layer.recurrent_states[0])
        if type(layer).__name__ == _RECURRENT
        else KeysAndValues(layer.keys, layer.values)
        for layer in cache.layers
    ]


def write(cache: Any, states: Sequence[LayerState], length: int) -> None:
    """Into a dynamic cache. Keys and values are handed over, not copied."""
    for index, state in enumerate(states):
        if isinstance(state, Recurrence):
            _write_recurrence(cache, index, state, length)
        elif state.keys is not None:
            if index >= len(cache.layers) or not cache.layers[index].is_initialized:
                cache.update(state.keys[:, :, :0], state.values[:, :, :0], index)
            layer = cache.layers[index]
            first = 0
            if type(layer).__name__ == _WINDOW:
                layer.cumulative_length, first = length, max(state.keys.shape[2] - layer.sliding_window + 1, 0)
            layer.keys, layer.values = (each[:, :, first:] for each in state)


def write_static(cache: Any, states: Sequence[LayerState], length: int) -> None:
    """Into an empty one. The slots that a window has dropped are zeros, which its mask hides."""
    for index, state in enumerate(states):
        if isinstance(state, Recurrence):
            _write_recurrence(cache, index, state, length)
        elif state.keys is not None:
            cache.layers[index].update(*(functional.pad(each, (0, 0, length - each.shape[2], 0)) for each in state))


def _write_recurrence(cache: Any, index: int, state: Recurrence, length: int) -> None:
    if state.inputs is not None:
        cache.update_conv_state(state.inputs, index, conv_kernel_size=state.inputs.shape[2])
    if state.state is not None:
        cache.update_recurrent_state(state.state, index)
    if hasattr(layer := cache.layers[index], "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)
