"""The dtypes and operators that collectives take."""

from functools import cache
from typing import Any

import numpy as np

from gangline import _native


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # slow to load, and most programs never need it

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Returns the engine's name for `dtype`, or raises TypeError."""
    if dtype.name not in _native.DTYPES:
        raise TypeError(
            f"arrays of dtype {dtype} are not supported; use one of {', '.join(_native.DTYPES)}"
        )
    return dtype.name


def check_op(op: str, dtypes: list[str]) -> None:
    if not isinstance(op, str) or op not in _native.OPS:
        raise ValueError(f"op must be one of {', '.join(_native.OPS)}, not {op!r}")
    for dtype in dtypes:
        if _native.supports(dtype, op):
            continue
        if op == "mean":
            hint = "convert it to a floating-point dtype first"
        elif op == "sum":
            hint = "use op='or', or convert it to integers to count"
        else:
            hint = "that operator is for integers and booleans"
        raise TypeError(f"op={op!r} is not defined for an array of {dtype}; {hint}")
