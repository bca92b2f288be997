"""LightGBM's two collectives, reduce-scatter and all-gather, as C callbacks that use a group."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_int, c_int32, c_void_p
from typing import Any, Self

import numpy as np
from lightgbm.basic import _LIB, _safe_call

from gangline import GanglineError, Group

# The functions of LGBM_NetworkInitWithFunctions. Sizes and offsets are in bytes.
_Blocks = (POINTER(c_int32), POINTER(c_int32), c_int)  # starts, lengths, count
_Buffer = (c_void_p, c_int32)
_Reducer = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int32)
_ReduceScatter = ctypes.CFUNCTYPE(None, *_Buffer, c_int, *_Blocks, *_Buffer, POINTER(_Reducer))
_AllGather = ctypes.CFUNCTYPE(None, *_Buffer, *_Blocks, *_Buffer)


class Network:
    """Makes the group LightGBM's network on the calling thread, for the length of a `with` block.

    A C callback can neither raise nor tell LightGBM that it failed. So the first error is kept for
    `check` to raise, and from then on every output is filled with 0xFF bytes. LightGBM reads those
    as a length of -1, at which it throws, or as NaN, with which it finds no split. Either way, the
    round ends soon.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._error: BaseException | None = None
        self._replacement: tuple[Any, float] | None = None
        self._callbacks = (_ReduceScatter(self._reduce_scatter), _AllGather(self._all_gather))

    def __enter__(self) -> Self:
        size, rank = self.group.size, self.group.rank
        _safe_call(_LIB.LGBM_NetworkInitWithFunctions(size, rank, *self._callbacks))
        return self

    def __exit__(self, *exception: object) -> None:
        _safe_call(_LIB.LGBM_NetworkFree())
        self.check()

    def check(self) -> None:
        if self._error:
            raise self._error from None

    def replace_next(self, expected: Any, value: float) -> None:
        """If the next all-gather brings the `expected` doubles, each becomes `value` instead."""
        self._replacement = expected, value

    def _all_gather(
        self, source: int, length: int, starts: Any, lengths: Any, n: int, target: int, size: int
    ) -> None:
        def fill() -> None:
            gathered = self.group.all_gather(_bytes_at(source, length))
            _check_length(len(gathered), size)
            if self._replacement:
                (expected, value), self._replacement = self._replacement, None
                if size == expected.nbytes:
                    doubles = gathered.view(np.float64)
                    if np.allclose(doubles, expected, equal_nan=True):
                        doubles[:] = value
            _bytes_at(target, size)[:] = gathered

        self._attempt(fill, target, size)

    def _reduce_scatter(
        self,
        source: int,
        length: int,
        item_size: int,
        starts: Any,
        lengths: Any,
        n: int,
        target: int,
        size: int,
        reducer: Any,
    ) -> None:
        mine = lengths[self.group.rank]

        def fill() -> None:
            # Only LightGBM's reducer knows the items' type, so the blocks travel as bytes.
            blocks = [_bytes_at(source + starts[rank], lengths[rank]) for rank in range(n)]
            total, *others = received = self.group.all_to_all(blocks)
            for block in received:
                _check_length(len(block), mine)
            for block in others:
                reducer[0](block.ctypes.data, total.ctypes.data, item_size, mine)
            _bytes_at(target, mine)[:] = total

        self._attempt(fill, target, mine)

    def _attempt(self, fill: Callable[[], None], target: int, size: int) -> None:
        """Calls `fill`. If it fails, or an earlier one did, fills the output with 0xFF instead."""
        if self._error is None:
            try:
                return fill()
            except BaseException as error:
                self._error = error
        ctypes.memset(target, 0xFF, size)


def _bytes_at(address: int, size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    if not size:  # the address may be null
        return np.empty(0, np.uint8)
    return np.asarray((ctypes.c_uint8 * size).from_address(address))


def _check_length(got: int, expected: int) -> None:
    if got != expected:
        raise GanglineError(
            f"LightGBM expected {expected} bytes from the other members, and got {got}; "
            "all members need the same params, columns and bins"
        )
