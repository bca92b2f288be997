"""Reads LightGBM's parameters, each of which has several names."""

from collections.abc import Mapping
from typing import Any

from lightgbm.basic import _ConfigAliases


def param(params: Mapping[str, Any], name: str, default: object = None) -> Any:
    found = (params.get(alias) for alias in _ConfigAliases.get_sorted(name))
    return next((value for value in found if value is not None), default)


def is_set(params: Mapping[str, Any], name: str, default: bool = False) -> bool:
    return str(param(params, name, default)).lower() in ("true", "+")


def without(params: Mapping[str, Any], *names: str) -> dict[str, Any]:
    aliases = _ConfigAliases.get(*names)
    return {name: value for name, value in params.items() if name not in aliases}
