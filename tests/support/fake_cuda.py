"""Stands in for cupy, the CUDA driver and PyTorch's CUDA tensors, on a machine with two GPUs.

It is strict wherever a real GPU would let a mistake pass by luck, or show it only beside a second
one:

- A stream does nothing until somebody waits for it, so a missing wait always shows.
- A stream, an event or a kernel works only while its own device is current on the thread.
- Using a device, or setting it as cupy does, makes a context on it. `state.contexts` lists those.
- Whatever waits for the whole device in CUDA waits here while `state.unstuck` is clear.

Memory is the host's. Windows are shared between processes as files, and kernels are compiled for
the host from their real source.
"""

import ctypes
import itertools
import mmap
import os
import struct
import subprocess
import sys
import threading
import weakref
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace as Names

import numpy as np

from gangline_coord.protocol.memory_file import memory_file

state = Names(
    contexts=set(),
    unstuck=threading.Event(),
    log=[],  # "download", "upload" and the names of kernels, as they are queued
    pinned_bytes=0,
    mapped=[],  # the peers' windows that are open
    pool_is_full=False,  # cupy's
)
state.unstuck.set()
_NOT_READY = 600
_PINNED = "pinned"


class _Thread(threading.local):
    def __init__(self):
        self.devices = [None]  # a stack, with no context at its bottom
        self.streams = {}
        self.torch_device = 0  # PyTorch remembers this, to put off making a context


_thread = _Thread()
_places = {}  # the size and the device of each allocation, by its address


def _current():
    return _thread.devices[-1] or 0


def _use(device=None):
    """Returns the current device, which must be `device` if that is given."""
    state.contexts.add(_current())
    assert device in (None, _current()), f"device {device} is needed, and {_current()} is current"
    return _current()


def _allocated(values, place):
    address = values.ctypes.data
    _places[address] = values.nbytes, place
    weakref.finalize(values, _places.pop, address, None)
    return address


def _place_of(address):
    found = (place for at, (size, place) in _places.copy().items() if at <= address < at + size)
    return next(found, None)


# Devices, streams and events.


class Device:
    compute_capability = "90"

    def __init__(self, index=None):
        self.id = _current() if index is None else index

    def use(self):
        _thread.devices[-1] = self.id
        _use()

    def __enter__(self):
        self._before = Device()
        self.use()

    def __exit__(self, *_):
        self._before.use()


class _Context:
    def __init__(self, device):
        self._device = device

    def __enter__(self):
        _thread.devices.append(self._device)
        _use()

    def __exit__(self, *_):
        _thread.devices.pop()


class Stream:
    all = {}
    _pointers = itertools.count(100)

    def __init__(self, non_blocking=False, device=None):
        assert non_blocking, "this stream would wait for the program's default one"
        self.device = _use() if device is None else device
        self.queue = deque()
        self.finished = 0
        self.ptr = self.cuda_stream = next(self._pointers)
        Stream.all[self.ptr] = self

    def use(self):
        _thread.streams[_use(self.device)] = self

    def add(self, work):
        _use(self.device)
        self.queue.append(work)

    def run_until(self, count):
        while self.finished < count:
            self.finished += 1
            self.queue.popleft()()

    def synchronize(self):
        _use(self.device)
        self.run_until(self.finished + len(self.queue))


_defaults = [Stream(True, device) for device in range(2)]


def get_current_stream(device=None):
    device = _current() if device is None else device
    return _thread.streams.get(device, _defaults[device])


class Event:
    def __init__(self, disable_timing):
        self.ptr, self._device = weakref.proxy(self), _use()

    def __del__(self):
        _use()

    def record(self, pointer):
        self._stream, self._polls = Stream.all[pointer], 0
        assert self._stream.device == _use(self._device)
        self._count = self._stream.finished + len(self._stream.queue)

    def query(self):
        _use(self._device)
        self._polls += 1
        if self._polls > 5 and state.unstuck.is_set():
            self.synchronize()
        return 0 if self._stream.finished >= self._count else _NOT_READY

    def synchronize(self):
        self._stream.run_until(self._count)


def _query_stream(pointer):
    _use(Stream.all[pointer].device)
    return _NOT_READY if Stream.all[pointer].queue else 0


# Arrays and memory.


class ndarray:
    def __init__(self, values, device):
        self.values = values
        self.data = Names(ptr=values.ctypes.data, device_id=device)
        if values.base is None:
            _allocated(values, device)

    def __getattr__(self, name):
        if name not in ("shape", "strides", "dtype", "size"):
            raise AttributeError(name)
        return getattr(self.values, name)

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return ndarray(self.values[index], self.data.device_id)

    def view(self, dtype):
        return ndarray(self.values.view(dtype), self.data.device_id)


class Foreign:
    """Another library's array, which offers only `__cuda_array_interface__`."""

    def __init__(self, array, read_only=False):
        self.array = array
        interface = array.values.__array_interface__
        self.__cuda_array_interface__ = interface | {"data": (array.data.ptr, read_only)}


def _asarray(foreign):
    if foreign.array.data.device_id == _use():
        return foreign.array
    return ndarray(foreign.array.values.copy(), _current())


def _new(shape, dtype):
    array = ndarray(np.full(shape, 85, dtype), _use())
    if get_current_stream() in _defaults:
        get_current_stream().add(lambda: array.values.fill(0))  # the memory's last user
    return array


def _empty(shape, dtype):
    if state.pool_is_full:
        raise MemoryError("cupy's pool is out of memory")
    return _new(shape, dtype)


def _copyto(target, source):
    _use(target.data.device_id)
    get_current_stream().add(lambda: np.copyto(target.values, source.values))


