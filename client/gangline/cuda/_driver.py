"""The few functions of the CUDA driver that cupy does not offer in a usable form.

cupy can only *set* a thread's device. To set it back, on a thread that had none, it sets device 0,
which makes a context there: hundreds of MB on the first GPU, for every rank. The driver can push
and pop instead. cupy also holds the GIL in the IPC functions, which can wait for the whole GPU.
"""

import ctypes
from functools import cache
from typing import Any

from gangline.cuda import _cupy_with_a_gpu

_cupy_with_a_gpu()  # says what is missing, where loading the driver would only fail

IPC_HANDLE = 64  # bytes

_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS

# Taking the GIL back can cost milliseconds, so functions that never wait are called with it held.
_with_gil, _without_gil = ctypes.PyDLL("libcuda.so.1"), ctypes.CDLL("libcuda.so.1")


class _IpcHandle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * IPC_HANDLE)]


class Context:
    """Makes a GPU the thread's current one for a `with` block. Threads may share this object."""

    def __init__(self, index: int) -> None:
        device, self._context = ctypes.c_int(), ctypes.c_void_p()
        _check(_without_gil.cuInit(0))
        _check(_with_gil.cuDeviceGet(ctypes.byref(device), index))
        _check(_without_gil.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), device))

    def __enter__(self) -> None:
        _check(_with_gil.cuCtxPushCurrent_v2(self._context))

    def __exit__(self, *_: Any) -> None:
        _with_gil.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


context_of = cache(Context)


def device_of(address: int) -> int:
    index = ctypes.c_int()
    pointer = ctypes.c_uint64(address)
    _check(_with_gil.cuPointerGetAttribute(ctypes.byref(index), _DEVICE_ORDINAL, pointer))
    return index.value


def open_handle(handle: bytes) -> int:
    """Maps another process's memory for the current GPU, and returns its address."""
    address, given = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
    _check(_without_gil.cuIpcOpenMemHandle_v2(ctypes.byref(address), given, _LAZY_PEER_ACCESS))
    return address.value


def close_handle(address: int) -> None:
    _check(_without_gil.cuIpcCloseMemHandle(ctypes.c_uint64(address)))


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        _with_gil.cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"the CUDA driver failed with {(name.value or b'').decode()} ({status})")
