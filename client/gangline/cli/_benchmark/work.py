"""For each collective: its arrays, its call, and the result that it must give.

Sizes and bandwidths follow nccl-tests. A size is that of the largest array on one member: the
output of all_gather, the input of reduce_scatter, all the pieces of all_to_all.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gangline import Group

from .devices import Array, Cpu, Device

Bind = Callable[[Array], Callable[[], object]]  # makes the call that reduces an array in place

_OPERATORS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_PERIOD = 1021  # values repeat after a prime number of elements, so a misplaced block is noticed
_LARGEST = 2  # the greatest magnitude of an input value
_BFLOAT16_EPSILON = 2**-7


@dataclass(frozen=True)
class Load:
    """The input arrays: small integers, so that reductions are exact in any dtype and order."""

    count: int
    dtype: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.float32))
    op: str = "sum"
    compress: Any = None
    device: Device = field(default_factory=Cpu)

    def values(self, rank: int) -> NDArray[Any]:
        return np.resize(self._pattern(rank), self.count)

    def reduced(self, members: int) -> NDArray[Any]:
        result = reduce(_OPERATORS[self.op], map(self._pattern, range(members)))
        if self.op == "mean":
            result = (result.astype(np.complex128).real / members).astype(self.dtype)
        return np.resize(result, self.count)

    def tolerance(self) -> float:
        if self.op != "mean" or self.dtype.kind in "biu":
            return 0
        if self.compress or self.dtype.name == "bfloat16":
            return 4 * _BFLOAT16_EPSILON
        return 4 * float(np.finfo(self.dtype).eps)

    def calls_before_overflow(self, members: int) -> int:
        """Returns how many calls in place are safe before the array must be refilled.

        Each sum in place multiplies the values by the number of members.
        """
        if self.op != "sum" or self.dtype.kind in "biu" or members == 1:
            return sys.maxsize
        same_range = np.dtype(np.float32) if self.dtype.name == "bfloat16" else self.dtype
        room = float(np.finfo(same_range).max) / _LARGEST
        return max(1, math.floor(math.log(room, members)) - 1)

    def _pattern(self, rank: int) -> NDArray[Any]:
        choices = [-1, 1] if self.op == "prod" else list(range(-_LARGEST, _LARGEST + 1))
        pattern = np.random.default_rng(rank).choice(choices, _PERIOD)
        return pattern > 0 if self.dtype.kind == "b" else pattern.astype(self.dtype)


@dataclass(frozen=True)
class Work:
    """A call, ready to be made again and again on one member."""

    call: Callable[[], Any]
    device: Device
    expected: NDArray[Any]
    tolerance: float = 0
    target: Array = None  # the array that the call overwrites; None if it returns its result
    initial: Array = None  # what `target` holds before a call
    calls_per_fill: int = sys.maxsize

    def fill(self) -> None:
        if self.target is not None:
            self.target[...] = self.initial
        self.device.synchronize()

    def finished_call(self) -> Callable[[], object]:
        """Returns a function that makes the call and then waits for the device to finish."""
        if isinstance(self.device, Cpu):
            return self.call

        def call_and_wait() -> None:
            self.call()
            self.device.synchronize()

        return call_and_wait

    def count_wrong(self) -> int:
        """Makes the call on fresh input, and counts the elements of its result that are wrong."""
        self.fill()
        result = self.call()
        if self.target is not None:
            result = self.target
        if isinstance(result, list):
            actual = np.concatenate([self.device.download(piece) for piece in result])
        else:
            actual = self.device.download(result).ravel()
        if (actual.shape, actual.dtype) != (self.expected.shape, self.expected.dtype):
            return max(1, self.expected.size)
        if self.tolerance:
            return int(np.count_nonzero(~(abs(actual - self.expected) <= self.tolerance)))
        return int(np.count_nonzero(actual != self.expected))


def reduction(bind: Bind, rank: int, members: int, load: Load) -> Work:
    """Prepares an all-reduce in place, in whichever library `bind` calls."""
    values = load.values(rank)
    x = load.device.upload(values)
    return Work(
        bind(x),
        load.device,
        load.reduced(members),
        load.tolerance(),
        target=x,
        initial=load.device.upload(values),
        calls_per_fill=load.calls_before_overflow(members),
    )


def _all_reduce(group: Group, load: Load) -> Work:
    def bind(x: Array) -> Callable[[], object]:
        return partial(group.all_reduce, x, load.op, compress=load.compress)

    return reduction(bind, group.rank, group.size, load)


def _broadcast(group: Group, load: Load) -> Work:
    x, initial = (load.device.upload(load.values(group.rank)) for _ in range(2))
    return Work(partial(group.broadcast, x), load.device, load.values(0), target=x, initial=initial)


def _all_gather(group: Group, load: Load) -> Work:
    pieces = np.array_split(load.values(0), group.size)
    x = load.device.upload(pieces[group.rank])
    return Work(partial(group.all_gather, x), load.device, np.concatenate(pieces))


def _reduce_scatter(group: Group, load: Load) -> Work:
    x = load.device.upload(load.values(group.rank))
    expected = np.array_split(load.reduced(group.size), group.size)[group.rank]
    return Work(partial(group.reduce_scatter, x, load.op), load.device, expected, load.tolerance())


def _all_to_all(group: Group, load: Load) -> Work:
    def pieces(rank: int) -> list[NDArray[Any]]:
        return np.array_split(load.values(rank), group.size)

    xs = [load.device.upload(piece) for piece in pieces(group.rank)]
    expected = np.concatenate([pieces(rank)[group.rank].copy() for rank in range(group.size)])
    return Work(partial(group.all_to_all, xs), load.device, expected)


def _send_recv(group: Group, load: Load) -> Work:
    """Prepares a round trip within each pair of ranks, 0 with 1, 2 with 3 and so on."""
    peer = group.rank ^ 1
    if peer == group.size:
        return _no_array(lambda: None)
    x, y = (load.device.upload(load.values(group.rank)) for _ in range(2))

    def serve() -> None:
        group.send(x, peer)
        group.recv(y, peer)

    def answer() -> None:
        group.recv(y, peer)
        group.send(x, peer)

    call = serve if group.rank < peer else answer
    return Work(call, load.device, load.values(peer), target=y, initial=x)


def _no_array(call: Callable[[], object]) -> Work:
    empty = np.empty(0)
    return Work(call, Cpu(), empty, target=empty, initial=empty)


@dataclass(frozen=True)
class Collective:
    prepare: Callable[[Group, Load], Work]
    # Given the number of members, returns the bytes that cross each link for each byte of size.
    bus_factor: Callable[[int], float]
    transfers: int = 1  # a timed round trip makes two, and the time of one is reported


COLLECTIVES = {
    "all_reduce": Collective(_all_reduce, lambda n: 2 * (n - 1) / n),
    "broadcast": Collective(_broadcast, lambda n: min(n - 1, 1)),
    "all_gather": Collective(_all_gather, lambda n: (n - 1) / n),
    "reduce_scatter": Collective(_reduce_scatter, lambda n: (n - 1) / n),
    "all_to_all": Collective(_all_to_all, lambda n: (n - 1) / n),
    "send_recv": Collective(_send_recv, lambda n: 1, transfers=2),
    "barrier": Collective(lambda group, load: _no_array(group.barrier), lambda n: 0),
}
