"""The plan of each collective: checks of its arguments, its signature, and what it then does."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gangline._native import Signature
from gangline._ops.arrays import as_list, check_writable, like, same_memory, view_all
from gangline._ops.communicator import Call, Communicator
from gangline._ops.dtypes import check_op, name_of
from gangline._ops.memory import Array, Pieces, Space, is_plain

_ANY_LENGTH = -1


def all_reduce(lane: Communicator, x: Any, op: str, out: Any, compress: str | None) -> Call[Any]:
    inputs, outputs = as_list(x), [] if out is None else as_list(out)
    if out is not None and len(outputs) != len(inputs):
        raise ValueError(f"out has {len(outputs)} arrays, and the input has {len(inputs)}")
    space, arrays = view_all([*inputs, *outputs])
    sources, targets = arrays[: len(inputs)], arrays[len(outputs) :]
    described = _describe(sources)
    dtypes = list(dict.fromkeys(dtype for dtype, _ in described))
    check_op(op, dtypes)
    if compress not in (None, "bf16"):
        raise ValueError(f"compress must be None or 'bf16', not {compress!r}")
    if compress and "float32" not in dtypes:
        raise TypeError("compress='bf16' is for float32 arrays, and this call has none")
    for given, wanted in zip(_describe(targets), described, strict=True):
        if given != wanted:
            raise ValueError(f"out is {_show(*given)}, and the input is {_show(*wanted)}")
    pairs = [
        (t if same_memory(space, s, t) else s, t) for s, t in zip(sources, targets, strict=True)
    ]
    check_writable(space, targets, [source for source, target in pairs if source is not target])

    def body(number: int, timeout: float) -> Any:
        if not dtypes:
            lane.engine.agree()
        for dtype in dtypes:
            with _pieces(
                space, [pair for pair in pairs if name_of(pair[0].dtype) == dtype]
            ) as some:
                narrow = bool(compress) and dtype == "float32"
                lane.engine.all_reduce(space.payload(some), dtype, op, narrow)
        return x if out is None else out

    return Call(body, Signature("all_reduce", described, op, compress=bool(compress)), space)


def broadcast(lane: Communicator, x: Any, root: int) -> Call[Any]:
    root = check_rank(lane, root, "root")
    space, arrays = view_all(as_list(x))
    if lane.seat != root:
        check_writable(space, arrays)

    def body(number: int, timeout: float) -> Any:
        lane.engine.agree()
        with _pieces(
            space, [(a, None) if lane.seat == root else (None, a) for a in arrays]
        ) as all_:
            lane.engine.broadcast(space.payload(all_), root)
        return x

    return Call(body, Signature("broadcast", _describe(arrays), root=root), space)


def all_gather(lane: Communicator, x: Any) -> Call[Any]:
    space, (array,) = view_all([x])
    array = _with_rows(array)

    def body(number: int, timeout: float) -> Any:
        lengths = np.zeros(lane.size, np.int64)
        lengths[lane.seat] = len(array)
        lane.engine.all_reduce([(lengths, lengths)], "int64", "sum", False)
        result = space.result((int(lengths.sum()), *array.shape[1:]), array.dtype)
        parts = _split(result, lengths.tolist())
        space.copy(parts[lane.seat], array)
        for step in range(lane.size - 1):  # the second half of the ring
            lane.engine.send_and_receive(
                space.payload([(parts[lane.seat - step], None)]),
                (lane.seat + 1) % lane.size,
                space.payload([(None, parts[lane.seat - step - 1])]),
                (lane.seat - 1) % lane.size,
            )
        return like(x, result)

    return Call(body, Signature("all_gather", [_describe_rows(array)]), space)


def reduce_scatter(lane: Communicator, x: Any, op: str) -> Call[Any]:
    space, (array,) = view_all([x])
    dtype = name_of(array.dtype)
    check_op(op, [dtype])
    if array.ndim == 0:
        raise ValueError("reduce_scatter splits along axis 0, and this array has no axes")

    def body(number: int, timeout: float) -> Any:
        lane.engine.agree()
        rows, longer = divmod(len(array), lane.size)
        parts = _split(space.plain(array), [rows + (seat < longer) for seat in range(lane.size)])
        result = space.result(parts[lane.seat].shape, array.dtype)
        if lane.size == 1:
            space.copy(result, array)
        else:
            inputs = [space.payload([(part, None)]) for part in parts]
            lane.engine.reduce_scatter(inputs, space.payload([(None, result)]), dtype, op)
        return like(x, result)

    return Call(body, Signature("reduce_scatter", _describe([array]), op), space)


def all_to_all(lane: Communicator, xs: Sequence[Any]) -> Call[list[Any]]:
    if not isinstance(xs, list | tuple):
        raise TypeError(f"all_to_all takes a list of arrays, not {type(xs).__name__}")
    if len(xs) != lane.size:
        raise ValueError(f"all_to_all takes one array for each of {lane.size} ranks, not {len(xs)}")
    originals = list(xs)
    space, arrays = view_all(originals)
    arrays = [_with_rows(array) for array in arrays]
    described = _describe_rows(arrays[0])
    if any(_describe_rows(array) != described for array in arrays):
        raise ValueError("the arrays of all_to_all may differ only in their length along axis 0")

    def body(number: int, timeout: float) -> list[Any]:
        results = {}
        for distance in range(lane.size):  # this hears from everybody, so it needs no `agree`
            to, source = (lane.seat + distance) % lane.size, (lane.seat - distance) % lane.size
            array = arrays[to]
            mine, theirs = np.array(len(array)), np.array(len(array))
            if distance:
                lane.engine.send_and_receive([(mine, None)], to, [(None, theirs)], source)
            result = results[source] = space.result((int(theirs), *array.shape[1:]), array.dtype)
            if distance:
                outgoing = space.payload([(space.plain(array), None)])
                lane.engine.send_and_receive(outgoing, to, space.payload([(None, result)]), source)
            else:
                space.copy(result, array)
        return [like(originals[0], results[seat]) for seat in range(lane.size)]

    return Call(body, Signature("all_to_all", [described]), space)


def message(pair: Communicator, x: Any) -> Call[Any]:
    """A send for the pair's first member, and a recv for its second."""
    space, (array,) = view_all([x])
    sending = pair.seat == 0
    if not sending:
        check_writable(space, [array])

    def body(number: int, timeout: float) -> Any:
        with _pieces(space, [(array, None) if sending else (None, array)]) as pieces:
            data = space.payload(pieces)
            pair.engine.send_and_receive(data if sending else None, 1, None if sending else data, 0)
        return None if sending else x

    return Call(body, Signature("send/recv", _describe([array])), space)


