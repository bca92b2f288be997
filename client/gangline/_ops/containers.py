"""Takes nested dicts, lists and tuples apart into their leaves, and puts them together again.

Members must list their leaves in one order, whatever order their dicts were filled in. So a dict's
leaves go in the order of its keys' reprs, and a digest of the keys and the nesting becomes a part
of the call's signature. A list and a tuple count as the same.
"""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


def digest(outline: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(outline).encode(), digest_size=8).digest())


class _Node(NamedTuple):
    container: Any
    children: dict[Any, "_Node | int"]  # by key or position; a number is the index of a leaf


class Flattened:
    def __init__(self, value: Any, *, nested: bool) -> None:
        """Unless `nested`, only one outer list or tuple counts as a container."""
        self._value = value
        self.leaves: list[Any] = []
        # It is 0 for one leaf and for a flat list, as when the engine reads those by itself.
        self.structure = 0
        if not nested:
            self.leaves = list(value) if isinstance(value, list | tuple) else [value]
            return
        self._outline: list[str] = []
        try:
            self._root = self._visit(value)
        except RecursionError:
            raise ValueError("this container holds itself, or is nested too deeply") from None
        if isinstance(value, dict) or self._outline.count("end") > 1:
            self.structure = digest(self._outline)

    def rebuild(self, new_leaves: Mapping[int, Any]) -> Any:
        """Returns the value with these leaves replaced. Containers that hold none are reused."""
        return _rebuild(self._root, self.leaves, new_leaves) if new_leaves else self._value

    def _visit(self, value: Any) -> _Node | int:
        if isinstance(value, dict):
            named = {repr(k.item() if isinstance(k, np.generic) else k): k for k in value}
            if len(named) < len(value):
                raise ValueError(
                    "two keys of this dict look the same, so members cannot match them"
                )
            keys = [named[name] for name in sorted(named)]
            self._outline += ["dict", *sorted(named)]
        elif isinstance(value, list | tuple):
            keys = list(range(len(value)))
            self._outline.append("list")
        else:
            self._outline.append("leaf")
            self.leaves.append(value)
            return len(self.leaves) - 1
        node = _Node(value, {key: self._visit(value[key]) for key in keys})
        self._outline.append("end")
        return node


def _rebuild(node: _Node | int, leaves: list[Any], new_leaves: Mapping[int, Any]) -> Any:
    if isinstance(node, int):
        return new_leaves.get(node, leaves[node])
    old = node.container
    items = {key: _rebuild(child, leaves, new_leaves) for key, child in node.children.items()}
    if all(item is old[key] for key, item in items.items()):
        return old
    if isinstance(old, tuple):
        return getattr(type(old), "_make", type(old))(items.values())
    new = copy.copy(old)  # which keeps its class, its order and its attributes
    for key, item in items.items():
        new[key] = item
    return new
