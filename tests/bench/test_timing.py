"""The timing loop and its checks, against a stand-in for the other members."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from gangline.cli._benchmark.timing import Library, measure
from gangline.cli._benchmark.units import format_size, parse_size
from gangline.cli._benchmark.work import Load, reduction


def alone(barrier=lambda: None):
    return Library(0, 1, barrier, lambda x: lambda: None)


def test_a_barrier_comes_before_every_timed_call():
    events = []
    work = reduction(lambda x: lambda: events.append("call"), 0, 1, Load(4))
    timing = measure(alone(lambda: events.append("barrier")), work, budget=0)
    assert timing.calls == 3
    assert events == ["call", "barrier", *["barrier", "call"] * 3, "barrier", "call"]


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "max"])
@pytest.mark.parametrize("dtype", ["float32", bfloat16])
def test_a_reduction_that_does_nothing_is_counted_wrong(op, dtype):
    work = reduction(lambda x: lambda: None, 0, 4, Load(2000, np.dtype(dtype), op))
    assert work.count_wrong() > 500


@pytest.mark.parametrize("op", ["sum", "mean"])
def test_one_bad_element_is_found(op):
    load = Load(5000, op=op)

    def bind(x):
        def call():
            x[:] = load.reduced(3)
            x[4321] = np.nan

        return call

    assert measure(alone(), reduction(bind, 0, 3, load), budget=0).wrong == 2


@pytest.mark.parametrize("dtype", ["float16", bfloat16, "float32", "complex64"])
def test_repeated_sums_in_place_stay_finite(dtype):
    finite = []

    def bind(x):
        def call():
            x[:] = x * x.dtype.type(16)
            finite.append(np.isfinite(x).all())

        return call

    class Patient(Library):
        def total(self, value):  # leaves the budget unspent for the first 200 calls
            return 1e-9 if len(finite) < 200 else 10

    library = Patient(0, 1, lambda: None, bind)
    measure(library, reduction(bind, 0, 16, Load(50, np.dtype(dtype))), budget=1)
    assert len(finite) > 200
    assert all(finite)


@pytest.mark.parametrize("size", [0, 8, 1000, 4096, 1536, 128 << 20, 3 << 30])
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == size