def check_rank(lane: Communicator, rank: int, name: str) -> int:
    if not hasattr(rank, "__index__"):
        raise TypeError(f"{name} must be an integer, not {rank!r}")
    if not 0 <= rank < lane.size:
        raise ValueError(f"{name} is {rank}, but the ranks are 0 to {lane.size - 1}")
    return operator.index(rank)


@contextmanager
def _pieces(space: Space, pairs: Pieces) -> Iterator[Pieces]:
    """Stands a contiguous copy in for each array that needs one, and writes the results back."""
    pieces: Pieces = []
    for source, target in pairs:
        plain_source = None if source is None else space.plain(source)
        if target is None or is_plain(target):
            pieces.append((plain_source, target))
        elif plain_source is not source:
            pieces.append((plain_source, plain_source))
        else:
            pieces.append((source, space.empty(target.shape, target.dtype)))
    yield pieces
    for (_, target), (_, written) in zip(pairs, pieces, strict=True):
        if written is not target:
            space.copy(target, written)


def _describe(arrays: Sequence[Array]) -> list[tuple[str, tuple[int, ...]]]:
    return [(name_of(array.dtype), array.shape) for array in arrays]


def _describe_rows(array: Array) -> tuple[str, tuple[int, ...]]:
    return name_of(array.dtype), (_ANY_LENGTH, *array.shape[1:])


def _show(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def _with_rows(array: Array) -> Array:
    return array if array.ndim else array.reshape(1)


def _split(array: Array, lengths: list[int]) -> list[Array]:
    parts, start = [], 0
    for length in lengths:
        parts.append(array[start : start + length])
        start += length
    return parts
