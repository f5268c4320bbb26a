"""A call of `from_pretrained`: whether it is for us, and the call of `load_model` that answers it."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import check_and_set_device_map
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import find_adapter_config_file, is_peft_available

from nibblemoe.checkpoint.errors import CheckpointError, listed
from nibblemoe.checkpoint.io import Folder, open_source, open_tensors
from nibblemoe.checkpoint.io.hub import Hub
from nibblemoe.checkpoint.load import holds_fp4
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.models.nesting import nested
from nibblemoe.checkpoint.models.quantization import declares_fp4, is_read, read_quantization
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.configs import read_config
from nibblemoe.integrations.transformers.overrides import differences
from nibblemoe.integrations.transformers.skeleton import language_models

_WHERE = ("revision", "subfolder", "cache_dir", "local_files_only", "token")
# These ask for nothing that `load_model` would do otherwise: they permit what it never needs, or say who is calling.
_IDLE = {
    *("trust_remote_code", "code_revision", "weights_only", "allow_all_kernels", "offload_folder", "offload_buffers"),
    *("offload_state_dict", "low_cpu_mem_usage", "disable_mmap", "tqdm_class", "mirror", "_fast_init"),
    *("_from_auto", "_from_pipeline", "_commit_hash"),
}
# These are refused unless they are None or as here.
_UNHONOURED: dict[str, object] = {
    **dict.fromkeys(["state_dict", "variant", "key_mapping", "proxies", "experts_implementation", "fusion_config"]),
    **dict.fromkeys(["distributed_config", "device_mesh", "tp_plan", "tp_size", "kernel_config", "kernels_mode"]),
    **dict.fromkeys(["force_download", "ignore_mismatched_sizes", "use_kernels", "from_tf", "from_flax"], False),
    **{"use_safetensors": True, "adapter_kwargs": {}, "adapter_name": "default"},
}
_ROUTING = re.compile("expert|moe", re.IGNORECASE)


@dataclass
class Call:
    kind: Any  # an Auto class, or a model's own
    path: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def fp4_checkpoint(self) -> ModelConfig | None:
        """None for a checkpoint that is left to transformers, as is one whose config cannot be found."""
        if not isinstance(self.path, str | os.PathLike):
            return None
        if base := self._adapters_base():
            if Call(self.kind, base, (), self.keywords | {"revision": None, "subfolder": None})._find():
                raise ValueError(
                    f"{self.path}: is an adapter for {base}, and from_pretrained adds none to an FP4 model; "
                    "use nibblemoe.load_model(..., adapter=FOLDER)"
                )
            return None
        return self._find()

    def answer(self, stored: ModelConfig, load_model: Callable[..., PreTrainedModel]) -> Any:
        checkpoint, where = self._location()
        rest = {key: value for key, value in self.keywords.items() if key not in {*_IDLE, *_WHERE, "gguf_file"}}
        refused = [key for key, usual in _UNHONOURED.items() if rest.pop(key, None) not in (None, usual)]
        if refused or self.arguments:
            raise ValueError(
                f"{checkpoint}: nibblemoe loads this checkpoint, and cannot honour "
                f"{listed(refused) or 'positional arguments for the model'}"
            )
        _check_quantization(rest.pop("quantization_config", None), stored)
        generation, with_info = rest.pop("generation_config", None), rest.pop("output_loading_info", False)
        if not isinstance(generation, GenerationConfig | None):
            raise TypeError(f"generation_config must be a GenerationConfig, got {type(generation).__name__}")
        dtype = next(filter(None, [rest.pop("dtype", None), rest.pop("torch_dtype", None)]), "auto")
        rest |= {} if dtype == "auto" else {"dtype": dtype}
        if (config := rest.pop("config", None)) is not None:
            rest = self._changes_in(config) | rest
        if rest.get("device") is None:
            rest["device_map"] = check_and_set_device_map(rest.get("device_map"))  # which heeds torch's default device
        model = load_model(checkpoint, **where, **{"dtype": "auto"} | rest | self._class_override(stored))
        if generation is not None:
            model.generation_config = copy.deepcopy(generation)
        if not with_info:
            return model
        info: dict[str, Any] = {"missing_keys": set(), "mismatched_keys": set(), "error_msgs": []}
        return model, info | {"unexpected_keys": set(model.skipped_tensors)}

    def _location(self) -> tuple[str, dict[str, Any]]:
        """As `open_source` takes it."""
        path, where = os.fspath(self.path), {key: self.keywords[key] for key in _WHERE if self.keywords.get(key)}
        if os.path.exists(os.path.expanduser(path)):
            where.pop("revision", None)  # a folder has none, and tools give "main" for everything
        if file := self.keywords.get("gguf_file"):
            path = file if os.path.isfile(file) else "/".join(filter(None, [path, where.get("subfolder"), file]))
            where.pop("subfolder", None)
        return path, where

    def _find(self) -> ModelConfig | None:
        checkpoint, where = self._location()
        try:
            source = open_source(checkpoint, **where)
            parts = nested(source.read_json(source.config_file) or {}, source.name)
        except ValueError:
            return None
        if not any(_ROUTING.search(key) for part in parts for key in part):
            return None
        wanted = self.keywords.get("quantize") or _has_fp4_experts(source, parts[0], parts[-1])
        return ModelConfig(source) if wanted else None

    def _adapters_base(self) -> str | None:
        """transformers would go on to that checkpoint without another call."""
        where = self._location()[1]
        if not is_peft_available() or os.path.isfile(self.path):
            return None
        if (file := find_adapter_config_file(os.fspath(self.path), **where)) is None:
            return None
        whole = os.path.exists(os.path.join(self.path, transformers.CONFIG_NAME))
        with open(file, "rb") as stream:
            return os.fspath(self.path) if whole else json.load(stream).get("base_model_name_or_path")

    def _changes_in(self, config: Any) -> dict[str, Any]:
        """A config that the caller gives, as keywords of `load_model`."""
        if not isinstance(config, PreTrainedConfig):
            config = AutoConfig.from_pretrained(config, trust_remote_code=False)
        original = self._original(config)
        changes = differences(config, original) | {"attn_implementation": _private.attention_name(config)}
        return changes if config.dtype in (None, original.dtype) else changes | {"dtype": config.dtype}

    def _original(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """What `config` was when it came from the checkpoint."""
        where = {key: self.keywords[key] for key in (*_WHERE, "gguf_file") if self.keywords.get(key)}
        if not type(config).__module__.startswith("transformers."):  # the checkpoint's own class
            return type(config).from_pretrained(self.path, **where)
        whole = AutoConfig.from_pretrained(self.path, **where, trust_remote_code=False)
        for part in whole, whole.get_text_config():
            if type(part) is type(config):
                return part
        raise TypeError(f"{self.path}: config must be a {type(whole).__name__}, got a {type(config).__name__}")

    def _class_override(self, stored: ModelConfig) -> dict[str, list[str]]:
        """Nothing, if the class that is asked for is the one that `load_model` builds."""
        config = read_config(stored)
        kinds = list(language_models(config, stored.where))
        if self.kind is transformers.AutoModelForCausalLM:
            return {}
        mapping = getattr(self.kind, "_model_mapping", None)  # of an Auto class
        wanted = self.kind if mapping is None else mapping.get(type(config), self.kind)
        for kind in kinds:
            if (kind.__module__, kind.__qualname__) == (wanted.__module__, wanted.__qualname__):
                return {} if kind is kinds[0] else {"architectures": [kind.__name__]}
        raise TypeError(
            f"{stored.source.name}: nibblemoe loads this checkpoint as a {listed(kind.__name__ for kind in kinds)}, "
            f"and not as a {wanted.__name__}; use AutoModelForCausalLM, whose `base_model` has no head"
        )


def _has_fp4_experts(source: Folder, top: dict[str, Any], text: dict[str, Any]) -> bool:
    """The tensors decide. Where they cannot be made out, the config does, and so `load_model` says what is wrong."""
    settings = read_quantization(source, top, text, source.name)
    if not (is_read(settings.method) if settings.method else not isinstance(source, Hub)):
        return False
    try:
        return bool(names_by_layer(open_tensors(source, download=False).file_of)) and holds_fp4(source, settings)
    except CheckpointError:
        return declares_fp4(source, top, text)


def _check_quantization(given: Any, stored: ModelConfig) -> None:
    """Tools hand back the checkpoint's own settings. Any others would ask for another quantiser's work."""
    own = stored.top.get("quantization_config") or stored.text.get("quantization_config")
    if given is None or given == own:
        return
    if not own or isinstance(given, dict) or vars(given) != vars(AutoQuantizationConfig.from_dict(copy.deepcopy(own))):
        raise ValueError(
            f"{stored.source.name}: nibblemoe loads this checkpoint as it is stored, and cannot honour a "
            "quantization_config that is not its own"
        )
