"""What `register` changes in transformers.

A registered quantiser could not do it all. It is chosen by quant_method alone, so it would also take that method's
dense and FP8 checkpoints, and miss those that declare none; and it would leave the reading to `from_pretrained`, which
with a quantiser checks no shapes and fills what is missing with random numbers. So the call itself is diverted, and the
model that comes back has a quantiser for the rest: saving, compiling, and refusing to be trained.

This module may be imported by `import transformers` in any of its neighbours, and so imports none of them until a call.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoQuantizationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibblemoe.checkpoint.models.quantization import is_read, mlx_settings


class DeclaredSettings(QuantizationConfigMixin):
    """A `quantization_config` for which transformers has no class. Tools parse it and hand it back, as lm-eval does."""

    def __init__(self, **settings: Any):
        self.__dict__.update(copy.deepcopy(settings))


@functools.cache
def install(load_model: Callable[..., PreTrainedModel]) -> None:
    for owner in owners():
        owner.from_pretrained = _diverted(owner.from_pretrained.__func__, load_model)
    AutoQuantizationConfig.from_dict = _knowing_our_dialects(AutoQuantizationConfig.from_dict.__func__)


def owners() -> list[Any]:
    """The classes that have a `from_pretrained` of their own. Each Auto class has a copy of its base's."""
    autos = (kind for kind in vars(modeling_auto).values() if isinstance(kind, type))
    return [
        PreTrainedModel,
        *(kind for kind in autos if issubclass(kind, _BaseAutoModelClass) and "from_pretrained" in vars(kind)),
    ]


def _diverted(original: Callable[..., Any], load_model: Callable[..., PreTrainedModel]) -> Any:
    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *arguments: Any, **keywords: Any) -> Any:
        from nibblemoe.integrations.transformers.pretrained import Call

        call = Call(cls, pretrained_model_name_or_path, arguments, keywords)
        if stored := call.fp4_checkpoint():
            return call.answer(stored, load_model)
        return original(cls, pretrained_model_name_or_path, *arguments, **keywords)

    return classmethod(from_pretrained)


def _knowing_our_dialects(original: Callable[..., Any]) -> Any:
    """They are not registered, since `from_pretrained` would then want a quantiser for their dense checkpoints too."""

    @functools.wraps(original)
    def from_dict(cls: type, quantization_config_dict: dict[str, Any]) -> Any:
        method = quantization_config_dict.get("quant_method")
        ours = is_read(method) if method else mlx_settings({"quantization": quantization_config_dict})
        if ours and method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
            return DeclaredSettings(**quantization_config_dict)
        return original(cls, quantization_config_dict)

    return classmethod(from_dict)
