"""A copy of a state's values, which can be sent to other members and put back.

A snapshot is an *outline*, the encoded values with a mark in place of each array, and private
copies of the arrays. The arrays and `state_dict` objects that a state starts with are its
*originals*. The program may hold them elsewhere too, so they are restored in place. Every member
has originals of its own, and a mark names one by its *home*: a key, and a position under that key.
"""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gangline._control import codec
from gangline._ops.arrays import is_tensor
from gangline._ops.group import Group
from gangline._ops.memory import Array
from gangline.elastic import _buffers
from gangline.elastic._buffers import Spec

Home = tuple[str, int]
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class Originals:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.gpu: int | None = None  # where the first of them that is on a GPU lives
        self._by_home: dict[Home, Callable[[], Any]] = {}
        self._by_id: dict[int, Home] = {}
        for key, value in values.items():
            for position, leaf in enumerate(_leaves(value)):
                if _is_stateful(leaf):
                    self._add((key, position), leaf, _hold(leaf))
                    self._find_gpu(leaf.state_dict())
                elif _buffers.is_array(leaf):
                    self._add((key, position), leaf, weakref.ref(leaf))
                    self._find_gpu(leaf)

    def at(self, home: Home | None) -> Any:
        return self._by_home[home]() if home in self._by_home else None

    def home_of(self, value: object) -> Home | None:
        home = self._by_id.get(id(value))
        return home if self.at(home) is value else None

    def _add(self, home: Home, value: object, reference: Callable[[], Any]) -> None:
        self._by_home[home] = reference
        self._by_id.setdefault(id(value), home)

    def _find_gpu(self, value: object) -> None:
        for leaf in _leaves(value):
            if self.gpu is None and _buffers.is_array(leaf):
                self.gpu = _buffers.gpu_of(leaf)


@dataclass(frozen=True)
class _Mark:
    """Stands for an array, whose `content` is its index, or for an object and its state_dict."""

    is_array: bool
    home: Home | None
    content: object


class Snapshot:
    def __init__(self) -> None:
        self._outline: dict[str, bytes] = {}
        self._specs: list[Spec] = []
        self._arrays: list[Array] = []
        self.whole = False  # False until it is taken, and after a copy that was interrupted

    def take(self, values: Mapping[str, Any], originals: Originals) -> None:
        """Reuses the last snapshot's memory. A value that is refused leaves that one intact."""
        outline, sources = outline_of(values, originals)
        specs = [_buffers.spec_of(source) for source in sources]
        unused: dict[Spec, list[Array]] = {}
        for spec, array in zip(self._specs, self._arrays, strict=True):
            unused.setdefault(spec, []).append(array)
        arrays = [
            unused[spec].pop()
            if unused.get(spec)
            else _buffers.empty(spec, _buffers.gpu_of(source))
            for spec, source in zip(specs, sources, strict=True)
        ]
        self.whole = False
        for array, source in zip(arrays, sources, strict=True):
            _buffers.copy(array, source)
        self._outline, self._specs, self._arrays, self.whole = outline, specs, arrays, True

    def restore(self, originals: Originals) -> dict[str, Any]:
        """Returns the values. None of them shares memory with the snapshot."""
        restored: dict[int, Array] = {}

        def resolve(mark: list[Any]) -> Any:
            is_array, home, content = mark
            original = originals.at(home)
            if not is_array:
                return _load(original, home, content)
            if content not in restored:
                restored[content] = self._restore_array(content, original)
            return restored[content]

        _buffers.synchronize(self._arrays)  # the failed step may have used any stream
        values = {key: codec.decode(encoded, resolve) for key, encoded in self._outline.items()}
        _buffers.synchronize(self._arrays)  # and so may the next
        return values

    def share(self, group: Group, root: int, gpu: int | None) -> None:
        """Makes this the same as the root's. If a call fails, it stays as it was."""
        outline, specs, arrays = self._outline, self._specs, self._arrays
        header = _broadcast_bytes(group, self._header(), root)
        if group.rank != root:
            outline, fields = codec.decode(header)
            specs = [Spec(*each) for each in fields]
            arrays = [_buffers.empty(spec, gpu) for spec in specs]
        data = group.broadcast(_download(arrays), root)
        for spec, array, received in zip(specs, arrays, data, strict=True):
            if spec.on_gpu and group.rank != root:
                _buffers.upload(array, received)
        self._outline, self._specs, self._arrays, self.whole = outline, specs, arrays, True

    def checksum(self) -> int:
        checksum = zlib.crc32(self._header())
        for data in _download(self._arrays):
            checksum = zlib.crc32(data.data, checksum)
        return checksum

    def _header(self) -> bytes:
        return codec.encode([self._outline, [list(spec) for spec in self._specs]])

    def _restore_array(self, index: int, original: Any) -> Array:
        spec, source = self._specs[index], self._arrays[index]
        fits = _buffers.is_writable(original) and _buffers.spec_of(original) == spec
        array = original if fits else _buffers.empty(spec, _buffers.gpu_of(source))
        _buffers.copy(array, source)
        if is_tensor(array) and spec.requires_grad and array.is_leaf:
            array.requires_grad_().grad = None
        return array


def outline_of(
    values: Mapping[str, Any], originals: Originals
) -> tuple[dict[str, bytes], list[Array]]:
    """Returns the outline and the arrays that it marks, or raises TypeError."""
    arrays: list[Array] = []
    indices: dict[int, int] = {}

    def mark(value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if _is_stateful(value):
            if (home := originals.home_of(value)) is None:
                raise TypeError(
                    f"this {type(value).__name__} was not in the state when the job began, so a "
                    "new member would have none to load into; put it there before elastic.run()"
                )
            return _Mark(False, home, mark(value.state_dict()))
        if isinstance(value, dict):
            return {key: mark(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(mark, value))
        if not _buffers.is_array(value):
            return value
        if id(value) not in indices:
            _buffers.check(value)
            indices[id(value)] = len(arrays)
            arrays.append(value)
        return _Mark(True, originals.home_of(value), indices[id(value)])

    outline = {}
    for key, value in values.items():
        try:
            outline[key] = codec.encode(mark(value), _encode_mark)
        except TypeError as error:
            raise TypeError(f"state[{key!r}]: {error}") from None
    return outline, arrays


def _encode_mark(value: object) -> list[object]:
    if not isinstance(value, _Mark):
        also = "a State also takes tensors, and objects with state_dict and load_state_dict"
        raise TypeError(f"{codec.refusal(value)}; {also}")
    return [value.is_array, value.home, value.content]


def _load(original: Any, home: Home, state_dict: object) -> Any:
    if not _is_stateful(original):
        raise TypeError(
            f"the job's state has an object with a state_dict under {home[0]!r}, and this member's "
            "has none there; give every member a State with the same keys"
        )
    original.load_state_dict(state_dict)
    if hasattr(original, "zero_grad"):
        original.zero_grad()  # a state_dict leaves out the gradients of the step that failed
    return original


def _download(arrays: list[Array]) -> list[_buffers.Bytes]:
    _buffers.synchronize(arrays)
    return [_buffers.download(array) for array in arrays]


def _broadcast_bytes(group: Group, data: bytes, root: int) -> bytes:
    length = int(group.broadcast(np.array(len(data)), root))
    return bytes(group.broadcast(data if group.rank == root else bytearray(length), root))


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _hold(value: object) -> Callable[[], Any]:
    return lambda: value


def _leaves(value: Any) -> Iterator[Any]:
    if _is_stateful(value) or not isinstance(value, dict | list | tuple):
        yield value
    else:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
