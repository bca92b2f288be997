"""Seeded inputs for collectives, and numpy's answers to them."""

from functools import reduce

import ml_dtypes
import numpy as np

DTYPES = [
    np.dtype(kind)
    for kind in [*"?bBhHiIqQe", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"]
]
OPERATORS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
# Settings for three members.
PLACEMENTS = {"shared": {}, "tcp": {"transport": "tcp"}, "two-hosts": {"hosts": "aab"}}


def operators_for(dtype):
    if dtype.kind in "biu":
        return [op for op in OPERATORS if (op, dtype.kind) != ("sum", "b")]
    return ["sum", "mean", "prod", "min", "max"]


def sample(seed, shape, dtype, op):
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    values = rng.uniform(0.8, 1.2, shape) if op == "prod" else rng.uniform(-1, 1, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.uniform(-0.3, 0.3, shape)
    return np.array(values).astype(dtype)


def assert_reduced(got, inputs, op):
    """Exact where the order of the operands cannot matter, and within rounding elsewhere."""
    dtype = inputs[0].dtype
    assert (got.dtype, got.shape) == (dtype, inputs[0].shape)
    if dtype.kind in "biu" or op in ("min", "max"):
        with np.errstate(over="ignore"):
            assert (got == reduce(OPERATORS[op], inputs)).all(), (op, dtype, got.shape)
        return
    wide = np.array([x.astype(np.clongdouble if dtype.itemsize > 2 else float) for x in inputs])
    want = getattr(wide, op)(axis=0)
    scale = np.abs(want) if op == "prod" else getattr(np.abs(wide), op)(axis=0)
    limits = ml_dtypes.finfo(dtype)
    bound = len(inputs) * (float(limits.eps) * scale + float(limits.smallest_subnormal))
    assert (np.abs(got.astype(wide.dtype) - want) <= bound).all(), (op, dtype, got.shape)


def ramp(rank, length=5, dtype=np.int64):
    """Values that differ by rank and by position."""
    return (np.arange(length) * 100 + rank).astype(dtype)


def assert_same(got, want):
    """Compares bits, whatever the layout and byte order of `got`."""
    got = got.astype(got.dtype.newbyteorder("=")) if not got.dtype.isnative else got
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes(), (got, want)
