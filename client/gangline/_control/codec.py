"""Values as bytes, for `info`, `exchange` and elastic state: msgpack with a few more types."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import msgpack
import numpy as np

from gangline._ops.dtypes import bfloat16


class _Ext(IntEnum):
    TUPLE = 1
    COMPLEX = 2
    BIG_INTEGER = 3
    ARRAY = 4
    SCALAR = 5
    OTHER = 6


Hook = Callable[[Any], Any]


def encode(value: object, other: Hook | None = None) -> bytes:
    """`other` may turn a value of any further type into one that can be kept, or raise."""
    packed: bytes = msgpack.packb(value, default=partial(_extend, other=other), strict_types=True)
    return packed


def decode(data: bytes, other: Hook | None = None) -> Any:
    """`other` undoes the hook that `encode` was given."""
    return msgpack.unpackb(data, ext_hook=partial(_restore, other=other), strict_map_key=False)


def refusal(value: object) -> TypeError:
    kind = type(value)
    return TypeError(
        f"cannot send a {kind.__module__}.{kind.__qualname__}; use None, numbers, strings, bytes, "
        "lists, tuples, dicts, or numpy scalars and arrays"
    )


def _extend(value: Any, other: Hook | None) -> Any:
    def wrap(code: _Ext, content: object) -> Any:
        return msgpack.ExtType(code, encode(content, other))

    if type(value) is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        is_bfloat16 = array.dtype.name == "bfloat16"
        if array.dtype.kind not in "biufcmMSU" and not is_bfloat16:
            raise TypeError(f"cannot send an array of dtype {array.dtype}")
        content = ["bfloat16" if is_bfloat16 else array.dtype.str, [*array.shape], array.tobytes()]
        return wrap(_Ext.ARRAY if array is value else _Ext.SCALAR, content)
    if type(value) is tuple:
        return wrap(_Ext.TUPLE, list(value))
    if type(value) is complex:
        return wrap(_Ext.COMPLEX, [value.real, value.imag])
    if type(value) is int:
        return wrap(_Ext.BIG_INTEGER, hex(value))
    if isinstance(value, dict):
        return dict(value)
    if other is None:
        raise refusal(value)
    return wrap(_Ext.OTHER, other(value))


def _restore(code: int, data: bytes, other: Hook | None) -> Any:
    content = decode(data, other)
    match code:
        case _Ext.TUPLE:
            return tuple(content)
        case _Ext.COMPLEX:
            return complex(*content)
        case _Ext.BIG_INTEGER:
            return int(content, 16)
        case _Ext.ARRAY | _Ext.SCALAR:
            name, shape, raw = content
            dtype = bfloat16() if name == "bfloat16" else np.dtype(name)
            array = np.frombuffer(raw, dtype).reshape(shape).copy()
            return array if code == _Ext.ARRAY else array[()]
        case _Ext.OTHER if other is not None:
            return other(content)
    raise ValueError(f"unknown kind of value: {code}")
