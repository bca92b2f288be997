"""Numbers and JAX arrays, which cannot be changed in place and so come back as new values."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from gangline._libraries import Array, is_jax

_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def is_number(item: object) -> bool:
    """A subclass, such as an enum, does not count, since it could not come back as it was given."""
    return type(item) in _DTYPES or isinstance(item, np.generic)


@dataclass(slots=True)
class Copy:
    """A writable array that stands in for `original` during a call."""

    original: Any
    array: Array
    # A Python integer never wraps round, but the int64 that it travels as could. So a sum or a
    # product is also taken in floating point, and a large gap between the two shows an overflow.
    estimate: Array | None = None

    def value(self) -> Any:
        if is_jax(self.original):
            placement = self.original.sharding if self.original.committed else None
            return sys.modules["jax"].device_put(self.array, placement)
        if isinstance(self.original, np.generic):
            return self.array[()]
        value = self.array.item()
        self.check_overflow(value)
        return value

    def check_overflow(self, result: Any) -> None:
        if self.estimate is not None and abs(self.estimate.item() - result) > 2**62:
            raise OverflowError(
                f"the result, about {self.estimate.item():.3g}, does not fit in 64 bits; "
                "reduce floats, or use exchange for large integers"
            )


def copy_of(item: Any, op: str | None) -> Copy:
    """`op` is None for a broadcast."""
    kind = type(item)
    if kind not in _DTYPES:
        return Copy(item, np.array(item))
    # As in Python, the mean of integers is a float, and the sum of booleans is a count.
    if op == "mean" and kind in (bool, int):
        kind = float
    elif op == "sum" and kind is bool:
        kind = int
    try:
        copy = Copy(item, np.array(item, _DTYPES[kind]))
    except OverflowError:
        raise ValueError("this integer does not fit in 64 bits; use exchange for it") from None
    if kind is int and op in ("sum", "prod"):
        copy.estimate = np.array(item, np.float64)
    return copy
