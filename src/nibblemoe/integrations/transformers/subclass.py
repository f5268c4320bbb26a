"""A loaded model is of a subclass with the same name, which has our `save_pretrained` and our loop under `generate`.

Methods on the instance would be a cycle, and `del` would then free no weights.
"""

import functools
import inspect
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from nibblemoe.generation.graph import NotCapturable
from nibblemoe.integrations.transformers import generate, paths
from nibblemoe.integrations.transformers.counting import num_parameters
from nibblemoe.integrations.transformers.lora import guards
from nibblemoe.integrations.transformers.overwrite import save_whole_or_not_at_all

_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "an assistant or prompt look-up"}


def adopt(model: PreTrainedModel) -> None:
    kind: Any = type(model)
    model.__class__ = _subclass(kind)


@functools.cache
def _subclass(kind: Any) -> type[PreTrainedModel]:
    @functools.wraps(kind.save_pretrained)
    def save_pretrained(*arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(kind.save_pretrained).bind(*arguments, **keywords).arguments
        save_whole_or_not_at_all(kind, call.pop("self"), call.pop("save_directory"), **call.pop("kwargs", {}), **call)

    def reduce(model: PreTrainedModel, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), model.__getstate__()

    def apply(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> PreTrainedModel:
        paths.forget(model)  # whose decoders would keep the old tensors alive
        return kind._apply(model, *arguments, **keywords)

    def set_attribute(model: PreTrainedModel, name: str, value: Any) -> None:
        if name == "peft_config":  # the last thing that PEFT does to a model
            guards.check_injected(model, value)
        kind.__setattr__(model, name, value)

    def load_state(model: PreTrainedModel, state: Any, prefix: str, *rest: Any) -> None:
        rest[-1].extend(guards.unplaced(model, state, prefix))  # to the errors, which `strict=False` does not excuse
        kind._load_from_state_dict(model, state, prefix, *rest)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    methods = {"save_pretrained": save_pretrained, "num_parameters": num_parameters}
    methods |= {"__reduce_ex__": reduce, "_apply": apply}
    methods |= {"__setattr__": set_attribute, "_load_from_state_dict": load_state}
    if getattr(kind, "_sample", None) is GenerationMixin._sample:
        methods |= {"_sample": _sample} | {name: _announced(kind, name) for name in _OTHER_LOOPS}
    return type(kind.__name__, (kind,), names | methods)


def _blank(kind: Any) -> PreTrainedModel:
    """Pickles name this function."""
    return object.__new__(_subclass(kind))


@functools.wraps(GenerationMixin._sample)
def _sample(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
    if paths.may_be_fast(model):
        try:
            finish = generate.begin(model, *arguments, **keywords)
        except NotCapturable as reason:
            paths.say_why(model, reason)
        else:
            return finish()
    return GenerationMixin._sample(model, *arguments, **keywords)


def _announced(kind: Any, name: str) -> Any:
    @functools.wraps(loop := getattr(kind, name))
    def run(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
        paths.say_why(model, f"the call asks for {_OTHER_LOOPS[name]}")
        return loop(model, *arguments, **keywords)

    return run
