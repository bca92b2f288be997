import collections
import enum

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from gangline._control.codec import decode, encode

dtypes = npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.unicode_string_dtypes()
arrays = npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0, max_side=3))
plain = (
    st.none() | st.booleans() | st.integers() | st.integers(2**63, 2**200) | st.text() | st.binary()
)
values = st.recursive(
    plain
    | st.floats()
    | st.complex_numbers()
    | arrays
    | arrays.map(np.transpose)
    | npst.arrays(dtypes, ()).map(lambda array: array[()]),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(plain | st.tuples(plain), inner)
    ),
    max_leaves=8,
)


def exactly(value):
    """Something that is equal only for values of the same types, with the same bits."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return dict, exactly(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), repr(value)


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(values)
def test_values_come_back_with_their_types_and_bits(value):
    assert exactly(decode(encode(value))) == exactly(value)


def test_bfloat16_comes_back_as_a_writable_array():
    array = np.array([1.5, np.nan], ml_dtypes.bfloat16)
    back = decode(encode(array))
    assert exactly(back) == exactly(array) and back.flags.writeable


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ({1}, "builtins.set"),
        ([{"deep": (print,)}], "builtin_function"),
        (collections.namedtuple("Point", "x")(1), "Point"),
        (enum.IntEnum("Colour", "red").red, "Colour"),
        (np.array([None]), "object"),
        (np.zeros(1, "i4,f4"), "dtype"),
        (np.ma.ones(1), "MaskedArray"),
    ],
)
def test_anything_else_is_refused_by_name(value, name):
    with pytest.raises(TypeError, match=name):
        encode(value)


def test_a_value_that_contains_itself_is_refused():
    through_list, through_tuple = [], ([],)
    through_list.append(through_list)
    through_tuple[0].append(through_tuple)
    for value in (through_list, through_tuple):
        with pytest.raises((ValueError, RecursionError), match="recursion"):
            encode(value)


def test_hooks_carry_further_types():
    assert decode(encode([{1, 2}], sorted), frozenset) == [frozenset({1, 2})]


def test_bytes_from_the_network_never_become_objects():
    pointers = msgpack.ExtType(4, encode(["|O", [1], bytes(8)]))
    for crafted in (pointers, msgpack.ExtType(6, encode(1)), msgpack.ExtType(99, encode(1))):
        with pytest.raises(ValueError):
            decode(msgpack.packb(crafted))
