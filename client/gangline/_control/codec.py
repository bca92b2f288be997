"""Encodes the values of `info`, `exchange` and elastic state as bytes, without pickle.

The format is msgpack, with extension types for what msgpack lacks. A value comes back with the type
that it was given, or is refused by name. There are two exceptions: a subclass of dict comes back as
a dict, and a bytearray or memoryview as bytes.

msgspec alone would not keep that promise, since it writes tuples, sets, enums, dataclasses and more
as the nearest msgpack type. So `_prepare` first reduces a value to the types that msgpack has.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from gangline._libraries import dtype_named


class _Kind(IntEnum):
    """The codes of the extension types. The payload of each is another encoded value."""

    TUPLE = 1  # a list
    COMPLEX = 2  # [real, imag]
    BIG_INTEGER = 3  # hexadecimal text
    ARRAY = 4  # [dtype, shape, bytes]
    SCALAR = 5  # the same, for a numpy scalar
    OTHER = 6  # whatever the caller's hook returned


class _Extension:
    """Holds an `Ext`, which is not hashable and so cannot itself be the key of a dict."""

    def __init__(self, ext: msgspec.msgpack.Ext) -> None:
        self.ext = ext


Hook = Callable[[Any], Any]

_SIMPLE = frozenset({type(None), bool, float, str, bytes, bytearray})
_MIN_INT, _MAX_INT = -(2**63), 2**64 - 1  # the integers that msgpack has
_TOO_DEEP = "the value is nested too deeply for Python's recursion limit"


def encode(value: object, other: Hook | None = None) -> bytes:
    """Raises TypeError for a type that cannot be encoded, and ValueError for too deep a value.

    `other` is called for each value of any further type. It returns one that can be encoded in its
    place, or raises.
    """
    try:
        return _encode(other, value)
    except RecursionError:
        raise ValueError(f"{_TOO_DEEP}, or contains itself") from None


def decode(data: bytes, other: Hook | None = None) -> Any:
    """`other` undoes the hook that `encode` was given. Raises ValueError for malformed data."""
    try:
        return _decode(other, data)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except msgspec.DecodeError as error:
        raise ValueError(f"the value is malformed: {error}") from None


def refusal(value: object) -> TypeError:
    """Returns the error for a value whose type cannot be encoded."""
    kind = type(value)
    return TypeError(
        f"cannot send a {kind.__module__}.{kind.__qualname__}; use None, numbers, strings, bytes, "
        "lists, tuples, dicts, or numpy scalars and arrays"
    )


def _encode(other: Hook | None, value: object) -> bytes:
    return msgspec.msgpack.encode(_prepare(other, value), enc_hook=attrgetter("ext"))


def _prepare(other: Hook | None, value: Any) -> Any:
    """Returns `value` with an `_Extension` in place of each part that msgpack has no type for."""
    kind = type(value)
    if kind in _SIMPLE or (kind is int and _MIN_INT <= value <= _MAX_INT):
        return value
    if kind is list:
        return value if _is_flat(value) else list(map(partial(_prepare, other), value))
    if isinstance(value, dict):
        prepared = {}
        for key, item in (value if kind is dict else dict(value)).items():
            prepared[_prepare(other, key)] = _prepare(other, item)
        return prepared
    if kind is memoryview:
        return value.tobytes()
    code, content = _describe(other, value)
    return _Extension(msgspec.msgpack.Ext(int(code), _encode(other, content)))


def _is_flat(items: list[Any]) -> bool:
    """Whether no item needs preparing. For a long list this is much faster than a Python loop."""
    kinds = set(map(type, items))
    return kinds <= _SIMPLE or (
        kinds == {int} and min(items) >= _MIN_INT and max(items) <= _MAX_INT
    )


def _describe(other: Hook | None, value: Any) -> tuple[_Kind, object]:
    """Returns the extension type for `value`, and its payload before encoding."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        is_bfloat16 = array.dtype.name == "bfloat16"
        if array.dtype.kind not in "biufcmMSU" and not is_bfloat16:
            raise TypeError(f"cannot send an array of dtype {array.dtype}")
        content = ["bfloat16" if is_bfloat16 else array.dtype.str, [*array.shape], array.tobytes()]
        return _Kind.ARRAY if array is value else _Kind.SCALAR, content
    if type(value) is tuple:
        return _Kind.TUPLE, list(value)
    if type(value) is complex:
        return _Kind.COMPLEX, [value.real, value.imag]
    if type(value) is int:
        return _Kind.BIG_INTEGER, hex(value)
    if other is None:
        raise refusal(value)
    return _Kind.OTHER, other(value)


def _decode(other: Hook | None, data: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=partial(_restore, other))


def _restore(other: Hook | None, code: int, data: memoryview) -> Any:
    content = _decode(other, data)
    match code:
        case _Kind.TUPLE:
            return tuple(content)
        case _Kind.COMPLEX:
            return complex(*content)
        case _Kind.BIG_INTEGER:
            return int(content, 16)
        case _Kind.ARRAY | _Kind.SCALAR:
            name, shape, raw = content
            array = np.frombuffer(raw, dtype_named(name)).reshape(shape).copy()
            return array if code == _Kind.ARRAY else array[()]
        case _Kind.OTHER if other is not None:
            return other(content)
    raise ValueError(f"unknown kind of value: {code}")
