"""The configs that a GGUF file's metadata amounts to. Each of the architecture's keys is obeyed, or else refused."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nibblemoe.checkpoint.errors import CheckpointError, likewise
from nibblemoe.checkpoint.io.gguf.architectures import ARCHITECTURES, SOFTMAX, Architecture, architecture_of

Json = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]

_WORDS = {
    int: "a whole number, not negative",
    float: "a finite number, not negative",
    bool: "true or false",
    str: "text",
}
# The values with which these keys change nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_gating_func": SOFTMAX,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "leading_dense_block_count": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_UNSET_BY_ZERO = ("expert_gating_func", "expert_group_count", "expert_group_used_count", "expert_weights_scale")
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}
# A file names one end of text, or few. As in llama.cpp, these end an answer too.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>")


class Keys:
    """The metadata under one prefix. A key is struck off as it is read."""

    def __init__(self, metadata: Json, prefix: str, where: str):
        self.prefix, self.where = prefix, where
        self.unread = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}

    def take(self, key: str, default: Any) -> Any:
        """A type in place of a default makes the key a required one."""
        kind: Any = default if isinstance(default, type) else type(default)
        if key not in self.unread:
            if default is kind:
                raise self.error(key, "is missing")
            return default
        value: Any = self.unread.pop(key)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):  # one for each layer
            value = value[0]
        if kind is float and type(value) in (int, float) and 0 <= value < 3e38:
            return float(str(np.float32(value)))  # 1e-05, not 9.999999747e-06
        if type(value) is not kind or kind is float or (kind is int and value < 0):
            raise self.error(key, f"must be {_WORDS[kind]}, got {value!r:.80}")
        return value

    def positive(self, key: str, default: Any = int) -> Any:
        if not (value := self.take(key, default)):
            raise self.error(key, "must be positive, got 0")
        return value

    def each(self, key: str, kind: type) -> list[Any]:
        if not isinstance(values := self.unread.pop(key, []), list) or (values and type(values[0]) is not kind):
            raise self.error(key, f"must be a list, with each element {_WORDS[kind]}")
        return values

    def error(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {self.prefix}{key} {cause}")


def read_architecture(metadata: Json, where: str) -> tuple[Architecture, Keys]:
    general = Keys(metadata, "general.", where)
    if (kind := general.take("type", "model")) != "model":
        raise general.error("type", f"is {kind!r}, so this file is not a language model")
    if (name := general.take("architecture", str)) not in ARCHITECTURES:
        raise general.error("architecture", f"{name!r} is not one that is read from GGUF ({', '.join(ARCHITECTURES)})")
    if rotations := [key for key in metadata if ".hadamard." in key]:
        raise CheckpointError(f"{where}: {rotations[0]} asks for rotations at run time, which are not applied")
    return architecture_of(name, metadata), Keys(metadata, f"{name}.", where)


def model_config(architecture: Architecture, keys: Keys, shapes: Shapes) -> Json:
    if not keys.unread.get("expert_count"):
        raise keys.error("expert_count", "is missing or 0, so this model has no routed experts")
    experts, hidden, heads = map(keys.positive, ("expert_count", "embedding_length", "attention.head_count"))
    head, dense = keys.positive("attention.key_length", hidden // heads), keys.take("feed_forward_length", 0)
    inner = keys.positive("expert_feed_forward_length", dense or int)
    blocks, drafts = keys.positive("block_count"), keys.take("nextn_predict_layers", 0)
    if not drafts < blocks <= len(shapes):
        raise keys.error("block_count", f"is {blocks}, with {drafts} draft layers and {len(shapes)} tensors")
    vocabulary = keys.positive("vocab_size", shapes["token_embd.weight"][0] if "token_embd.weight" in shapes else 1)
    apart = {name.replace("attn_qkv", "attn_q") for name in shapes}
    config = {
        "model_type": architecture.model_type,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": blocks - drafts,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.positive("attention.head_count_kv", heads),
        "head_dim": head,
        "max_position_embeddings": keys.positive("context_length"),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", float),
        "intermediate_size": dense or inner,
        architecture.inner_key: inner,
        architecture.count_key: experts,
        "num_experts_per_tok": keys.positive("expert_used_count"),
        "tie_word_embeddings": "output.weight" not in shapes,
        **{name: f"blk.0.{tensor}" in apart for name, tensor in architecture.switches.items()},
    }
    for key, (name, default) in architecture.settings.items():
        config[name] = keys.positive(key, default) if isinstance(default, type) else keys.take(key, default)
    if drafts:
        config["num_nextn_predict_layers"] = drafts
    # llama.cpp takes a zero for "not set".
    unset = {"attention_multiplier": 1 / math.sqrt(head), "embedding_multiplier": 1.0, "residual_multiplier": 1.0}
    unset |= {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
    config |= {name: value for name, value in unset.items() if config.get(name) == 0}
    config["rope_parameters"] = rope = _rope(architecture, keys, config["max_position_embeddings"])
    if architecture.partial_rotary:
        rotated = keys.positive("rope.dimension_count", head)
        config["partial_rotary_factor"] = rope["partial_rotary_factor"] = rotated / head
    own = {"attention.value_length": head, "rope.dimension_count": head, "rope.freq_base_swa": rope["rope_theta"]}
    _refuse_unread(keys, _NEUTRAL | own | architecture.assumed, config["num_hidden_layers"])
    return config


def _rope(architecture: Architecture, keys: Keys, positions: int) -> Json:
    rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000.0)}
    kind = keys.take("rope.scaling.type", "linear")
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear", 1.0)) or 1.0
    yarn = {
        "original_max_position_embeddings": keys.take("rope.scaling.original_context_length", 0) or positions,
        "truncate": keys.take("rope.scaling.yarn_truncate", architecture.yarn_truncates),
        **{name: value for key, name in _YARN.items() if (value := keys.take(f"rope.scaling.{key}", 0.0))},
    }
    if "rope.scaling.finetuned" not in architecture.assumed:
        keys.take("rope.scaling.finetuned", False)
    if kind not in ("none", "linear", "yarn"):
        raise keys.error("rope.scaling.type", f"{kind!r} is not one that is read (none, linear, yarn)")
    if kind == "yarn":
        return rope | {"rope_type": kind, "factor": factor, **yarn}
    return rope if kind == "none" or factor == 1 else rope | {"rope_type": kind, "factor": factor}


def _refuse_unread(keys: Keys, assumed: Json, layers: int) -> None:
    if keys.unread.get(pattern := "attention.sliding_window_pattern") == [index % 2 == 0 for index in range(layers)]:
        keys.unread[pattern] = 2
    unread = {key: value for key, value in keys.unread.items() if key not in _UNSET_BY_ZERO or value != 0}
    if unknown := [keys.prefix + key for key in unread if key not in assumed]:
        raise CheckpointError(
            f"{keys.where}: {unknown[0]} is not understood, and leaving it out could change the result"
            + likewise(unknown)
        )
    for key, value in unread.items():
        if value != assumed[key]:
            raise keys.error(key, f"is {value!r:.80}, and this model can be run only with {assumed[key]!r}")


def token_ids(metadata: Json, where: str) -> Json:
    """As a generation config has them."""
    keys = Keys(metadata, "tokenizer.ggml.", where)
    tokens, ids = keys.each("tokens", str), {}
    for name in "bos", "eos", "eot", "eom", "padding":
        if (key := f"{name}_token_id") in keys.unread:
            ids[name] = keys.take(key, int)
            if tokens and ids[name] >= len(tokens):
                raise keys.error(key, f"is {ids[name]}, and there are only {len(tokens)} tokens")
    ends = [ids[name] for name in ("eos", "eot", "eom") if name in ids]
    ends = list(dict.fromkeys(ends + [tokens.index(token) for token in _ENDS if token in tokens]))
    return {"bos_token_id": ids.get("bos"), "eos_token_id": ends or None, "pad_token_id": ids.get("padding")}
