"""A copy of a state's values, which can be sent to other members and restored.

A snapshot has two parts. Its *skeleton* is the encoded values, with a placeholder for each array.
Its arrays are private copies, which stay on the devices of their sources.

The arrays and `state_dict` objects that are in a state when `run` begins are its *originals*. The
program may refer to them from elsewhere, as an optimizer does to a model's parameters, so they are
restored in place and not replaced. A snapshot may come from another member, which has other objects
as its originals. So a placeholder names an original by its *location*, which is the same on every
member: a key of the state, and a position among the values nested under that key.
"""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gangline._control import codec
from gangline._libraries import Array, is_tensor
from gangline._ops.group import Group
from gangline.elastic import _buffers
from gangline.elastic._buffers import ArraySpec

Location = tuple[str, int]
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Originals:
    """Finds a state's originals by location, and their locations by identity."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.gpu: int | None = None  # the first GPU that holds an original, if any does
        self._by_location: dict[Location, Callable[[], Any]] = {}
        self._by_id: dict[int, Location] = {}
        for key, value in values.items():
            for position, leaf in enumerate(_leaves(value)):
                if _is_stateful(leaf):
                    self._add((key, position), leaf, _hold(leaf))
                    self._find_gpu(leaf.state_dict())
                elif _buffers.is_array(leaf):
                    self._add((key, position), leaf, weakref.ref(leaf))
                    self._find_gpu(leaf)

    def at(self, location: Location | None) -> Any:
        return self._by_location[location]() if location in self._by_location else None

    def location_of(self, value: object) -> Location | None:
        location = self._by_id.get(id(value))
        return location if self.at(location) is value else None

    def _add(self, location: Location, value: object, reference: Callable[[], Any]) -> None:
        self._by_location[location] = reference
        self._by_id.setdefault(id(value), location)

    def _find_gpu(self, value: object) -> None:
        for leaf in _leaves(value):
            if self.gpu is None and _buffers.is_array(leaf):
                self.gpu = _buffers.gpu_of(leaf)


@dataclass(frozen=True)
class _Placeholder:
    """Stands in the skeleton for an array, or for an object with a `state_dict`.

    `content` is the array's index in the snapshot, or the skeleton of the object's `state_dict`.
    """

    is_array: bool
    location: Location | None
    content: object


class Snapshot:
    def __init__(self) -> None:
        self._skeleton: dict[str, bytes] = {}
        self._specs: list[ArraySpec] = []
        self._arrays: list[Array] = []
        self.complete = False  # False until it is taken, and after a copy that was interrupted

    def take(self, values: Mapping[str, Any], originals: Originals) -> None:
        """Copies the values, reusing memory. If one is refused, the last snapshot stays intact."""
        skeleton, sources = skeleton_of(values, originals)
        specs = [_buffers.spec_of(source) for source in sources]
        unused: dict[ArraySpec, list[Array]] = {}
        for spec, array in zip(self._specs, self._arrays, strict=True):
            unused.setdefault(spec, []).append(array)
        arrays = [
            unused[spec].pop()
            if unused.get(spec)
            else _buffers.empty(spec, _buffers.gpu_of(source))
            for spec, source in zip(specs, sources, strict=True)
        ]
        self.complete = False
        for array, source in zip(arrays, sources, strict=True):
            _buffers.copy(array, source)
        self._skeleton, self._specs, self._arrays, self.complete = skeleton, specs, arrays, True

    def restore(self, originals: Originals) -> dict[str, Any]:
        """Returns the values. None of them shares memory with the snapshot."""
        restored: dict[int, Array] = {}

        def resolve(placeholder: list[Any]) -> Any:
            is_array, location, content = placeholder
            original = originals.at(location)
            if not is_array:
                return _load(original, location, content)
            if content not in restored:
                restored[content] = self._restore_array(content, original)
            return restored[content]

        _buffers.synchronize(self._arrays)  # the failed step may still be running on any stream
        values = {key: codec.decode(encoded, resolve) for key, encoded in self._skeleton.items()}
        _buffers.synchronize(self._arrays)  # the next step may read them on any stream
        return values

    def share(self, group: Group, root: int, gpu: int | None) -> None:
        """Replaces this snapshot with the root's. If a broadcast fails, nothing is changed."""
        skeleton, specs, arrays = self._skeleton, self._specs, self._arrays
        header = _broadcast_bytes(group, self._header(), root)
        if group.rank != root:
            skeleton, fields = codec.decode(header)
            specs = [ArraySpec(*each) for each in fields]
            arrays = [_buffers.empty(spec, gpu) for spec in specs]
        data = group.broadcast(_download(arrays), root)
        for spec, array, received in zip(specs, arrays, data, strict=True):
            if spec.on_gpu and group.rank != root:
                _buffers.upload(array, received)
        self._skeleton, self._specs, self._arrays, self.complete = skeleton, specs, arrays, True

    def checksum(self) -> int:
        checksum = zlib.crc32(self._header())
        for data in _download(self._arrays):
            checksum = zlib.crc32(data.data, checksum)
        return checksum

    def _header(self) -> bytes:
        return codec.encode([self._skeleton, [list(spec) for spec in self._specs]])

    def _restore_array(self, index: int, original: Any) -> Array:
        spec, source = self._specs[index], self._arrays[index]
        fits = _buffers.is_writable(original) and _buffers.spec_of(original) == spec
        array = original if fits else _buffers.empty(spec, _buffers.gpu_of(source))
        _buffers.copy(array, source)
        if is_tensor(array) and spec.requires_grad and array.is_leaf:
            array.requires_grad_().grad = None
        return array


def skeleton_of(
    values: Mapping[str, Any], originals: Originals
) -> tuple[dict[str, bytes], list[Array]]:
    """Returns the skeleton and the arrays that it refers to. Raises TypeError for a bad value."""
    arrays: list[Array] = []
    indices: dict[int, int] = {}

    def substitute(value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if _is_stateful(value):
            if (location := originals.location_of(value)) is None:
                raise TypeError(
                    f"this {type(value).__name__} was not in the state when the job began, so a "
                    "new member would have none to load into; put it there before elastic.run()"
                )
            return _Placeholder(False, location, substitute(value.state_dict()))
        if isinstance(value, dict):
            return {key: substitute(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(substitute, value))
        if not _buffers.is_array(value):
            return value
        if id(value) not in indices:
            _buffers.check(value)
            indices[id(value)] = len(arrays)
            arrays.append(value)
        return _Placeholder(True, originals.location_of(value), indices[id(value)])

    skeleton = {}
    for key, value in values.items():
        try:
            skeleton[key] = codec.encode(substitute(value), _encode_placeholder)
        except TypeError as error:
            raise TypeError(f"state[{key!r}]: {error}") from None
    return skeleton, arrays


def _encode_placeholder(value: object) -> list[object]:
    if not isinstance(value, _Placeholder):
        also = "a State also takes tensors, and objects with state_dict and load_state_dict"
        raise TypeError(f"{codec.refusal(value)}; {also}")
    return [value.is_array, value.location, value.content]


def _load(original: Any, location: Location, state_dict: object) -> Any:
    if not _is_stateful(original):
        raise TypeError(
            f"the job's state has an object with a state_dict under {location[0]!r}, and this "
            "member's has none there; give every member a State with the same keys"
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
    """Returns a strong reference that is called like a weak one."""
    return lambda: value


def _leaves(value: Any) -> Iterator[Any]:
    if _is_stateful(value) or not isinstance(value, dict | list | tuple):
        yield value
    else:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
