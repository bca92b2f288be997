"""Gangline lets Python processes find each other, wait for each other and reduce arrays together.

Start this in several processes, as `gangline run -n 4 script.py` does:

    with gangline.join() as group:
        group.all_reduce(gradient, op="mean")
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from gangline._control.errors import (
    CallMismatch,
    CallTimeout,
    GanglineError,
    GroupAborted,
    GroupFinished,
    JoinError,
)

__all__ = [
    "CallMismatch",
    "CallTimeout",
    "GanglineError",
    "Group",
    "GroupAborted",
    "GroupFinished",
    "JoinError",
    "TaskInfo",
    "join",
    "run",
]

if TYPE_CHECKING:
    from gangline import aio as aio
    from gangline import elastic as elastic
    from gangline._ops.group import Group, join
    from gangline._ops.group_base import TaskInfo
    from gangline.launch import run
else:
    # The rest loads on first use, so that the launcher starts its tasks without importing numpy.
    _DEFINED_IN = {
        "Group": "_ops.group",
        "join": "_ops.group",
        "TaskInfo": "_ops.group_base",
        "run": "launch",
    }
    _MODULES = ("aio", "cuda", "elastic", "launch", "lightgbm", "ray", "spark", "torch")

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _import_module(f"gangline.{name}")
        if name in _DEFINED_IN:
            return getattr(_import_module(f"gangline.{_DEFINED_IN[name]}"), name)
        raise AttributeError(f"module 'gangline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "aio", "elastic"]
