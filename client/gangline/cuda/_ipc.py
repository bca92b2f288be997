"""All-reduce among the members of one host, without leaving their GPUs.

Each member has one staging buffer, which the others map through CUDA IPC. The caller's arrays are
never shared. A round copies a part of the input into the buffer; once all have, each member reduces
its own slice of every buffer and writes the result to all of them; once all have, each copies its
buffer out. Between rounds nobody touches another's buffer, so one is enough.
"""

import weakref
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from gangline._lane import Lane
from gangline._space import Pieces
from gangline.cuda._pipeline import cut

STAGING = 128 << 20
_VECTOR = 16  # bytes that one GPU thread handles
_THREADS = 256
_HANDLE = 64  # bytes of a cudaIpcMemHandle_t

_FORMATS = {
    "bool": "Boolean",
    "int8": "Plain<signed char>",
    "uint8": "Plain<unsigned char>",
    "int16": "Plain<short>",
    "uint16": "Plain<unsigned short>",
    "int32": "Plain<int>",
    "uint32": "Plain<unsigned>",
    "int64": "Plain<long long>",
    "uint64": "Plain<unsigned long long>",
    "float16": "Float16",
    "bfloat16": "Bfloat16",
    "float32": "Plain<float>",
    "float64": "Plain<double>",
    "complex64": "Plain<Complex<float>>",
    "complex128": "Plain<Complex<double>>",
}


class IpcPeers:
    def __init__(self, cupy: Any, lane: Lane, device: int, stream: Any) -> None:
        self.usable = True
        self.device = device
        self._cupy = cupy
        self._runtime = cupy.cuda.runtime
        self._engine, self._seat, self._size = lane.engine, lane.seat, lane.size
        self._stream = stream  # the current one during a call
        self._staging: Any = None
        self._buffers: Any = None  # on the GPU, the address of each member's

    def all_reduce(self, pieces: Pieces, dtype: str, op: str) -> bool:
        if self._buffers is None:
            self.usable = self._share() and self._prove()
            if not self.usable:
                self._staging = self._buffers = None
                return False
        self._reduce(pieces, dtype, op)
        return True

    def _share(self) -> bool:
        """Fails for threads of one process, GPUs without peer access, and a full GPU."""
        errors = (self._runtime.CUDARuntimeError, MemoryError)
        handles = np.zeros((self._size, _HANDLE), np.uint8)
        with suppress(*errors):
            # An allocation of its own, since a handle covers a whole one.
            self._staging = self._cupy.cuda.Memory(STAGING)
            handles[self._seat] = list(self._runtime.ipcGetMemHandle(self._staging.ptr))
        self._engine.all_reduce([(handles, handles)], "uint8", "or", False, False)
        addresses = []
        if handles.any(axis=1).all():
            with suppress(*errors):
                for seat, handle in enumerate(handles):
                    addresses.append(self._staging.ptr if seat == self._seat else self._map(handle))
        if not self._all(len(addresses) == self._size):
            return False
        self._buffers = self._cupy.array(addresses, np.uint64)
        return True

    def _map(self, handle: np.ndarray[Any, Any]) -> int:
        address: int = self._runtime.ipcOpenMemHandle(handle.tobytes())
        weakref.finalize(self, _unmap, self._cupy, self.device, address).atexit = False
        return address

    def _prove(self) -> bool:
        """A mapping counts only once a sum has come right through it."""
        values = np.arange(1024 * self._size, dtype=np.int64)
        trial = self._cupy.array(values + self._seat)
        self._reduce([(trial, trial)], "int64", "sum")
        return self._all((trial.get() == values * self._size + sum(range(self._size))).all())

    def _all(self, answer: object) -> bool:
        vote = np.array(bool(answer))
        self._engine.all_reduce([(vote, vote)], "bool", "and", False, False)
        return bool(vote)

    def _reduce(self, pieces: Pieces, dtype: str, op: str) -> None:
        kernel = _kernel(self._cupy, dtype, op)
        staging = self._staging.ptr
        for part in cut(pieces, STAGING, lambda array: array.data.ptr):
            for source, _, offset, length in part:
                self._copy(staging + offset, source, length)
            self._meet()
            vectors = -(-sum(length for *_, length in part) // _VECTOR)
            first, last = (vectors * seat // self._size for seat in (self._seat, self._seat + 1))
            blocks = (last - first) // _THREADS + 1
            arguments = (self._buffers, *map(np.int32, (self._size, first, last)))
            kernel((blocks,), (_THREADS,), arguments)
            self._meet()
            for _, target, offset, length in part:
                self._copy(target, staging + offset, length)

    def _copy(self, target: int, source: int, size: int) -> None:
        runtime = self._runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def _meet(self) -> None:
        """Returns when every member's GPU has done what it was given."""
        self._engine.set_waiting_for_device(True)
        self._stream.synchronize()
        self._engine.set_waiting_for_device(False)
        self._engine.agree()


@cache
def _kernel(cupy: Any, dtype: str, op: str) -> Any:
    source = files(__package__).joinpath("reduce.cu").read_text()
    return cupy.RawKernel(
        f"#define FORMAT {_FORMATS[dtype]}\n#define OP Op::{op}_\n{source}",
        "reduce",
        options=("--std=c++17", "--fmad=false"),
    )


def _unmap(cupy: Any, device: int, address: int) -> None:
    # After a CUDA error every call fails, and the mapping goes with the process.
    with suppress(cupy.cuda.runtime.CUDARuntimeError), cupy.cuda.Device(device):
        cupy.cuda.runtime.ipcCloseMemHandle(address)
