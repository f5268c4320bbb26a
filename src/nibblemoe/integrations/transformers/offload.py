"""Which of a model's offloaded experts run on its GPU, and how much of the card their cache gets."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import torch
from rich.filesize import decimal
from torch import nn

from nibblemoe.generation.positions import max_positions
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.offloaded import OffloadedExperts, caches_in, share_cache
from nibblemoe.layers.protocol import Experts
from nibblemoe.ops.cache import Counts
from nibblemoe.ops.pinned import CannotPin

AUTO = "auto"
_SCRATCH = 2**30  # for a prompt's activations and the graphs
_CONTEXT = 32768  # tokens, whose keys and values "auto" leaves room for
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?")
_log = logging.getLogger("nibblemoe")


def cache_size(given: object, name: str = "expert_cache") -> int | str | None:
    """Bytes, AUTO or None."""
    if given is None or (isinstance(given, str) and given.strip().lower() == AUTO):
        return given and AUTO
    match = _SIZE.fullmatch(str(given).strip().upper()) if isinstance(given, str | Integral) else None
    if match is None or (match[2] is None and 0 < float(match[1]) < 2**16):  # whose unit was probably left out
        raise ValueError(f'{name} must be a size such as "8GiB" or "500MB", 0 or "auto", got {given!r}')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def free_bytes(device: torch.device) -> int:
    """What PyTorch can still allocate, within any cap that the process has set."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(0, min(free, cap - torch.cuda.memory_reserved(device)))


class Offload:
    """A size that the caller has named is given or refused. Without one, experts go back to the CPU with a warning."""

    def __init__(self, expert_cache: object):
        self._size, self._layers = cache_size(expert_cache), list[OffloadedExperts]()
        self._given_up = False

    def check_room(self, device: torch.device, layer_sizes: Iterable[int]) -> None:
        """Before any of these layers is built, and after the rest of the model is."""
        sizes = sorted(layer_sizes)
        needed = max(sum(sizes[-2:]), min(sum(sizes), self._size) if isinstance(self._size, int) else 0)
        if needed + _SCRATCH * (not isinstance(self._size, int)) > (free := free_bytes(device)):
            self.give_up(f"their cache needs {decimal(needed)} and room to work, and {device} has {decimal(free)} free")

    def build(self, layer_on: Callable[[torch.device], Experts], gpu: torch.device) -> Experts:
        if self._given_up:
            return layer_on(torch.device("cpu"))
        layer = layer_on(gpu)
        assert isinstance(layer, Fp4Experts)
        try:
            self._layers.append(OffloadedExperts(layer))
        except CannotPin as error:
            self.give_up(f"host memory cannot be pinned: {error}")
            return layer.cpu()
        return self._layers[-1]

    def give_up(self, reason: str) -> None:
        if isinstance(self._size, int):
            raise RuntimeError(f"the offloaded experts cannot have the cache that was asked for: {reason}")
        if not self._given_up:
            _log.warning("the offloaded experts run on the CPU, which is slower: %s", reason)
        self._given_up = True
        while self._layers:
            self._layers.pop().cpu()

    def finish(self, config: Any) -> None:
        """Once all else is on the card."""
        if isinstance(self._size, int) and not self._layers:
            raise ValueError(
                'expert_cache is for FP4 experts that experts_device="cpu" takes off a GPU; there are none'
            )
        if self._size == AUTO:
            share_cache(self._layers, lambda gpu: (free := free_bytes(gpu)) - _reserve(config.get_text_config(), free))
        else:
            share_cache(self._layers, lambda gpu: int(self._size or 0))


def _reserve(config: Any, free: int) -> int:
    """Scratch memory, and 16-bit keys and values in every layer, but for those no more than a third of what is free."""
    settings = config.to_dict()
    heads = getattr(config, "num_attention_heads", None) or 1
    size = settings.get("qk_head_dim") or settings.get("head_dim") or config.hidden_size // heads
    each = 4 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * size
    return 2 * _SCRATCH + min(each * min(max_positions(settings) or _CONTEXT, _CONTEXT), free // 3)


def cache_counts(model: nn.Module) -> Counts | None:
    """So far. None if the model has no cache of experts."""
    found = [cache.counts() for cache in caches_in(model.modules())]
    return Counts(*map(sum, zip(*found, strict=True))) if found else None


def hit_rate(model: nn.Module, since: Counts | None) -> float | None:
    """The share of (token, expert) pairs whose expert was on the card. None if none has been looked up."""
    if since is None or (now := cache_counts(model)) is None or now.pairs == since.pairs:
        return None
    return 1 - (now.absent - since.absent) / (now.pairs - since.pairs)