_kept = []


def _host_alloc(size, flags):
    _use()
    state.pinned_bytes += size
    _kept.append(np.full(size, 0x55, np.uint8))
    return _allocated(_kept[-1], _PINNED)


def _free(address):
    state.unstuck.wait()


def _memcpy_async(target, source, size, kind, pointer):
    stream, places = Stream.all[pointer], (_place_of(target), _place_of(source))
    if _PINNED in places:
        state.log.append("download" if places[0] == _PINNED else "upload")
    if places[1] is None:  # pageable memory is read at once
        source = ctypes.string_at(source, size)
    stream.add(lambda: ctypes.memmove(target, source, size))
    if places[0] is None:  # and written before this returns
        stream.synchronize()


# CUDA IPC.

_HANDLE = struct.Struct("qq48x")  # a process and one of its descriptors
_files = {}


def _map(file):
    _kept.append(np.frombuffer(mmap.mmap(file, 0), np.uint8))
    return _allocated(_kept[-1], _use())


def _malloc(size):
    file = memory_file("window")
    os.ftruncate(file, size)
    _files[address := _map(file)] = file
    return address


def _open_handle(handle):
    state.unstuck.wait()
    pid, file = _HANDLE.unpack(handle)
    if pid == os.getpid():
        raise RuntimeError("CUDA_ERROR_INVALID_CONTEXT")
    with open(f"/proc/{pid}/fd/{file}", "r+b") as window:
        state.mapped.append(_map(window.fileno()))
    return state.mapped[-1]


def _close_handle(address):
    state.unstuck.wait()
    state.mapped.remove(address)


# Kernels.

_BEFORE = """
#define __global__
static struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;
"""
_AFTER = """
extern "C" void launch(void (*kernel)(long, long, long), int wide, int high, int threads,
                       long a, long b, long c) {
  gridDim.x = wide, blockDim.x = threads;
  for (blockIdx.y = 0; blockIdx.y < high; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < wide; ++blockIdx.x)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(a, b, c);
}
"""


def _compile(program, options):
    program.file = memory_file("kernels")
    defined = [option for option in options if option.startswith(("-D", "--std"))]
    command = ["c++", "-w", "-O1", "-ffp-contract=off", "-fPIC", "-shared", "-nostdlib", *defined]
    command += ["-xc++", "-", "-o", f"/proc/{os.getpid()}/fd/{program.file}"]
    subprocess.run(command, input=_BEFORE + program.source + _AFTER, text=True, check=True)


class Module:
    def load(self, path):
        state.unstuck.wait()
        # A kernel runs with the GIL held, since the indices of its threads are global variables.
        self._library, self._device = ctypes.PyDLL(path.decode()), _use()

    def get_function(self, name):
        def start(grid, block, arguments, stream):
            _use(self._device)
            state.log.append(name)
            sizes = (*grid, 1)[:2] + block
            values = map(ctypes.c_long, (*map(int, arguments), 0)[:3])
            stream.add(lambda: self._library.launch(self._library[name], *sizes, *values))

        return start


# PyTorch.


class CudaTensor:
    is_cuda, layout = True, "strided"

    def __init__(self, array):
        self.array, self.dtype, self.values = array, array.dtype, array.values

    def is_conj(self):
        return False

    is_neg = is_conj

    def detach(self):
        return self

    def data_ptr(self):
        return self.array.data.ptr


@contextmanager
def _torch_stream(stream):
    before = get_current_stream()
    stream.use()
    yield
    before.use()
    Device(_thread.torch_device).use()


@contextmanager
def _torch_device(index):
    before, _thread.torch_device = _thread.torch_device, index
    yield
    _thread.torch_device = before


def install_torch():
    sys.modules["torch"] = Names(
        Tensor=CudaTensor,
        strided="strided",
        bfloat16="bfloat16",
        int32=np.int32,
        empty=lambda shape, dtype, device: CudaTensor(_new(shape, dtype)),
        utils=Names(dlpack=Names(to_dlpack=lambda tensor: tensor.array)),
        cuda=Names(
            current_stream=get_current_stream,
            stream=_torch_stream,
            device=_torch_device,
            ExternalStream=lambda pointer, device: Stream.all[pointer],
        ),
    )


runtime = Names(
    getDeviceCount=lambda: 2,
    streamQuery=_query_stream,
    eventRecord=Event.record,
    eventQuery=Event.query,
    hostAlloc=_host_alloc,
    freeHost=_free,
    malloc=_malloc,
    free=_free,
    ipcGetMemHandle=lambda address: _HANDLE.pack(os.getpid(), _files[address]),
    memcpyAsync=_memcpy_async,
    memcpyDefault=4,
)
nvrtc = Names(
    getVersion=lambda: (13, 0),
    createProgram=lambda source, *_: Names(source=source),
    compileProgram=_compile,
    getCUBIN=lambda program: f"/proc/self/fd/{program.file}".encode(),
    destroyProgram=lambda program: None,
)
cupy = Names(
    ndarray=ndarray,
    asarray=_asarray,
    from_dlpack=lambda array: array,
    empty=_empty,
    copyto=_copyto,
    cuda=Names(
        Device=Device,
        Stream=Stream,
        Event=Event,
        Module=Module,
        get_current_stream=get_current_stream,
        runtime=runtime,
        nvrtc=nvrtc,
    ),
)
driver = Names(
    IPC_HANDLE=_HANDLE.size,
    context_of=_Context,
    device_of=_place_of,
    open_handle=_open_handle,
    close_handle=_close_handle,
)


def install():
    sys.modules.update({"cupy": cupy, "gangline.cuda._driver": driver})
    return state
