"""An adapter's config. A setting is honoured, is known to change no result, or is an error."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError, blaming, listed

TARGETS = ("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern")
# These bring tensors other than A and B.
EXTRAS = ("modules_to_save", "use_dora", "lora_bias", "bias", "trainable_token_indices", "ensure_weight_tying")
# The other ways to start change the base weights too, which the adapter's files do not hold.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
RANK_MAJOR, BY_EXPERT = "rank_major", "grouped_by_expert"  # the orders of a stacked B's columns, in Unsloth's words

_UNSLOTH = "unsloth_fused_expert_lora"
_READ = {"peft_type", "peft_version", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"}
_READ |= {"init_lora_weights", "lora_B_layout", _UNSLOTH, *TARGETS, *EXTRAS}
_IDLE = {"base_model_name_or_path", "revision", "task_type", "auto_mapping", "inference_mode", "lora_dropout"}
_IDLE |= {"megatron_core", "qalora_group_size", "eva_config", "runtime_config", "fan_in_fan_out"}


class Settings:
    def __init__(self, values: dict[str, Any], where: str):
        self.values, self.where = values, where
        if (kind := values.get("peft_type")) != "LORA":
            raise self.error(f"peft_type is {kind!r}, and only 'LORA' is read")
        if (start := values.get("init_lora_weights") or False) not in PLAIN_STARTS:
            raise self.error(
                f"init_lora_weights={start!r} changes the base weights too; have PEFT convert the adapter to plain "
                "LoRA as it saves it"
            )
        unknown = (key for key in values.keys() - _READ - _IDLE if not key.startswith("unsloth_"))
        if given := sorted(key for key in unknown if values[key]):
            raise self.error(f"sets {listed(given)}, which could change the result and cannot be honoured")
        if not isinstance(values.get("use_rslora") or False, bool):
            raise self.error(f"use_rslora must be true or false, got {values['use_rslora']!r}")

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {cause}")

    def rank(self, target: str) -> int:
        """`target` is a module, or a parameter, as the adapter names it."""
        if type(rank := self._number("r", "rank_pattern", target)) is not int or rank < 1:
            raise self.error(f"the rank of {target} must be a positive whole number, got {rank!r}")
        return rank

    def scale(self, target: str) -> float:
        if type(alpha := self._number("lora_alpha", "alpha_pattern", target)) not in (int, float) or not math.isfinite(
            alpha
        ):
            raise self.error(f"the lora_alpha of {target} must be a finite number, got {alpha!r}")
        return alpha / (math.sqrt(self.rank(target)) if self.values.get("use_rslora") else self.rank(target))

    def _number(self, key: str, patterns: str, target: str) -> Any:
        if not isinstance(own := self.values.get(patterns) or {}, dict):
            raise self.error(f"{patterns} must map patterns to numbers, got {own!r}")
        with blaming(f"{self.where}: {patterns}", re.error):
            matching = (value for pattern, value in own.items() if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", target))
            return next(matching, self.values.get(key))

    def names(self, key: str) -> list[str]:
        value = self.values.get(key) or []
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise self.error(f"{key} must be a list of names, got {value!r}")
        return names

    def a_is_on_last_axis(self, marked_transposed: bool) -> bool:
        """Of a stacked parameter, for the PEFT that wrote this. transformers marks some experts `is_transposed`."""
        text = str(self.values.get("peft_version") or "0.17.0")
        version = tuple(map(int, re.findall(r"\d+", text)[:3]))
        if len(version) < 3 or ("dev" in text and (0, 18, 1) < version <= (0, 19, 1)):
            raise self.error(
                f"the experts' matrices are square, and peft_version {text!r} does not say which way round"
            )
        return version >= (0, 19, 0) and marked_transposed == (version == (0, 19, 0))

    def b_layout(self) -> str:
        recorded = {key: self.values.get(key) for key in ("lora_B_layout", _UNSLOTH)}
        layouts = set(_values_of("lora_B_layout", recorded))
        if not layouts and "unsloth" in repr([list(self.values), self.values.get("auto_mapping")]):
            raise self.error(
                f'was written by Unsloth, and has no "lora_B_layout"; add it as "{BY_EXPERT}" if the adapter was '
                f'trained before 2026-09-17, and else as "{RANK_MAJOR}"'
            )
        if len(layouts) > 1 or not layouts <= {RANK_MAJOR, BY_EXPERT}:
            raise self.error(f"lora_B_layout must be either {RANK_MAJOR} or {BY_EXPERT}, got {listed(sorted(layouts))}")
        if others := set(_values_of("lora_A_layout", recorded)) - {BY_EXPERT}:
            raise self.error(f"lora_A_layout must be {BY_EXPERT}, got {listed(sorted(others))}")
        return layouts.pop() if layouts else RANK_MAJOR


def matches(name: str, targets: Iterable[str]) -> bool:
    """As PEFT matches a list of targets: by whole parts, from the end."""
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _values_of(key: str, record: Any) -> Iterator[str]:
    """At any depth."""
    for name, value in record.items() if isinstance(record, dict) else ():
        yield from [str(value)] if name == key and value is not None else _values_of(key, value)
