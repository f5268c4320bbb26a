"""A config's values, each read as the type that it must have."""

from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError


def word(value: object) -> str:
    return "" if value is None else str(value).strip().lower()


def section(config: dict[str, Any], key: str, where: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise CheckpointError(f"{where}: {key} must be a JSON object, got {section!r}")
    return section
